"""Find out which packages an interpreter would import, without importing them.

Run as a program, it describes its own interpreter in JSON, and searches its arguments first.
It imports nothing from hvdlaunch, so that any interpreter can run the bare file.
"""

import contextlib
import glob
import json
import mmap
import os
import re
import struct
import sys
from importlib.machinery import PathFinder
from typing import Any, Dict, List, Optional

KERAS_2_MARK = "hvdlaunch-keras-2"
"""A file at the top of an environment whose jobs get tf_keras."""
_FAT_BINARY = bytes.fromhex("50ed55ba01001000")
_METADATA = re.compile(r"(?P<name>[^-]+)-(?P<version>[^-]+?)(-py[\d.]+)?\.(dist|egg)-info")
_PROVIDERS = {
    "tensorflow": r"(nvidia_|intel_)?(tensorflow|tf_nightly)(_(cpu|gpu|rocm|macos|aarch64))?",
}


def find(module: str, path: List[str]) -> Optional[Dict[str, Any]]:
    """Return where `module` is found on `path`, and the distributions there that provide it."""
    spec = PathFinder.find_spec(module, path)
    if spec is None or spec.origin in (None, "namespace"):
        return None
    location = str(spec.origin)
    if spec.submodule_search_locations:
        location = os.path.dirname(location)
    providers = {}
    folder = os.path.dirname(location)
    for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else []:
        match = _METADATA.fullmatch(entry)
        if match and re.fullmatch(_PROVIDERS.get(module, module), match["name"].lower()):
            providers[match["name"].lower().replace("_", "-")] = match["version"]
    build = _BUILDS[module](location) if module in _BUILDS else {}
    # Distributions that share a folder overwrite one another. The build tells which came last.
    names = sorted(providers, key=lambda name: name.endswith("-cpu") == bool(build.get("cuda")))
    later = [entry for entry in path if os.path.realpath(entry) != os.path.realpath(folder)]
    hidden = PathFinder.find_spec(module, later)
    return {
        "location": location,
        "version": providers[names[0]] if names else None,
        "distributions": providers,
        "shadows": os.path.dirname(hidden.origin)
        if hidden and hidden.origin and os.path.isabs(hidden.origin)
        else None,
        "build": build,
    }


def _head(*patterns: str) -> bytes:
    """Return the start of the first matching file.

    It holds a library's symbols and dependencies.
    """
    for path in (path for pattern in patterns for path in sorted(glob.glob(pattern))):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(1 << 20)
    return b""


def _first(pattern: str, text: str) -> Optional[str]:
    match = re.search(pattern, text)
    return match[1] if match else None


def _tensorflow_build(location: str) -> Dict[str, Any]:
    """Read the build information.

    1.15 keeps its code in tensorflow_core. 2.22 states its CUDA and its cards only in a header.
    """
    folder = glob.escape(os.path.dirname(location))
    names = ("tensorflow", "tensorflow_core")
    info = _head(*(f"{folder}/{name}/python/platform/build_info.py" for name in names)).decode(
        "latin-1"
    )
    if not re.search(r"is_cuda_build\W+True|cuda_version_number\W+\d", info):
        return {"cuda": False if info else None}
    needs = _head(f"{folder}/tensorflow-*.dist-info/METADATA").decode("latin-1")
    config = _head(f"{folder}/tensorflow/include/third_party/gpus/cuda/cuda_config.h").decode(
        "latin-1"
    )
    listed = _first(r"cuda_compute_capabilities\W+?\[(.*?)\]", info) or ""
    cards = re.findall(r"\d+", _first(r"TF_CUDA_COMPUTE_CAPABILITIES(.*)", config) or "")
    # The header does not say so, but the last is there as PTX.
    in_header = [f"sm_{card}" for card in cards[:-1]] + [f"compute_{card}" for card in cards[-1:]]
    return {
        "cuda": True,
        "cuda_version": _first(r"cuda_version(?:_number)?\W+([\d.]+)", info)
        or _first(r'TF_CUDA_VERSION "([\d.]+)', config)
        or _first(r"nvidia-cuda-runtime\S*?[>=]=(\d+\.\d+)", needs),
        "cudnn_version": _first(r"cudnn_version(?:_number)?\W+(\d+)", info)
        or _first(r"nvidia-cudnn\S*?[>=]=(\d+)", needs),
        "capabilities": re.findall(r"(?:sm|compute)_\d+", listed) or in_header,
        "requires": {
            "nccl": _first(r"nvidia-nccl[^;]*?[>=]= ?([\d.]+)", needs),
            "cudnn": _first(r"nvidia-cudnn[^;]*?[>=]= ?([\d.]+)", needs),
            "is_cudnn_exact": bool(re.search(r"nvidia-cudnn[^;]*==", needs)),
        },
        "installed": dict(
            re.findall(
                r"/nvidia_(nccl|cudnn)_cu\d+-([^/]+)\.dist-info$",
                "\n".join(sorted(glob.glob(folder + "/nvidia_*"))),
                re.MULTILINE,
            )
        ),
    }


def _cuda_code(path: str) -> List[str]:
    """List the cards that a library has code for, from the headers of its fat binaries."""
    found = set()
    with contextlib.suppress(OSError, ValueError, struct.error), open(
        path, "rb"
    ) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        at = data.find(_FAT_BINARY)
        while at >= 0:
            at, end = at + 16, at + 16 + struct.unpack_from("<Q", data, at + 8)[0]
            while at < end:
                kind, header, size, card = struct.unpack_from("<H2xIQ12xI", data, at)
                found.add(f"compute_{card}" if kind == 1 else f"sm_{card}")
                at += max(1, header + size)
            at = data.find(_FAT_BINARY, at)
    return sorted(found)


def _horovod_build(location: str) -> Dict[str, Any]:
    folder = glob.escape(location)
    pattern = f"{folder}/tensorflow/mpi_lib*.so"
    library = _head(pattern)
    return {
        "tensorflow": _first(
            r'"tensorflow": "(.*?)"', _head(f"{folder}/metadata.json").decode("latin-1")
        ),
        "extension": bool(library),
        "gloo": b"GlooAllreduce" in library,
        "nccl": b"NCCLAllreduce" in library,
        "mpi": b"MPIAllreduce" in library,
        "capabilities": [
            card
            for path in (glob.glob(pattern)[:1] if b"NCCLAllreduce" in library else ())
            for card in _cuda_code(path)
        ],
    }


_BUILDS = {"tensorflow": _tensorflow_build, "horovod": _horovod_build}


def describe(path: List[str]) -> Dict[str, Any]:
    """Return this interpreter, and the packages that matter to a job."""
    names = "tensorflow", "keras", "tf_keras", "horovod", "mpi4py", "pip"
    found = {name: find(name, path) for name in names}
    return {
        "executable": sys.executable,
        "prefix": sys.prefix,
        "version": "{}.{}.{}".format(*sys.version_info[:3]),
        "abi": f"{sys.implementation.cache_tag}{sys.abiflags}",
        "packages": {name: package for name, package in found.items() if package},
    }


if __name__ == "__main__":
    print(json.dumps(describe([entry for entry in sys.argv[1:] + sys.path if entry])))

"""What a GPU build needs: a CUDA compiler that works on this host, and the cards to build for."""

import glob
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from hvdlaunch.errors import LaunchError, UsageError
from hvdlaunch.host.install.target import output_of
from hvdlaunch.host.probes import gpus

# A login node has no card to ask, and a cluster has several kinds.
_USUAL_CARDS = (60, 70, 75, 80, 86, 89, 90, 100, 120)
_TRIAL = """#include <cmath>
#include <stdexcept>
#include <cuda_fp16.h>
__global__ void twice(float* values) { values[threadIdx.x] *= 2; }
"""


class Toolkit(NamedTuple):
    home: str
    version: str
    architectures: List[int]
    """Compute capabilities, as 80 for 8.0."""
    host_compiler: Optional[str] = None
    """The toolkit's own C++ compiler, where nvcc cannot work with the system's."""


def cards() -> List[int]:
    """Return the compute capabilities of this machine's cards, with 0 for an unknown one."""
    found = gpus.find_gpus(dict(os.environ)).usable
    return [int((gpu.capability or "0").replace(".", "")) for gpu in found]


def find_toolkit(
    major: int, architectures: Sequence[int], python: str, fetch: Callable[[int], str]
) -> Toolkit:
    """Find a toolkit for TensorFlow's CUDA `major`. `fetch` returns the home of a new one."""
    problems: Dict[str, str] = {}

    def toolkit_of(nvcc: str) -> Optional[Toolkit]:
        version = re.search(r"release ((\d+)\.\d+)", output_of([nvcc, "--version"]) or "")
        if not version or nvcc in problems:
            return None
        problems[nvcc] = f"is {version[0]}"
        home = os.path.dirname(os.path.dirname(nvcc))
        own = glob.glob(glob.escape(home) + "/bin/*-conda-linux-gnu-c++")
        for compiler in [None, *own] if int(version[2]) == major else []:
            error = _trial_error(nvcc, compiler)
            if not error:
                return Toolkit(home, version[1], _to_build(nvcc, architectures), compiler)
            problems[nvcc] = "fails here: " + error
        return None

    found = next(filter(None, map(toolkit_of, _compilers(python))), None)
    try:
        found = found or toolkit_of(os.path.join(fetch(major), "bin", "nvcc"))
    except LaunchError as error:
        problems["getting one"] = "failed: " + error.message
    if found:
        return found
    raise LaunchError(
        f"building Horovod for GPUs needs the compiler of CUDA {major}, and none works"
        + "".join(f"\n  {what} {why}" for what, why in problems.items()),
        f"`module load cuda/{major}`, or get one without root by `conda create -p ~/cuda -c "
        f"conda-forge 'cuda-nvcc={major}.*'` and set CUDA_HOME=~/cuda; for CPUs only, use --cpu",
    )


def _compilers(python: str) -> Iterator[str]:
    homes: List[Optional[str]] = [
        os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME")
    ]
    on_path = shutil.which("nvcc")
    homes += [os.path.dirname(os.path.dirname(program)) for program in (on_path, python) if program]
    for home in [*homes, *sorted(glob.glob("/usr/local/cuda*"), reverse=True)]:
        if home:
            yield os.path.join(os.path.expanduser(home), "bin", "nvcc")


def _trial_error(nvcc: str, compiler: Optional[str]) -> Optional[str]:
    """Up to 12.9, nvcc rejects the headers of glibc 2.41, and each release rejects newer gcc."""
    compiler = compiler or shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0]) or "c++"
    with tempfile.TemporaryDirectory() as work:
        with open(os.path.join(work, "trial.cu"), "w") as file:
            file.write(_TRIAL)
        done = subprocess.run(
            [os.path.abspath(nvcc), "-ccbin", compiler, "-c", "trial.cu"],
            cwd=work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    lines = done.stdout.decode("utf-8", "replace").splitlines() or ["no output"]
    return next((e for e in lines if "error" in e), lines[-1])[-200:] if done.returncode else None


def _to_build(nvcc: str, wanted: Sequence[int]) -> List[int]:
    """Code for a card also runs on later ones of its generation. The newest gets PTX as well."""
    known = sorted(
        {int(number) for number in re.findall(r"\bsm_(\d+)\b", output_of([nvcc, "--help"]) or "")}
    )
    for number in set(wanted).difference(known):
        raise UsageError(
            f"{nvcc} cannot build for compute capability {number / 10:.1f}",
            f"use another release of CUDA, or choose --cuda-arch from {', '.join(map(str, known))}",
        )
    older = [] if wanted else [card for card in cards() if card < _USUAL_CARDS[0]]
    return sorted(set(wanted) or {*_USUAL_CARDS, *older}.intersection(known))

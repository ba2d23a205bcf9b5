"""What a GPU build needs: a CUDA compiler that matches TensorFlow's, and the cards to build for."""

import glob
import os
import re
import shutil
from typing import Iterator, List, NamedTuple, Optional, Sequence

from hvdlaunch.errors import LaunchError, UsageError
from hvdlaunch.host.install.target import output_of


class Toolkit(NamedTuple):
    home: str
    version: str
    architectures: List[int]
    """Compute capabilities, as 80 for 8.0."""


def _smi(*arguments: str) -> str:
    limit = ["timeout", "20"] if shutil.which("timeout") else []
    return output_of([*limit, "nvidia-smi", *arguments]) or ""


def has_gpu() -> bool:
    return _smi("-L").startswith("GPU ")


def find_toolkit(major: int, architectures: Sequence[int], python: str) -> Toolkit:
    """Find the toolkit for TensorFlow's CUDA `major`.

    `architectures` defaults to this machine's.
    """
    others = []
    for nvcc in _compilers(python):
        version = re.search(r"release (\d+)\.\d+", output_of([nvcc, "--version"]) or "")
        if version and int(version[1]) == major:
            home = os.path.dirname(os.path.dirname(nvcc))
            return Toolkit(home, version[0].split()[1], _supported(nvcc, architectures or _cards()))
        others += [f"{nvcc} is {version[0]}"] if version else []
    found = f" ({', '.join(dict.fromkeys(others))})" if others else ""
    raise LaunchError(
        f"building Horovod for GPUs needs the compiler of CUDA {major}, and there is none{found}",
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


def _cards() -> List[int]:
    found = re.findall(
        r"^(\d+)\.(\d)$", _smi("--query-gpu=compute_cap", "--format=csv,noheader,nounits"), re.M
    )
    if not found:
        raise UsageError(
            "nvidia-smi does not report which cards to build for",
            "name their compute capabilities, as in --cuda-arch 80,90 for the A100 and the H100",
        )
    return [int(major + minor) for major, minor in found]


def _supported(nvcc: str, wanted: Sequence[int]) -> List[int]:
    known = sorted(
        {int(number) for number in re.findall(r"\bsm_(\d+)\b", output_of([nvcc, "--help"]) or "")}
    )
    for number in set(wanted).difference(known):
        raise UsageError(
            f"{nvcc} cannot build for compute capability {number / 10:.1f}",
            f"use another release of CUDA, or choose --cuda-arch from {', '.join(map(str, known))}",
        )
    return sorted(set(wanted))

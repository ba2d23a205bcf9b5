"""Everything that a Horovod wheel depends on, which is also its key in the cache."""

import hashlib
import json
import os
import platform
import shlex
import shutil
from typing import Any, Dict, List, NamedTuple, Optional

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install.cuda import Toolkit
from hvdlaunch.host.install.patches import Patch, patches_for
from hvdlaunch.host.install.target import Target, output_of
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.versions import version_tuple

HOROVOD_VERSION = "0.28.1"
HOROVOD_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# CMake 4 refuses the minimum version that Horovod's copy of Gloo declares.
BUILD_TOOLS = ["cmake>=3.25,<4", "setuptools<76", "wheel<0.46", "packaging"]

_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")
_CUDA_VARIABLES = ("CUDAFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_PIP_NCCL = "$ORIGIN/../../nvidia/nccl/lib"


class Recipe(NamedTuple):
    patches: List[Patch]
    env: Dict[str, str]
    """Horovod's build switches."""
    inputs: Dict[str, Any]
    """The other things that the result depends on."""
    paths: Dict[str, str]
    """Variables that tell the build where things are, which does not change the result."""

    @property
    def key(self) -> str:
        return _key([self.patches, self.env, self.inputs])

    def key_of(self, *inputs: str) -> str:
        """Return the key of another wheel, which depends on only some of these inputs."""
        return _key([self.inputs[name] for name in inputs])

    @property
    def version(self) -> str:
        """Return the wheel's version, by which an installed build is recognised."""
        return f"{HOROVOD_VERSION}+hvdlaunch.k{self.key}"

    @property
    def mpi(self) -> bool:
        return "HOROVOD_WITH_MPI" in self.env


def _key(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def require_mpi() -> None:
    if not _mpi():
        raise LaunchError(
            "--mpi needs Open MPI's compilers, and `mpicxx` is not on the PATH",
            "`apt install openmpi-bin libopenmpi-dev`; on a cluster, `module load openmpi`",
        )


def recipe_for(target: Target, toolkit: Optional[Toolkit] = None) -> Recipe:
    tensorflow = target.packages["tensorflow"]
    mpi = _mpi()
    env = {
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
    }
    inputs = {
        "source": HOROVOD_SHA256,
        "tools": BUILD_TOOLS,
        "python": target.abi,
        "platform": [platform.system(), platform.machine(), platform.libc_ver()],
        # Horovod compiles for the vector instructions of the machine that builds it.
        "vectors": _vector_instructions(),
        "tensorflow": [tensorflow["distributions"], _build_digest(tensorflow["location"])],
        "compiler": _compiler(),
        "flags": {name: os.environ.get(name) for name in _COMPILER_VARIABLES},
        "mpi": mpi,
    }
    paths = {}
    if toolkit:
        cards = ",".join(map(str, toolkit.architectures))
        env.update(
            HOROVOD_GPU_OPERATIONS="NCCL",
            HOROVOD_NCCL_LINK="SHARED",
            HOROVOD_BUILD_CUDA_CC_LIST=cards,
        )
        own_nccl = os.environ.get("HOROVOD_NCCL_HOME")
        nccl = os.path.abspath(os.path.expanduser(own_nccl)) if own_nccl else target.nccl
        env["NCCL_RUN_PATH"] = f"{nccl}/lib;{nccl}/lib64" if own_nccl else _PIP_NCCL
        inputs.update(
            cuda=toolkit.version,
            cuda_flags={name: os.environ.get(name) for name in _CUDA_VARIABLES},
            cuda_host=toolkit.host_compiler and output_of([toolkit.host_compiler, "--version"]),
            nccl=checksum(os.path.join(nccl, "include", "nccl.h")),
        )
        paths = {
            "HOROVOD_CUDA_HOME": toolkit.home,
            "HOROVOD_NCCL_HOME": nccl,
            "CUDAHOSTCXX": toolkit.host_compiler or "",
            # conda keeps the headers and libraries only here, where Horovod does not look.
            "CMAKE_PREFIX_PATH": os.path.join(
                toolkit.home, "targets", platform.machine() + "-linux"
            ),
        }
    return Recipe(
        patches_for(version_tuple(tensorflow["version"]), bool(toolkit)), env, inputs, paths
    )


def require_build_tools() -> None:
    missing = [] if _compiler() else ["a C++ compiler"]
    missing += [] if shutil.which("make") else ["make"]
    if missing:
        raise LaunchError(
            "building Horovod needs {}".format(" and ".join(missing)),
            "`apt install g++ make` or `dnf install gcc-c++ make`; on a cluster, `module load gcc`",
        )


def _compiler() -> Optional[str]:
    return output_of([*shlex.split(os.environ.get("CXX") or "c++"), "--version"])


def _mpi() -> Optional[List[Optional[str]]]:
    """Return what identifies the MPI library, if there is a compiler for it."""
    command = output_of(["mpicxx", "-show"])
    return [command, output_of(["mpicxx", "--showme:version"])] if command else None


def _vector_instructions() -> List[str]:
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            return sorted({"avx", "f16c", "fma"}.intersection(file.read().split()))
    except OSError:
        return []


def _build_digest(tensorflow: str) -> str:
    """Return a hash that differs between builds of one TensorFlow, such as conda's and pip's."""
    digest = hashlib.sha256()
    for name in sorted(os.listdir(tensorflow)):
        path = os.path.join(tensorflow, name)
        if name.startswith("libtensorflow") and os.path.isfile(path):
            with open(path, "rb") as file:
                digest.update(file.read(1 << 16) + str(os.path.getsize(path)).encode())
    return digest.hexdigest()

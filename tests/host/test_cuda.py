"""Real CUDA builds of TensorFlow and Horovod, without a GPU. `make test-cuda` runs these.

`setup` sees no nvcc and no conda on its PATH. For TensorFlow 2.15, the system's headers are also
made to declare what those of glibc 2.41 do. The environments are kept, as .venv-cuda-VERSION.
"""

import json
import os
import subprocess
import sys

import pytest

from hvdlaunch.host.install.steps import Steps
from hvdlaunch.host.install.target import Target
from hvdlaunch.shared.versions import version_tuple
from tests.support import nvidia_smi
from tests.support.launching import HVDLAUNCH, clean_environment
from tests.support.needs import ROOT

pytestmark = pytest.mark.cuda

NEW_GLIBC = """#ifdef __cplusplus
extern "C" double cospi(double) noexcept(true);
#endif
"""
INSPECT = """
import ctypes, glob, json, os
import horovod.tensorflow as hvd
ctypes.CDLL(glob.glob(hvd.__path__[0] + "/mpi_lib*.so")[0], os.RTLD_NOW)  # every symbol resolves
nccl = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}
print(json.dumps([bool(hvd.cuda_built()), bool(hvd.nccl_built()), sorted(nccl)]))
"""


@pytest.fixture(scope="module", params=["2.22", "2.15"])
def cuda_python(request):
    folder = ROOT / f".venv-cuda-{request.param}"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = str(folder / "bin" / "python")
    env = {**clean_environment(), "PATH": "/usr/bin:/bin"}
    if request.param == "2.15":
        (folder / "glibc.h").write_text(NEW_GLIBC)
        (folder / "g++").write_text(f'#!/bin/sh\nexec g++ -include "{folder}/glibc.h" "$@"\n')
        (folder / "g++").chmod(0o755)
        env["CXX"] = str(folder / "g++")
    options = ["--python", python, "--tensorflow", request.param]
    subprocess.run([HVDLAUNCH, "setup", "--gpu", *options], env=env, check=True)
    return python


def test_it_loads_without_a_library_path(cuda_python):
    env = {name: value for name, value in clean_environment().items() if name != "LD_LIBRARY_PATH"}
    cuda, nccl, (library,) = json.loads(
        subprocess.check_output([cuda_python, "-c", INSPECT], env=env)
    )
    assert cuda
    assert nccl
    assert library.endswith("/site-packages/nvidia/nccl/lib/libnccl.so.2")


def test_it_serves_the_usual_cards_with_pinned_libraries(cuda_python):
    found = Target(cuda_python, Steps(print)).packages
    cards = {f"sm_{card}" for card in (60, 70, 75, 80, 86, 89, 90, 100, 120)}
    assert set(found["horovod"]["build"]["capabilities"]) == {*cards, "compute_120"}
    build = found["tensorflow"]["build"]
    assert build["installed"]["nccl"] == build["requires"]["nccl"]
    assert version_tuple(build["installed"]["cudnn"]) < (9, 11)
    assert any(card.startswith("compute_") for card in build["capabilities"])


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a real driver")
def test_the_checks_read_a_real_build(cuda_python, local):
    local.write("train.py", "import horovod.tensorflow, tensorflow\ntensorflow.zeros(1) + 1")
    train = ["train", "--python", cuda_python]
    old = nvidia_smi.on_path(local, 2, name="GeForce GTX 780", driver="470.82.01")
    said = local.run(*train, "train.py", env=old, status=69).err
    assert [word for word in said.split() if word.startswith("[")] == [
        "[driver]",
        "[card]",
        "[libcuda]",
    ]
    env = nvidia_smi.on_path(local, 2)
    said = local.run(*train, "--skip-check", "libcuda", "train.py", env=env, status=69).err
    assert "was given a GPU, but TensorFlow" in said
    assert "NCCL" not in said

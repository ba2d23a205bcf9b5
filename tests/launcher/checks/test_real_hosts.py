"""What real GPU hosts and real wheels bring. Only nvidia-smi is a stand-in."""

import json
import os
import platform
import struct
from types import SimpleNamespace

import pytest

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install import libraries
from hvdlaunch.host.install.install import SetupOptions, prepare
from hvdlaunch.host.probes import gpus, packages
from tests.launcher.checks.test_checks import accepted, foreign_horovod, refused, stack
from tests.support import nvidia_smi

HEADER = """
#define TF_CUDA_VERSION "12.5.1"
#define TF_CUDA_COMPUTE_CAPABILITIES 60, 70, 80, 89, 90
"""
METADATA = """
Requires-Dist: nvidia-cudnn-cu12<10.0,>=9.3.0.75; extra == "and-cuda"
Requires-Dist: nvidia-nccl-cu12<3.0,>=2.30.7; extra == "and-cuda"
"""


def wheel(site, folder="site", cudnn="9.10.2.21", nccl="2.30.7"):
    """TensorFlow 2.22 says nothing in its build information but that it has CUDA."""
    options = stack(site, "tensorflow-2.22.1", "[('is_cuda_build', True)]", folder=folder)
    site.write(f"{folder}/tensorflow/include/third_party/gpus/cuda/cuda_config.h", HEADER)
    site.write(f"{folder}/tensorflow-2.22.1.dist-info/METADATA", METADATA)
    for name, version in {"cudnn": cudnn, "nccl": nccl}.items():
        site.write(f"{folder}/nvidia_{name}_cu12-{version}.dist-info/METADATA", "")
    return options


def test_the_cards_and_the_driver_are_read_from_the_wheel(local):
    options = wheel(local)
    hopper = {"name": "NVIDIA H100", "capability": "9.0"}
    assert "driver 550.54.15 cannot compile: it needs 555" in refused(local, *options, **hopper)
    assert "needs compute capability 6.0" in refused(local, *options, capability="5.2")
    accepted(local, *options, "--skip-check", "driver", **hopper)
    accepted(local, *options, driver="555.42.02", **hopper)
    assert "[driver]" not in accepted(local, *options)
    blackwell = accepted(local, *options, capability="12.0", driver="570.86.10")
    assert "compiled at the first start" in blackwell
    assert "built for CUDA 12.8" not in blackwell


def test_a_v100_needs_an_older_cudnn_which_setup_pins(local):
    options = wheel(local, cudnn="9.11.0.98")
    assert "too old for cuDNN 9.11.0.98" in refused(local, *options, capability="7.0")
    build = packages.find("tensorflow", [str(local.folder / "site")])["build"]
    assert libraries.cudnn_pins(build, 12) == ["nvidia-cudnn-cu12==9.10.2.21"]
    assert libraries.nccl_pin(build, 12) == "nvidia-nccl-cu12==2.30.7"


def fat_binary(*code):
    entries = b"".join(struct.pack("<H2xIQ12xI", kind, 32, 0, card) for kind, card in code)
    return bytes.fromhex("50ed55ba01001000") + struct.pack("<Q", len(entries)) + entries


def test_a_horovod_for_other_cards_is_refused(local):
    options = wheel(local)
    foreign_horovod(local, "2.22.1")
    library = b"GlooAllreduce NCCLAllreduce" + fat_binary((2, 80), (2, 90), (1, 90))
    local.write("site/horovod/tensorflow/mpi_lib.so", library)
    assert "has no code in its Horovod" in refused(local, *options, capability="7.5")
    env = nvidia_smi.on_path(local, 1, capability="8.6")
    assert "[card]" not in local.run("plan", *options, "train.py", env=env).err


def test_hosts_must_have_one_nccl(local):
    hosts = []
    for name, folder, nccl in (("localhost", "site", "2.30.7"), ("127.0.0.1", "other", "2.32.7")):
        wheel(local, folder, nccl=nccl)
        local.write(f"{folder}/horovod/__init__.py", "")
        local.write(f"{folder}/horovod-0.28.1.dist-info/METADATA", "")
        local.write(f"{folder}/horovod/tensorflow/mpi_lib.so", "GlooAllreduce NCCLAllreduce")
        env = {"PYTHONPATH": f"{local.folder}/{folder}"}
        hosts.append({"name": name, "gpus": [len(hosts)], "env": env})
    local.write("train.py", "import horovod.tensorflow")
    local.write("hvdlaunch.yaml", json.dumps({"hosts": hosts}))
    assert "it has NCCL 2.32.7, unlike localhost (2.30.7)" in refused(local, gpus=2)


def planned(site, count, *options, **state):
    env = nvidia_smi.on_path(site, count, **state)
    done = site.run("plan", "--json", *options, "true", env=env)
    return [rank["gpu"]["index"] for rank in json.loads(done.out)["ranks"]]


@pytest.mark.parametrize("name", ["NVIDIA DGX Display", "Quadro T400"])
def test_a_display_card_gets_a_rank_only_when_chosen(local, name):
    cards = {"1": {"name": name, "memory.total": 4096}}
    assert planned(local, 3, cards=cards) == [0, 2]
    assert planned(local, 3, "--gpus", "0,1", cards=cards) == [0, 1]
    assert planned(local, 1, cards={"0": cards["1"]}) == [0]


def test_a_card_that_another_container_has_filled(local):
    local.write("train.py", "")
    cards = {"0": {"memory.used": 39000}, "1": {"memory.used": 1200}}
    assert "cannot be seen from here (39,000 MiB)" in refused(local, gpus=2, cards=cards)
    assert planned(local, 2, "--gpus", "free", cards=cards) == [1]


def test_a_jetson(local):
    card = {"uuid": "b1f0a7c2-1111-5222-8333-444455556666", "memory.total": "[N/A]"}
    env = nvidia_smi.on_path(local, 1, name="Orin (nvgpu)", cards={"0": card})
    assert local.run("train", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES", env=env).lines() == ["0"]


def test_a_slow_nvidia_smi_is_waited_for_but_not_for_ever(local):
    env = {**os.environ, **nvidia_smi.on_path(local, 1, hang=1)}
    assert gpus.find_gpus(env).usable
    assert gpus.find_gpus(env, 0.2).problem == "nvidia-smi did not answer within 0.2 s"


def test_wsl_has_nvidia_smi_off_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_WSL", str(nvidia_smi.install(tmp_path, 2)))
    assert len(gpus.find_gpus({"PATH": "/nowhere"}).usable) == 2


def test_a_sites_nccl_conf_is_left_alone_and_nccl_is_left_memory(local):
    show = "sh", "-c", "echo $NCCL_SOCKET_IFNAME $TF_FORCE_GPU_ALLOW_GROWTH"
    env = nvidia_smi.on_path(local, 2)
    assert local.run("train", *show, env=env).lines(0) == ["=lo true"]
    env["NCCL_CONF_FILE"] = str(local.write("nccl.conf", "NCCL_SOCKET_IFNAME=ib0\n"))
    assert local.run("train", *show, env=env).lines(0) == ["true"]


def test_on_aarch64_pypi_has_no_build_for_gpus(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    empty = SimpleNamespace(packages={})
    with pytest.raises(LaunchError, match=r"(?s)aarch64 has no CUDA.*NVIDIA's build"):
        prepare(empty, None, SetupOptions(gpu=True))


@pytest.mark.parametrize(("name", "is_work"), [("tf_Device_Event", False), ("tf_Compute", True)])
def test_the_thread_that_polls_a_gpu_cannot_hide_a_hang(local, name, is_work):
    script = (
        "import threading, time\n"
        "def spin():\n"
        f"    print({name!r}, end='', file=open('/proc/thread-self/comm', 'w'), flush=True)\n"
        "    while time.process_time() < 3: pass\n"
        "thread = threading.Thread(target=spin); thread.start(); thread.join()\n"
    )
    local.write("job.py", script)
    local.run("train", "--hang-timeout", "1.5", "job.py", status=0 if is_work else 124)

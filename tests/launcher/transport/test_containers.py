"""`wrapper`, with bubblewrap as a real container."""

import os
import sys

import pytest

from tests.support import needs, nvidia_smi
from tests.support.launching import SCRIPTS, job_processes, wait_until


@pytest.fixture
def sandbox():
    """As in a container, it has its own processes, home and PATH."""
    isolated = "--unshare-pid --proc /proc --tmpfs /mnt --setenv INSIDE yes"
    path = f"{os.path.dirname(sys.executable)}:/bin"
    return f"{needs.program('bwrap')} --dev-bind / / {isolated} --setenv PATH {path}"


def test_horovod_runs_across_containers(head, sandbox, horovod):
    wrapper = ["--activate", "export WHERE=here", "--wrapper", sandbox + ' --setenv SEEN "$WHERE"']
    done = head.run(
        "train",
        "-H",
        "a,b",
        *wrapper,
        "sh",
        "-c",
        f"echo $INSIDE $SEEN; python {SCRIPTS}/allreduce.py",
    )
    assert done.lines(1) == ["yes here", "sum 3 cross 1 2", "sum 3 cross 1 2"]


def test_nothing_stays_in_a_container_when_the_launcher_is_killed(head, sandbox):
    launch = head.start_four("--wrapper", sandbox, SCRIPTS / "family.sh").wait_for("] up", 4)
    launch.process.kill()
    wait_until(lambda: not job_processes(), 5, "the end of every process")


def test_a_container_without_gpus_is_told_from_a_cpu_image(local, sandbox, horovod):
    env = nvidia_smi.on_path(local, 1)
    local.write("train.py", "import tensorflow")
    said = local.run("train", "--wrapper", sandbox, "train.py", env=env, status=69).err
    assert "this container was started without them" in said
    assert "--gpus all" in said
    with_gpus = f"{sandbox}:{local.folder}/bin"
    assert (
        "this is a CPU image"
        in local.run("train", "--wrapper", with_gpus, "train.py", env=env, status=69).err
    )


def test_a_wrapper_that_fails_is_quoted(local):
    said = local.run("train", "--wrapper", "no-such-engine run", "true", status=69).err
    assert "no-such-engine: not found" in said
    assert "docker run -i" in said

"""Checkpoints: a job that was killed or drained ends as one that never stopped."""

import json
import shutil
import signal

import pytest

from tests.support import needs
from tests.support.launching import SCRIPTS

RESUMABLE = SCRIPTS / "resumable.py"


def result(launch):
    first, *others = (json.loads(line) for line in launch.lines() if line.startswith("{"))
    assert all(other == first for other in others)
    return first


def assert_same_end(resumed, undisturbed):
    assert {**resumed, "from": [0]} == undisturbed


def steps_in(folder):
    return [int(path.name.split("-")[2]) for path in sorted(folder.iterdir())]


def test_killed_mid_epoch_with_the_first_host_lost_and_a_copy_damaged(head, cluster, undisturbed):
    a, b = (cluster[name].disk / "killed" for name in "ab")
    arguments = ["--name", "n", RESUMABLE, "/mnt/killed", "die:20"]
    assert "rank 1 on a was killed by SIGKILL" in head.start_four(*arguments).finish(137).err
    assert steps_in(a) == steps_in(b) == [14, 15, 18]

    shutil.rmtree(a)
    newest = max(b.iterdir())
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 300] = bytes(300)
    newest.write_bytes(content)
    resumed = head.start_four(*arguments).finish(0)
    assert f"passing over /mnt/killed/{newest.name} on b: it is damaged" in resumed.err
    assert result(resumed)["from"] == [15]
    assert_same_end(result(resumed), undisturbed)
    assert steps_in(a) == steps_in(b) == [51, 54, 56]


def test_drained_then_resumed_by_another_run_on_fewer_ranks(head, undisturbed):
    launch = head.start_four(RESUMABLE, "shared", "wait:4").wait_for("waiting")
    launch.process.send_signal(signal.SIGUSR1)
    launch.finish(75)
    step = steps_in(head.folder / "shared")[-1]
    assert f"the last checkpoint is of step {step}\n" in launch.err
    before = set((head.folder / "shared").iterdir())

    refused = head.run("train", RESUMABLE, "shared", status=69)
    assert "holds checkpoints of another run" in refused.err
    assert "--resume" in refused.err

    resumed = head.run("train", "--resume", "-np", "2", "--batch-size", "8", RESUMABLE, "shared")
    assert result(resumed)["from"] == [step]
    # The base is still 0.01 for a batch of 2. The effective batch has gone from 8 to 16.
    assert "learning rate 0.08 = 0.01 x 8" in resumed.err
    assert result(resumed)["rate"] == pytest.approx(2 * undisturbed["rate"])

    fresh = head.run("train", "--fresh", "--batch-size", "56", RESUMABLE, "shared")
    assert result(fresh)["from"] == [0]
    assert before <= set((head.folder / "shared").iterdir())


def test_keras_2_with_accumulation(local, horovod):
    python = needs.interpreter(".venv-keras2")
    train = ["train", "--python", python, "-np", "2", "--accumulate", "3"]
    straight = local.start(*train, RESUMABLE, "straight")
    local.run(*train, "--name", "n", RESUMABLE, "killed", "die:14", status=137)
    resumed = local.run(*train, "--name", "n", RESUMABLE, "killed", "die:14")
    assert result(resumed)["from"] == [12]
    assert_same_end(result(resumed), result(straight.finish(0)))

"""Root causes and hangs, with real Horovod and a script that knows nothing of hvdlaunch."""

import json
import re

import pytest

from tests.support.launching import SCRIPTS


def attempts(site):
    return json.loads((site.folder / ".hvdlaunch/runs/n/run.json").read_text())["attempts"]


@pytest.mark.parametrize(
    "faults",
    [
        {
            "exception": (1, "KeyError: 'no such key'"),
            "kill": (137, "SIGKILL"),
            "segfault": (139, "string_at"),
        },
        {
            "late": (124, "wait for rank 1 on b, not yet in hvd.init()"),
            "missing": (124, "wait for rank 1 on b, missing from a collective"),
            "leave": (1, "rank 1 on b finished early"),
        },
    ],
    ids=" ".join,
)
def test_each_failure_is_blamed_on_its_rank_and_restarts_end_without_progress(
    head, horovod, faults
):
    options = ["-H", "a:1,b:1", "--name", "n", "--max-restarts", "9", "--hang-timeout", "4"]
    done = head.start("train", *options, SCRIPTS / "faulty.py", *faults).finish()
    for attempt, (status, words) in zip(attempts(head), faults.values(), strict=True):
        assert (attempt["rank"], attempt["status"]) == (1, status), attempt["report"]
        assert words in attempt["report"]
        assert status != 124 or "in stuck_here" in attempt["report"]
    why = (
        "would fail in the same way" if "leave" in faults else "has failed 3 times in a row with no"
    )
    assert "Not restarted: it " + why in done.err
    assert done.status == status


def test_frozen_and_stuck_are_hangs_and_busy_is_not(local, horovod):
    options = ["-np", "2", "--name", "n", "--max-restarts", "2", "--hang-timeout", "4"]
    done = local.run("train", *options, SCRIPTS / "faulty.py", "frozen", "all", "busy")
    frozen, stuck, busy = attempts(local)
    assert "wait for rank 1 on localhost, stopped by a signal" in frozen["report"]
    assert re.search(
        r"all ranks are stuck\n  ranks 0-1 on localhost, .*\n.* in stuck_here", stuck["report"]
    )
    assert busy["state"] == "succeeded"
    assert done.err.index("warning: no rank has done anything for 2 s") < done.err.index(
        "hung for 4 s"
    )
    assert "there is work on rank 1 on localhost, so it goes on" in done.err


def test_known_causes_get_a_hint(local):
    script = "echo 'ResourceExhaustedError: OOM when allocating' >&2; exit 1"
    assert (
        "fix: the device ran out of memory" in local.run("train", "sh", "-c", script, status=1).err
    )


def test_a_helpers_exception_that_its_rank_survived_is_not_the_cause(local):
    local.write("horovod.py", "")  # Only its name matters to the hook.
    helper = "python -c 'import horovod; 1/0'; touch survived; exec sleep 100"
    script = (
        f"[ {{rank}} = 1 ] || {{ {helper}; }}; until [ -e survived ]; do sleep 0.1; done; exit 5"
    )
    assert "error: rank 1 on" in local.run("train", "-np", "2", "sh", "-c", script, status=5).err


def test_a_rank_that_left_is_blamed_even_if_horovod_never_says_so(local, horovod):
    """That is a rare race, so rank 0 only sleeps in a frame that has the name of Horovod's."""
    local.write(
        "train.py",
        "import time, horovod.tensorflow as hvd\nhvd.init()\nif not hvd.rank():\n"
        "    exec('def horovod_allreduce(): time.sleep(100)')\n    horovod_allreduce()\n",
    )
    done = local.run("train", "-np", "2", "--hang-timeout", "4", "train.py", status=1)
    assert "error: rank 1 on localhost finished early" in done.err

"""hl.Checkpoint under `--auto`."""

import json

import pytest

from tests.rank.auto.launching import AUTO


def test_a_job_that_is_killed_in_each_fit_ends_as_one_that_was_not(local, horovod):
    train = ["train", "--auto", "-np", "2", "--seed", "3", "--warmup-epochs", "2"]
    straight = local.start(*train, AUTO / "resumable.py", "straight")
    broken = local.run(
        *train, "--max-restarts", "2", AUTO / "resumable.py", "broken", "14", "31", "99"
    )
    expected, found = (json.loads(each.lines(0)[0]) for each in (straight.finish(0), broken))
    assert (found["from"], found["to"], expected["to"]) == (29, 41, 41)
    assert found["weights"] == pytest.approx(expected["weights"], abs=1e-6)

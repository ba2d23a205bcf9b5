"""The size of a job after its hosts have changed, and when a silent host is lost."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdlaunch.launcher.cluster.silence import Silence
from hvdlaunch.launcher.job.sizes import Freedom, choose
from hvdlaunch.shared.rates import Batch

small = st.integers(1, 24)


@given(small, small, small, st.none() | st.integers(1, 64))
def test_a_script_that_accumulates_always_keeps_its_effective_batch(ranks, steps, most, rows):
    size = choose(Freedom(Batch(ranks, rows, steps), True, rows), 1, most)
    assert size.keeps_the_batch
    assert size.ranks * size.accumulate * size.share == ranks * steps
    assert size.ranks <= most
    assert size.share == 1 or (size.share < 1 and rows * size.share % 1 == 0)


@pytest.mark.parametrize(
    ("freedom", "least", "most", "expected"),
    [
        (Freedom(Batch(4), True, 32), 1, 2, "2 ranks, 2 steps, 1"),
        (Freedom(Batch(2), True, 32), 1, 4, "4 ranks, 1 steps, 1/2"),
        (Freedom(Batch(3), True, 32), 1, 2, "2 ranks, 2 steps, 3/4"),
        (Freedom(Batch(4), True, 32), 1, 3, "2 ranks, 2 steps, 1"),
        (Freedom(Batch(4), True, 32), 3, 3, "3 ranks, changed"),
        (Freedom(Batch(2), True), 1, 4, "2 ranks, 1 steps, 1"),
        (Freedom(Batch(2)), 1, 4, "4 ranks, changed"),
        (Freedom(Batch(4), True, is_global=True), 1, 3, "3 ranks, 1 steps, 1"),
    ],
)
def test_the_most_ranks_that_keep_it_are_used(freedom, least, most, expected):
    size = choose(freedom, least, most)
    how = f"{size.accumulate} steps, {size.share}" if size.keeps_the_batch else "changed"
    assert f"{size.ranks} ranks, {how}" == expected


def seconds_until_lost(missed, moves=False):
    silence = Silence()
    silence.patience = 600
    for beat in range(1, 1000):
        silence.training_moves = moves
        if lost := silence.lost(missed(beat)):
            return lost, 2 * beat
    return None


def test_one_silent_host_is_lost_soon_unless_training_goes_on():
    assert seconds_until_lost(lambda beat: {"a": 1, "b": beat}) == (["b"], 22)
    assert seconds_until_lost(lambda beat: {"a": 1, "b": beat}, moves=True) == (["b"], 622)


def test_when_all_are_silent_the_launcher_waits_as_long_as_the_ranks_do():
    assert seconds_until_lost(lambda beat: {"a": beat, "b": beat}) == (["a", "b"], 622)


def test_after_a_gap_a_host_gets_as_long_again_to_be_heard():
    assert seconds_until_lost(lambda beat: {"a": beat * (beat <= 30), "b": beat}) == (["b"], 138)

"""Which rows go to which rank: the one rule for the launcher's shards and for a script's own."""

import itertools
from array import array
from typing import List, Optional, Sequence

# Rows are dealt one step at a time at first, where sizes differ most, then in growing blocks.
_BLOCK_GROWTH = 256


def padded_length(rows: int, lanes: int) -> int:
    """The fewest rows that give every lane the same number. The excess is repeated rows."""
    return -(-rows // lanes) * lanes


def deal_once(rows: int, ranks: int) -> List[Sequence[int]]:
    """For evaluation: every row exactly once, in turn."""
    return [range(rank, rows, ranks) for rank in range(ranks)]


def deal_equally(
    rows: int, ranks: int, sizes: Optional[Sequence[float]] = None
) -> List[Sequence[int]]:
    """For training: shards of equal length that hold every row, and at most ranks - 1 twice."""
    if sizes is not None and ranks > 1:
        return _deal_by_size(sizes, ranks)
    lanes: List[Sequence[int]] = []
    for rank in range(ranks):
        lane = array("I", range(rank, padded_length(rows, ranks), ranks))
        lane[-1] %= rows
        lanes.append(lane)
    return lanes


def _deal_by_size(sizes: Sequence[float], ranks: int) -> List[Sequence[int]]:
    """Neighbours in size share a step, and the largest of them goes to the lightest rank."""
    order = array("I", sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True))
    repeats = padded_length(len(order), ranks) - len(order)
    order.extend(list(itertools.islice(itertools.cycle(reversed(order[-ranks:])), repeats)))

    lanes = [array("I") for _ in range(ranks)]
    totals = [0.0] * ranks
    start = 0
    while start < len(order):
        end = start + ranks * (1 + start // ranks // _BLOCK_GROWTH)
        for place, rank in enumerate(sorted(range(ranks), key=totals.__getitem__)):
            dealt = order[start + place : end : ranks]
            lanes[rank] += dealt
            totals[rank] += sum(map(sizes.__getitem__, dealt))
        start = end

    # Steps follow the file's order, so a sorted manifest stays sorted and a shuffled one shuffled.
    steps = sorted(range(len(lanes[0])), key=lanes[0].__getitem__)
    return [array("I", map(lane.__getitem__, steps)) for lane in lanes]

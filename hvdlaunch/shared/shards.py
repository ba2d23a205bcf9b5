"""Which rows go to which rank: the one rule for the launcher's shards and for a script's own."""

import bisect
import itertools
from array import array
from typing import Any, List, Optional, Sequence

# Rows are assigned one step at a time at first, where sizes differ most, then in growing blocks.
_BLOCK_GROWTH = 256
_TOLERANCE = 0.005
_SWAP_CANDIDATES = 500


def padded_length(rows: int, lanes: int) -> int:
    """Return the fewest rows that give every lane the same number. The excess is repeated rows."""
    return -(-rows // lanes) * lanes


def deal_once(rows: int, ranks: int) -> List[Sequence[int]]:
    """Assign evaluation rows: every row exactly once, in turn."""
    return [range(rank, rows, ranks) for rank in range(ranks)]


def deal_equally(
    rows: int, ranks: int, sizes: Optional[Sequence[float]] = None
) -> List[Sequence[int]]:
    """Assign training rows: equal shards that hold every row, and at most ranks - 1 rows twice."""
    if sizes is not None and ranks > 1:
        return _deal_by_size(sizes, ranks)
    lanes: List[Sequence[int]] = []
    for rank in range(ranks):
        lane = array("I", range(rank, padded_length(rows, ranks), ranks))
        lane[-1] %= rows
        lanes.append(lane)
    return lanes


def deal_whole(sizes: Sequence[int], ranks: int) -> List[Sequence[int]]:
    """Assign files, which are not cut: the largest first, each to the rank with the least."""
    lanes: List[List[int]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        rank = totals.index(min(totals))
        lanes[rank].append(index)
        totals[rank] += sizes[index]
    while _exchange(lanes, totals, sizes):
        pass
    return [sorted(lane) for lane in lanes]


def _exchange(lanes: List[List[int]], totals: List[int], sizes: Sequence[int]) -> bool:
    """Swap or move one file, so that the fullest or the emptiest rank gets nearer to another."""
    order = sorted(range(len(lanes)), key=totals.__getitem__)
    for heavy, light in [(order[-1], each) for each in order] + [(e, order[0]) for e in order]:
        gap = totals[heavy] - totals[light]
        if gap < 2:
            continue
        offered = {0: -1, **{sizes[index]: index for index in lanes[light]}}
        for size, give in {sizes[index]: index for index in lanes[heavy]}.items():
            other = min(offered, key=lambda other: abs(gap - 2 * (size - other)))
            if 0 < size - other < gap:
                lanes[heavy] = [each for each in lanes[heavy] if each != give]
                lanes[heavy] += [offered[other]] * (offered[other] >= 0)
                lanes[light] = [each for each in lanes[light] if each != offered[other]] + [give]
                totals[heavy] -= size - other
                totals[light] += size - other
                return True
    return False


def _deal_by_size(sizes: Sequence[float], ranks: int) -> List[Sequence[int]]:
    """Give each step rows of similar size, and the largest to the rank with the lowest total."""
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
    _even_out(lanes, totals, sizes)

    # Steps follow the file's order, so a sorted manifest stays sorted and a shuffled one shuffled.
    steps = sorted(range(len(lanes[0])), key=lanes[0].__getitem__)
    return [array("I", map(lane.__getitem__, steps)) for lane in lanes]


def _even_out(lanes: List[Any], totals: List[float], sizes: Sequence[float]) -> None:
    """Swap rows across steps to balance the totals, which an outlier among few rows can upset."""
    for _ in range(4 * len(lanes)):
        heavy, light = totals.index(max(totals)), totals.index(min(totals))
        gap = totals[heavy] - totals[light]
        if gap <= _TOLERANCE * totals[light]:
            return
        places = range(0, len(lanes[0]), 1 + len(lanes[0]) // _SWAP_CANDIDATES)
        offered = sorted((sizes[lanes[light][place]], place) for place in places)
        swaps = []
        for give in places:
            size = sizes[lanes[heavy][give]]
            near = bisect.bisect(offered, (size - gap / 2, 0))
            for other, take in offered[max(0, near - 1) : near + 1]:
                swaps.append((abs(gap - 2 * (size - other)), size - other, give, take))
        left, moved, give, take = min(swaps)
        if left >= gap:
            return
        lanes[heavy][give], lanes[light][take] = lanes[light][take], lanes[heavy][give]
        totals[heavy] -= moved
        totals[light] += moved

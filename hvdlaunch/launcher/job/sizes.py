"""Pure functions that keep the effective batch on another number of ranks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hvdlaunch.launcher.attempt.events import Event, messages_in
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.plan.placeholders import placeholders_in
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol import reports
from hvdlaunch.shared.rates import Batch


class Freedom(NamedTuple):
    """The job's first batch, and what the script lets the launcher change of it."""

    batch: Batch
    can_accumulate: bool = False
    rows: int | None = None
    """Any share that leaves a whole number of these can be a rank's batch."""
    is_global: bool = False


class Size(NamedTuple):
    ranks: int
    accumulate: int
    share: Fraction = Fraction(1)
    keeps_the_batch: bool = True

    def describe(self) -> str:
        if not self.keeps_the_batch:
            return "the effective batch changes, so the rate is recalculated"
        means = [f"accumulating {self.accumulate} steps"] * (self.accumulate > 1)
        means += [f"giving each rank {self.share} of a batch"] * (self.share != 1)
        return "the effective batch is kept" + " by " * bool(means) + " and ".join(means)


def freedom_of(attempts: Sequence[tuple[LaunchPlan, Sequence[Event]]], split: int) -> Freedom:
    """Each rank's batch must stay divisible by `split`."""
    first = attempts[0][0]
    batch, used = first.unsplit_batch, placeholders_in(first.spec)
    applied = {
        option
        for _, events in attempts
        for each in messages_in(events, reports.Applied)
        for option in each.options
    }
    batched = [(p, each) for p, events in attempts for each in messages_in(events, reports.Batched)]
    sizes = [round((e.rows or 0) * plan.run.split / plan.run.batch_share) for plan, e in batched]
    rows = math.gcd(*sizes) if sizes and all(sizes) else None
    rows = batch.per_rank if not sizes and "batch_size" in used else rows
    can_accumulate = first.spec.auto or "accumulate" in applied | used
    return Freedom(
        batch,
        can_accumulate=can_accumulate and all(each.can_accumulate for _, each in batched),
        rows=rows and rows // math.gcd(rows, split),
        is_global=any(each.is_global for _, each in batched),
    )


def choose(freedom: Freedom, least: int, most: int) -> Size:
    """Return the most ranks that keep the effective batch. If none do, all are used.

    A rank's batch never grows, since it might not fit into the GPU.
    """
    first = freedom.batch
    if freedom.is_global:
        return Size(most, first.accumulate)
    batches, can_adapt = first.ranks * first.accumulate, freedom.can_accumulate or freedom.rows
    for ranks in range(most, least - 1, -1) if can_adapt else [most]:
        fewest = math.ceil(batches / ranks)
        for steps in (
            range(fewest, 2 * fewest + 1) if freedom.can_accumulate else [first.accumulate]
        ):
            share = Fraction(batches, ranks * steps)
            if share == 1 or (share < 1 and freedom.rows and freedom.rows * share % 1 == 0):
                return Size(ranks, steps, share)
    return Size(most, first.accumulate, keeps_the_batch=False)


def resized(spec: JobSpec, first: LaunchPlan, size: Size) -> JobSpec:
    per_rank = first.unsplit_batch.per_rank
    return dataclasses.replace(
        spec,
        ranks=size.ranks,
        batch_size=per_rank and int(per_rank * size.share),
        base_batch_size=first.scaling.base_batch or per_rank,
        accumulate=size.accumulate,
        global_batch_size=None,
    )

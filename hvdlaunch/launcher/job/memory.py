"""Pure functions that answer a rank's running out of device memory."""

from __future__ import annotations

from collections.abc import Sequence

from hvdlaunch.launcher.attempt.events import messages_in
from hvdlaunch.launcher.job import sizes
from hvdlaunch.launcher.job.restarts import FinishedAttempt
from hvdlaunch.shared.protocol import reports


def further_split(history: Sequence[FinishedAttempt]) -> int | None:
    """Return by how much the next attempt divides each rank's batch, if that is ours to do."""
    last = history[-1]
    plan = last.plan
    freedom = sizes.freedom_of([(each.plan, each.events) for each in history], plan.run.split)
    is_barred = plan.spec.trainer or (
        "max_restarts" in plan.spec.given and not plan.spec.max_restarts
    )
    if is_barred or _is_elsewhere(last) or not (freedom.can_accumulate and freedom.rows):
        return None
    return _smallest_divisor(int(freedom.rows * plan.run.batch_share))


def describe_split(last: FinishedAttempt, times: int) -> str:
    rows, steps = _rows(last) or times, last.plan.scaling.batch.accumulate
    return (
        f"{last.plan.ranks[last.outcome.rank or 0]} ran out of memory at a batch of {rows}. "
        f"Going on with {rows // times} on each rank and {steps * times} accumulated steps, which "
        "keeps the effective batch and the rate. Batch norm, if any, sees the smaller batch"
    )


def advice(last: FinishedAttempt) -> str:
    """Return the flags with which the user can split the batch."""
    rows, scaling = _rows(last), last.plan.scaling
    if _is_elsewhere(last):
        return "the device ran out of memory outside training: use a smaller batch in that call"
    if rows == 1:
        return "the device ran out of memory at a batch of 1: use shorter rows or a smaller model"
    if not rows:
        return (
            "the device ran out of memory: halve the script's batch and double its accumulation. "
            "If it takes {batch_size} and {accumulate}, use --batch-size and --accumulate for that"
        )
    times = _smallest_divisor(rows) or 2
    batch = scaling.batch._replace(per_rank=rows).split(times)
    flags = f"--batch-size {batch.per_rank} --accumulate {batch.accumulate}"
    if not (last.plan.spec.auto and not last.plan.lr):  # which takes the script's batch as the base
        flags += f" --base-batch-size {scaling.base_batch or rows * last.plan.run.split}"
    if not all(each.can_accumulate for each in messages_in(last.events, reports.Batched)):
        return (
            f"the device ran out of memory: give the script a batch of {batch.per_rank}, and "
            f"multiply its gradient_accumulation_steps by {times}"
        )
    return f"the device ran out of memory: {flags} keeps the effective batch and the rate"


def _rows(attempt: FinishedAttempt) -> int | None:
    batched = messages_in(attempt.events, reports.Batched)
    return batched[-1].size if batched else attempt.plan.scaling.batch.per_rank


def _is_elsewhere(attempt: FinishedAttempt) -> bool:
    """Tell whether it is known to have happened outside the loops whose batch we could split."""
    own = (each for each in attempt.events if each.rank == attempt.outcome.rank)
    raised = messages_in(own, reports.Raised)
    return bool(attempt.has(reports.Batched) and raised and not raised[-1].in_loop)


def _smallest_divisor(number: int) -> int | None:
    return next((each for each in range(2, number + 1) if not number % each), None)

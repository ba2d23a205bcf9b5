"""Pure functions that decide whether to restart after a failure, when, and at what size."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hvdlaunch.launcher.attempt.events import Event, Outcome, messages_in
from hvdlaunch.launcher.cluster.link import Lost
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol import reports, wire

# An agent gives up after eleven heartbeats without input, and takes 2.5 s to kill its ranks.
FENCE_SECONDS = (wire.SILENT_BEATS + 1) * wire.HEARTBEAT_SECONDS + 3
_MAX_WITHOUT_PROGRESS = 3
_LONG_ENOUGH_SECONDS = 600  # to count as progress in a job that reports no checkpoints


class FinishedAttempt(NamedTuple):
    """One finished attempt."""

    plan: LaunchPlan
    events: Sequence[Event]
    outcome: Outcome

    def has(self, kind: type[reports.Report]) -> bool:
        return bool(messages_in(self.events, kind))

    @property
    def progressed(self) -> bool:
        if self.has(reports.Checkpointing):
            return self.has(reports.Checkpointed)
        return (
            bool(self.events) and self.events[-1].time - self.events[0].time >= _LONG_ENOUGH_SECONDS
        )

    @property
    def lost(self) -> list[str]:
        return [event.host for event in self.events if isinstance(event.what, Lost)]


def restart_limit(spec: JobSpec) -> int:
    """Return how many restarts are allowed. --min-ranks alone allows one for each host."""
    return (
        len(spec.hosts)
        if spec.min_ranks and "max_restarts" not in spec.given
        else spec.max_restarts
    )


def _attempts_without_progress(history: Sequence[FinishedAttempt]) -> int:
    return next(
        (count for count, attempt in enumerate(reversed(history)) if attempt.progressed),
        len(history),
    )


def why_not_restart(spec: JobSpec, history: Sequence[FinishedAttempt]) -> str | None:
    """Return why the failed job must not be restarted, or None."""
    if history[-1].outcome.cause == "check":
        return "it would fail in the same way"
    if len(history) > restart_limit(spec):
        return f"it has been restarted {len(history) - 1} times"
    if _attempts_without_progress(history) >= _MAX_WITHOUT_PROGRESS:
        return f"it has failed {_MAX_WITHOUT_PROGRESS} times in a row with no progress"
    return None


def delay(history: Sequence[FinishedAttempt]) -> float:
    """Return the seconds to wait.

    A lost host's ranks must be dead before others write the same checkpoints.
    """
    return max(
        3.0 * (_attempts_without_progress(history) - 1), FENCE_SECONDS if history[-1].lost else 0
    )


def checkpoint_folder(history: Sequence[FinishedAttempt]) -> str | None:
    """Return the folder where the library has saved. A restart must find a checkpoint there."""
    paths = [
        saved.path
        for attempt in history
        for saved in messages_in(attempt.events, reports.Checkpointed)
    ]
    return paths[-1].rpartition("/")[0] if paths else None


def resized(
    spec: JobSpec, first: FinishedAttempt, present: Collection[str], size: int
) -> tuple[JobSpec, str]:
    """Return the job on `size` ranks of the present hosts, and a message about its batch."""
    batch = first.plan.scaling.batch
    steps, left = divmod(batch.ranks * batch.accumulate, size)
    applied = any(
        "accumulate" in each.options for each in messages_in(first.events, reports.Applied)
    )
    if not left and (applied or any("{accumulate}" in argument for argument in spec.command)):
        accumulate, effect = steps, f"the effective batch is kept by accumulating {steps} steps"
    else:
        accumulate, effect = (
            batch.accumulate,
            "the effective batch changes, so the rate is recalculated",
        )
    smaller = dataclasses.replace(
        spec,
        hosts=tuple(host for host in spec.hosts if host.name in present),
        ranks=size,
        batch_size=batch.per_rank,
        accumulate=accumulate,
        global_batch_size=None,
    )
    return smaller, effect

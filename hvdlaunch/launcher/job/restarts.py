"""Pure: after a failure, whether to start again, when, and as what."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hvdlaunch.launcher.attempt.events import Event, Outcome, messages_in
from hvdlaunch.launcher.cluster.link import Lost
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol import reports, wire

# An agent that hears nothing gives up one beat after its tenth, and takes 2.5 s to kill its ranks.
FENCE_SECONDS = (wire.SILENT_BEATS + 1) * wire.HEARTBEAT_SECONDS + 3
_MAX_WITHOUT_PROGRESS = 3
_LONG_ENOUGH_SECONDS = 600  # to count as progress in a job whose checkpoints we do not hear of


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
    """--min-ranks alone allows a restart for each host that may be lost."""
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
    """Why the failed job is not started again, if it is not."""
    if history[-1].outcome.cause == "check":
        return "it would fail in the same way"
    if len(history) > restart_limit(spec):
        return f"it has been restarted {len(history) - 1} times"
    if _attempts_without_progress(history) >= _MAX_WITHOUT_PROGRESS:
        return f"it has failed {_MAX_WITHOUT_PROGRESS} times in a row with no progress"
    return None


def delay(history: Sequence[FinishedAttempt]) -> float:
    """A lost host's ranks must be dead before others write the same checkpoints."""
    return max(
        3.0 * (_attempts_without_progress(history) - 1), FENCE_SECONDS if history[-1].lost else 0
    )


def checkpoint_folder(history: Sequence[FinishedAttempt]) -> str | None:
    """Where the library is known to have saved, so that a restart must find a checkpoint there."""
    paths = [
        saved.path
        for attempt in history
        for saved in messages_in(attempt.events, reports.Checkpointed)
    ]
    return paths[-1].rpartition("/")[0] if paths else None


def resized(
    spec: JobSpec, first: FinishedAttempt, present: Collection[str], size: int
) -> tuple[JobSpec, str]:
    """The job on `size` ranks of the hosts that are present, and what that does to the batch."""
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
            "the effective batch changes, so the rate is derived anew",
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

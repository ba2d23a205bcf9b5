"""Pure functions that decide whether to restart after a failure, and when."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hvdlaunch.launcher.attempt.events import Event, Outcome, messages_in
from hvdlaunch.launcher.cluster.link import Lost
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol import reports

RETURN_SECONDS = 25.0
"""The time that a lost host gets to come back, where the job cannot go on without it."""
MAX_WITHOUT_PROGRESS = 3
_KILL_SECONDS = 3.0
_LONG_ENOUGH_SECONDS = 600  # to count as progress in a job that reports no checkpoints


class FinishedAttempt(NamedTuple):
    """One finished attempt."""

    plan: LaunchPlan
    events: Sequence[Event]
    outcome: Outcome
    saved_further: bool = False
    is_mended: bool = False
    """It ran out of memory, and the next attempt has a smaller batch."""

    @property
    def has_failed(self) -> bool:
        return self.outcome.state == "failed" and not self.is_mended

    def has(self, kind: type[reports.Report]) -> bool:
        return bool(messages_in(self.events, kind))

    @property
    def progressed(self) -> bool:
        if self.plan.spec.auto or self.has(reports.Checkpointing):
            return self.saved_further
        return (
            bool(self.events) and self.events[-1].time - self.events[0].time >= _LONG_ENOUGH_SECONDS
        )

    @property
    def lost(self) -> list[str]:
        return [event.host for event in self.events if isinstance(event.what, Lost)]


def failures(history: Sequence[FinishedAttempt]) -> list[FinishedAttempt]:
    return [attempt for attempt in history if attempt.has_failed]


def has_own_limit(spec: JobSpec) -> bool:
    """An elastic job goes on for as long as it makes progress, unless the user sets a limit."""
    return "max_restarts" in spec.given or not spec.is_elastic


def _failures_without_progress(history: Sequence[FinishedAttempt]) -> int:
    last = max((place for place, attempt in enumerate(history) if attempt.progressed), default=-1)
    return len(failures(history[last + 1 :]))


def why_not_restart(spec: JobSpec, history: Sequence[FinishedAttempt]) -> str | None:
    """Return why the failed job must not be restarted, or None."""
    if history[-1].outcome.cause == "check":
        return "it would fail in the same way"
    if has_own_limit(spec) and len(failures(history)) > spec.max_restarts:
        return f"it has been restarted {len(failures(history)) - 1} times"
    if _failures_without_progress(history) >= MAX_WITHOUT_PROGRESS:
        return f"it has failed {MAX_WITHOUT_PROGRESS} times in a row with no progress"
    return None


def delay(history: Sequence[FinishedAttempt]) -> float:
    """Return the seconds to wait.

    The ranks of a host whose agent has died are killed within them. Those of a host that is cut
    off live on, but Horovod lets them take no step without the others. Independent ones would.
    """
    last, spec = history[-1], history[-1].plan.spec
    if spec.independent and any(each.is_silent for each in messages_in(last.events, Lost)):
        return spec.launcher_timeout + spec.grace
    return max(3.0 * (_failures_without_progress(history) - 1), _KILL_SECONDS * bool(last.lost))

"""From an attempt's events to its outcome: above all, which rank caused a failure.

The first rank to exit is often not the cause. A rank that fails shuts Horovod down on its way
out, and its peers can die of that before it has finished dying.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hvdlaunch.errors import EXIT_DRAINED, EXIT_HUNG, EXIT_UNAVAILABLE
from hvdlaunch.launcher.attempt.events import Event, Outcome
from hvdlaunch.launcher.plan.model import LaunchPlan, RankPlan
from hvdlaunch.launcher.ranges import fold_numbers
from hvdlaunch.shared.text import count, ending

# How a rank ends when a scheduler's request to stop reaches it directly.
SIGNALLED_STATUSES = (-signal.SIGTERM, -signal.SIGUSR1, EXIT_DRAINED)
_VICTIM = re.compile(
    r"Horovod has been shut down|Horovod background loop uncaught exception"
    r"|gloo/transport/\S+\] (Connection closed by peer|Read error|Write error|writev|connect)"
    r"|MPI_\w+ failed, see MPI output"
)
_HINTS = (
    (
        r"ResourceExhaustedError|CUDA_ERROR_OUT_OF_MEMORY|OOM when allocating",
        "the device ran out of memory: halve --batch-size and double --accumulate",
    ),
    (r"MemoryError|std::bad_alloc", "the host ran out of memory: run fewer ranks on it"),
    (
        r"GPU is lost|fallen off the bus|CUDA_ERROR_(ECC_UNCORRECTABLE|DEVICE_UNAVAILABLE)",
        "the GPU has failed: see `nvidia-smi` on that host, and leave the GPU out with --gpus",
    ),
    (
        r"nccl\w+ failed|NCCL (error|WARN)",
        "run again with `-x NCCL_DEBUG=INFO` to see NCCL's reason",
    ),
    (
        r"No module named '(horovod|tensorflow|keras)",
        "run `hvdlaunch setup` on that host, or set --python",
    ),
    (
        r"FileNotFoundError|File not found",
        "that host needs the file too: --sync skips what git ignores, and only rank 0 saves models",
    ),
    (r"No space left on device", "free some disk space on that host"),
)
_QUOTED_LINES = 14


class _Fate(NamedTuple):
    """How one rank ended."""

    rank: RankPlan
    noticed: int
    """The place among the events of the first sign of its end."""
    status: int | None
    """None if we ended it."""
    exception: Event | None
    left: bool
    """It began to exit by itself."""
    words: str

    @property
    def failed(self) -> bool:
        return bool(self.status or (self.exception and self.status is None))

    @property
    def victim(self) -> bool:
        # Only Horovod's own abort is a signal that a peer's death can cause.
        could_follow = (self.status or 0) >= 0 or self.status == -signal.SIGABRT
        return could_follow and bool(_VICTIM.search(self.words))


def diagnose(
    plan: LaunchPlan, events: Sequence[Event], last_words: Callable[[int], str]
) -> Outcome:
    fates = _fates(plan, events, last_words)
    failures = [fate for fate in fates if fate.failed]
    culprit = next((fate for fate in failures if not fate.victim), None)
    for place, event in enumerate(events):
        if event.kind == "stop" and not (culprit and _precedes(culprit, place, event)):
            return _stopped(events, culprit)
        explains = event.kind == "refused" and culprit and event.rank == culprit.rank.rank
        if culprit and culprit.noticed < place and not explains:
            continue
        if event.kind == "lost":
            report = f"{event.host} was lost: {event.detail['reason']}"
            return Outcome("failed", EXIT_UNAVAILABLE, report, event.detail["fix"], cause="host")
        if event.kind == "refused":
            return Outcome(
                "failed",
                EXIT_UNAVAILABLE,
                event.detail["message"],
                event.detail["fix"],
                event.rank,
                cause="check",
            )
        if event.kind == "hung":
            if gone := [
                fate for fate in fates if fate.rank.rank == event.rank and fate.status == 0
            ]:
                return _deserted(gone[0], [])
            fix = "if the job can rightly be idle that long, raise --hang-timeout"
            return Outcome("failed", EXIT_HUNG, event.detail["report"], fix, event.rank, "hang")
        if event.kind == "absent":
            assert event.rank is not None
            report = f"{plan.ranks[event.rank]} ended without calling hvd.init(), where others wait"
            return Outcome("failed", 1, report, "call it on every rank", event.rank, "rank")
    drained = any(event.kind == "checkpointed" and event.detail["drain"] for event in events)
    if culprit and culprit.status == EXIT_DRAINED and drained:
        return Outcome("stopped", EXIT_DRAINED, "stopped by a signal to a rank" + _saved(events))
    if culprit:
        return _failed(culprit, [fate for fate in failures if fate.victim])
    if not failures:
        return Outcome("succeeded", 0, f"{count(plan.size, 'rank')} finished")
    if deserter := next(
        (fate for fate in fates if not fate.failed and (fate.left or fate.status == 0)), None
    ):
        return _deserted(deserter, failures)
    return _failed(failures[0], failures[1:])


def _deserted(deserter: _Fate, victims: Sequence[_Fate]) -> Outcome:
    report = f"{deserter.rank} finished early, while others still had work to do with it"
    fix = "every rank must take the same number of steps; see docs/failures.md"
    return Outcome("failed", 1, report + _victims(victims), fix, deserter.rank.rank, "rank")


def _precedes(culprit: _Fate, place: int, stop: Event) -> bool:
    """A scheduler's signal may end a rank a moment before the launcher hears of it."""
    signalled = culprit.status in SIGNALLED_STATUSES
    return culprit.noticed < place and not (signalled and stop.detail["drain"])


def _fates(
    plan: LaunchPlan, events: Sequence[Event], last_words: Callable[[int], str]
) -> list[_Fate]:
    own: dict[int, list[tuple[int, Event]]] = {}
    for place, event in enumerate(events):
        if event.rank is not None and event.kind in ("exception", "leaving", "exit"):
            own.setdefault(event.rank, []).append((place, event))
    fates = []
    mains = {(e.rank, e.detail["pid"]) for e in events if e.kind in ("started", "joined")}
    for rank, reported in own.items():
        # A helper's exception counts only if the rank then failed by itself, as a wrapper does.
        failed = any(e.detail.get("status") and not e.detail["signalled"] for _, e in reported)
        signs = [
            (place, event)
            for place, event in reported
            if failed or event.kind != "exception" or (rank, event.detail["pid"]) in mains
        ]
        if not signs:
            continue
        last = {event.kind: event for _, event in signs}
        end = last.get("exit")
        status = None if end is None or end.detail["signalled"] else end.detail["status"]
        exception = last.get("exception")
        words = exception.detail["text"] if exception else last_words(rank)
        fates.append(
            _Fate(plan.ranks[rank], signs[0][0], status, exception, "leaving" in last, words)
        )
    return sorted(fates, key=lambda fate: fate.noticed)


def _failed(culprit: _Fate, victims: Sequence[_Fate]) -> Outcome:
    status = culprit.status or 1
    known = culprit.exception.detail.get("known") if culprit.exception else None
    if known:
        report, fix, status = known["message"], known["fix"], known["status"]
        report = report if known["collective"] else f"{culprit.rank}: {report}"
    else:
        what = "raised an exception" if culprit.exception and status > 0 else ending(status)
        lines = [line for line in culprit.words.splitlines() if line.strip()][-_QUOTED_LINES:]
        report = f"{culprit.rank} {what}" + "".join("\n  | " + line[:300] for line in lines)
        fix = next((hint for pattern, hint in _HINTS if re.search(pattern, culprit.words)), None)
        if status == -signal.SIGKILL:
            fix = "the host may have run out of memory: see `dmesg` there, or run fewer ranks on it"
    code = status if status > 0 else 128 - status
    return Outcome(
        "failed",
        code,
        report + _victims(victims),
        fix,
        culprit.rank.rank,
        "check" if known else "rank",
    )


def _victims(fates: Sequence[_Fate]) -> str:
    if not fates:
        return ""
    ranks = fold_numbers(str(fate.rank.rank) for fate in fates)
    return f"\n  Rank{'s' * (len(fates) > 1)} {ranks} failed only as a result."


def _saved(events: Sequence[Event]) -> str:
    steps = [event.detail["step"] for event in events if event.kind == "checkpointed"]
    return f"; the last checkpoint is of step {steps[-1]:,}" if steps else ""


def _stopped(events: Sequence[Event], failure: _Fate | None) -> Outcome:
    place, stop = [(place, event) for place, event in enumerate(events) if event.kind == "stop"][-1]
    report = f"{'stopped' if stop.detail['drain'] else 'aborted'} by {stop.detail['cause']}"
    report += _saved(events)
    if failure and failure.exception and failure.noticed > place:
        report += (
            f"\n  While stopping, {failure.rank} failed: {failure.words.strip().splitlines()[-1]}"
        )
    return Outcome("stopped", stop.detail["status"], report, cause=stop.detail["cause"])

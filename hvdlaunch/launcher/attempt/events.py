"""What happened in an attempt, in the order in which the launcher learnt of it."""

from __future__ import annotations

from typing import Any, NamedTuple


class Event(NamedTuple):
    kind: str
    """From an agent: spawned, started, exit, lost. From a rank: joining, joined, applied, training,
    checkpointing, checkpointed, saved, exception, leaving. From the launcher: stop, refused,
    absent, hung."""
    time: float
    host: str
    rank: int | None
    detail: dict[str, Any]


class Outcome(NamedTuple):
    state: str
    """succeeded, failed or stopped."""
    status: int
    report: str
    fix: str | None = None
    rank: int | None = None
    """The rank that caused a failure."""
    cause: str = ""
    """Of a failure: rank, host, hang, or check for one that would recur. Of a stop: who asked."""
    run_dir: str = ""

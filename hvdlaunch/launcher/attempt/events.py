"""What happened in an attempt, in the order in which the launcher learnt of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from hvdlaunch.shared.protocol.record import Message, Record
from hvdlaunch.shared.protocol.reports import Raised

_Message = TypeVar("_Message", bound=Message)


class Stop(Message):
    cause: str
    status: int
    drain: bool


RESIZE = "a change of hosts"
"""The cause of a stop after which the job goes on."""


class Resize(Message):
    reason: str
    is_needed: bool
    """A host must be given back. Otherwise more have come, which can wait for a good moment."""


class Refused(Message):
    """The launcher ends the job, because it would train wrongly."""

    message: str
    fix: str | None


class FatalOutput(Message):
    """A rank printed what the job's preset counts as a failure."""

    rank: int
    refusal: Refused


class Absent(Message):
    """A rank ended without calling hvd.init()."""


class Hung(Message):
    report: str
    is_deadlock: bool = False
    """The script's own logic has caused it."""


class Warned(Message):
    text: str


class Event(NamedTuple):
    what: Message
    """A notice from an agent, a report from a rank, or one of the launcher's decisions above."""
    time: float
    host: str = ""
    rank: int | None = None
    pid: int | None = None
    """The process that sent a report."""

    def as_json(self) -> dict[str, Any]:
        """Return the event as events.jsonl stores it."""
        kind = "exception" if isinstance(self.what, Raised) else type(self.what).__name__.lower()
        detail: dict[str, Any] = {"pid": self.pid} if self.pid else {}
        for name, value in vars(self.what).items():
            if name != "rank":
                detail[name] = vars(value) if isinstance(value, Record) else value
        place = {"time": self.time, "host": self.host, "rank": self.rank}
        return {"kind": kind, **place, "detail": detail}


def messages_in(events: Iterable[Event], kind: type[_Message]) -> list[_Message]:
    return [event.what for event in events if isinstance(event.what, kind)]


class Outcome(NamedTuple):
    state: str
    """succeeded, failed or stopped."""
    status: int
    report: str
    fix: str | None = None
    rank: int | None = None
    """The rank that caused a failure."""
    cause: str = ""
    """For a failure: rank, host, hang, or check for one that would recur. For a stop: who asked."""
    run_dir: str = ""

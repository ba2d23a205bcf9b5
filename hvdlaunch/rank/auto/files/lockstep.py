"""Let the ranks meet before and after a file operation, so that one can do it for the others.

Meetings go through the first host's agent, not through Horovod. A script may make its folders
before it imports TensorFlow, and a rank that skips an operation must not leave the others waiting.
So each rank reports when it enters a collective, and no meeting waits for one that has.
"""

import contextlib
import functools
import os
import threading
from typing import Any, Dict, Iterator, NamedTuple, Optional, Sequence

import hvdlaunch
from hvdlaunch.rank.auto import compat
from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.imports import hide_from_autograph
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared.protocol import reports

_OURS = hvdlaunch.__path__[0] + os.sep
_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, _OURS, "<")


class Caller(NamedTuple):
    site: str
    """The innermost line of the script, which is the same on every rank."""
    file: str
    direct: bool
    """Whether the script made the call itself."""
    incidental: bool
    """Whether an import or hvdlaunch lies between the script and the call."""


def find_caller() -> Optional[Caller]:
    frame = compat.calling_frame()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    direct, incidental = True, False
    while frame:
        file = frame.f_code.co_filename
        in_a_library = file.startswith(_LIBRARIES) or "-packages" + os.sep in file
        if not in_a_library or frame.f_globals.get("__name__") == "__main__":
            return Caller(f"{os.path.basename(file)}:{frame.f_lineno}", file, direct, incidental)
        incidental = incidental or file.startswith((_OURS, "<frozen importlib"))
        frame, direct = frame.f_back, False
    return None


def rank() -> int:
    return int(setting("rank", 0))


def is_on() -> bool:
    """Ranks meet only where all of them run the same lines: not in a thread, a child or a step."""
    auto = state.auto
    return (
        auto.meets
        and not (auto.in_batches or auto.in_operation)
        and os.getpid() == auto.pid
        and threading.current_thread() is threading.main_thread()
    )


@contextlib.contextmanager
def operation() -> Iterator[None]:
    """What one operation calls in turn needs no meetings of its own."""
    before, state.auto.in_operation = state.auto.in_operation, True
    try:
        yield
    finally:
        state.auto.in_operation = before


def meet(site: str, value: Any = None, among: Optional[Sequence[int]] = None) -> Dict[int, Any]:
    """Return the value of each rank that came to this site. It must fit JSON.

    `among` are ranks that have just met, and that will all come however long they take.
    """
    met = channel.ask(reports.Meet(state.auto.phase, site, value, among))
    return {each.rank: each.value for each in met.attendees} if met else {rank(): value}


def enter_collective() -> None:
    if state.auto.meets and not state.auto.in_batches:
        state.auto.phase += 1
        report_phase()


def report_phase() -> None:
    channel.report_phase(
        reports.Phase(state.auto.phase, state.auto.has_trained and not state.loops)
    )


def watch_collectives(mpi_ops: Any) -> None:
    def counted(collective: Any) -> Any:
        @functools.wraps(collective)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if compat.is_eager():
                enter_collective()
            return collective(*arguments, **keywords)

        return hide_from_autograph(call)

    for name in ("allreduce", "grouped_allreduce", "allgather", "broadcast", "alltoall", "join"):
        name = "horovod_" + name
        setattr(mpi_ops.MPI_LIB, name, counted(getattr(mpi_ops.MPI_LIB, name)))

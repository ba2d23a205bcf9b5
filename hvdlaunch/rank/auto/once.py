"""Do a file operation once on each disk, on behalf of all ranks that share the disk."""

import contextlib
import functools
import os
import pathlib
import re
import tempfile
import weakref
from typing import Any, Callable, Optional, Tuple, Type

from hvdlaunch.rank.auto import disks, lockstep, world
from hvdlaunch.rank.hook.imports import hide_from_autograph
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state

Action = Callable[[], Any]
_REPEATED = {"FileExistsError": FileExistsError, "FileNotFoundError": FileNotFoundError}


def as_path(value: Any) -> Optional[str]:
    return os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else None


def concerns_the_script(caller: Optional[lockstep.Caller], path: str) -> bool:
    """Libraries keep their caches in hidden or temporary folders, and not every rank does."""
    path = disks.absolute(path)
    if not caller or path.startswith(("/dev/", "/proc/")):
        return False
    if caller.direct or caller.incidental:
        return caller.direct
    for root in (setting("run_dir"), os.getcwd()):
        if path.startswith(root + os.sep):
            return not re.search(r"/\.|/__pycache__", path[len(root) :])
    return "/." not in path and not path.startswith(tempfile.gettempdir() + os.sep)


def perform(site: str, path: str, action: Action, repeated: Tuple[Type[OSError], ...] = ()) -> Any:
    """Return what the rank that did it got.

    An error in `repeated` says that the work was done before. Rank 0's disk decides whether
    the script hears of that.
    """
    with lockstep.operation():
        writers = disks.meet_at(site, path)
        writer, result, error = writers.sharing[0], None, None
        if writer == lockstep.rank():
            try:
                with world.preserved():
                    result = action()
            except Exception as raised:
                error = raised
        outcome = [error and type(error).__name__, _encode(result), disks.absolute(path)]
        outcomes = lockstep.meet(site + " done", outcome, writers.ranks)
        disks.refresh(path)
        state.auto.written.add(disks.absolute(path))
        failure, value, _ = outcomes.get(writer, ["lost", None, None])
        first_failure, _, first_path = outcomes.get(0, [None, None, outcome[2]])
        if lockstep.rank() and first_path == outcome[2]:
            if _REPEATED.get(first_failure) in repeated:
                raise error or _REPEATED[first_failure](path)
            if _REPEATED.get(failure) in repeated:
                return None
        if error:
            raise error
        if writer == lockstep.rank():
            return result
        return action() if failure else _decode(value)


def _encode(result: Any) -> Any:
    if isinstance(result, pathlib.PurePath):
        return {"path": str(result)}
    if isinstance(result, tuple):
        return list(map(_encode, result))
    return result if isinstance(result, (str, int)) else None


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return pathlib.Path(value["path"])
    return tuple(map(_decode, value)) if isinstance(value, list) else value


def open_for_writing(site: str, path: str, real: Action, private: Action) -> Any:
    """Open the real file on one rank of each disk, and a private one that vanishes on the others.

    Once a rank has closed its file, it can read the real one.
    """
    opened = []
    perform(site, path, lambda: opened.append(real()))
    with lockstep.operation():
        file = opened[0] if opened else private()
    reference, closed = weakref.ref(file), False

    def close() -> None:
        nonlocal closed
        own = reference()
        if own is not None:
            type(own).close(own)
        if not closed and lockstep.is_on() and lockstep.find_caller():
            closed = True
            with lockstep.operation():
                lockstep.meet(site + " closed")
                disks.refresh(path)

    file.close = close  # through a weak reference, so that dropping the file still closes it
    return file


@contextlib.contextmanager
def private_path(like: str) -> Any:
    """Yield a path for a file that has no name any more once it has been opened."""
    with tempfile.TemporaryDirectory(prefix="hvdlaunch-") as folder:
        yield os.path.join(folder, os.path.basename(like))


def run_command(site: str, action: Callable[[], int]) -> int:
    """Run a command once on each host: first on rank 0's, since it may write to a shared disk."""
    with lockstep.operation():
        hosts = lockstep.meet(site, os.environ.get("HOROVOD_HOSTNAME"))
        ranks, own = sorted(hosts), lockstep.rank()
        runner = min(rank for rank in ranks if hosts[rank] == hosts[own])
        statuses = {}
        for name, runs in ((" first", runner == ranks[0]), (" others", runner != ranks[0])):
            status = None
            try:
                status = action() if runs and own == runner else None
            finally:
                met = lockstep.meet(site + name, status, ranks)
            statuses.update({rank: each for rank, each in met.items() if each is not None})
        return statuses[runner] if runner in statuses else action()


def wrap(function: Callable[..., Any], handler: Callable[..., Any], *leading: Any) -> Any:
    """Return a function that calls `handler(function, *leading, arguments, keywords)`."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return handler(function, *leading, arguments, keywords)

    return hide_from_autograph(wrapper)

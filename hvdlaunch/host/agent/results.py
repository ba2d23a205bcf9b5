"""Find what a run has written, and copy it to the run's folder before another run overwrites it."""

import collections
import contextlib
import hashlib
import os
import re
import stat
import threading
import time
from typing import Dict, List, Optional, Set, Tuple

from hvdlaunch.host.agent import syncing
from hvdlaunch.host.agent.files import native_path
from hvdlaunch.host.system.children import BUNDLE
from hvdlaunch.shared import owned
from hvdlaunch.shared.checkpoint_names import name_of
from hvdlaunch.shared.checksums import stamp
from hvdlaunch.shared.native import from_native, to_native
from hvdlaunch.shared.protocol.orders import Keeping, KeepSaved
from hvdlaunch.shared.protocol.questions import KeepResults, Result, Written
from hvdlaunch.shared.run_folders import CONTROL, RECORD, holds_workdir
from hvdlaunch.shared.trees import place_under

_LOOKING_SECONDS = 1.5
_MOST_FILES = 5000
_MANY_FILES = 2000  # A folder with more, and none of them new, holds data.
_SHARE_OF_DISK = 0.25
_TICK_SECONDS = 0.02  # The kernel stamps files with a coarser clock than ours.
_SAVES = os.path.join(os.path.dirname(os.path.dirname(BUNDLE)), "saves")


class Results:
    def __init__(self) -> None:
        self._started = 0.0
        self._kept: Dict[str, Result] = {}
        self._copying = threading.Lock()

    def on_start(self) -> None:
        self._started = self._started or time.time() - _TICK_SECONDS

    def keep_saved(self, order: KeepSaved) -> None:
        """Copy a model at once, since a run beside this one may save to the same path."""
        for path, saved in order.stamps.items():
            path = to_native(path)
            with contextlib.suppress(OSError):
                os.makedirs(_SAVES, 0o700, exist_ok=True)
                with owned.replacing(_note_about(path)) as file:
                    file.write(f"{saved} {order.keeping.run}".encode())
            with self._copying, contextlib.suppress(OSError):
                status = os.stat(path)
                used = sum(each.size for other, each in self._kept.items() if other != path)
                is_wanted = stamp(status) == saved and _is_result(path, order.keeping)
                if is_wanted and status.st_size <= _room(order.keeping) - used:
                    self._copy(path, status, order.keeping)

    def keep_all(self, request: KeepResults) -> Written:
        keeping, since = request.keeping, self._started or time.time() - request.seconds
        syncing.note_results(keeping.workdir, since)
        with self._copying:
            found, passed_over = _written_since(since, request)
            room, results = _room(keeping), {}
            for path, copy in list(self._kept.items()):
                if path in found and _is_of_another_run(path, found[path], keeping):
                    results[path], room = copy, room - copy.size
                elif not os.path.exists(path):
                    self._drop(path, keeping)
            newest = sorted(found, key=lambda path: -found[path].st_mtime)
            passed_over = next(iter(newest[_MOST_FILES:]), passed_over)
            for path in newest[:_MOST_FILES]:
                status = found[path]
                is_known = request.known.get(from_native(path)) == stamp(status)
                if is_known or _is_of_another_run(path, status, keeping):
                    continue
                results[path] = Result(status.st_size, stamp(status), is_kept=False)
                if status.st_size > room:
                    self._drop(path, keeping)
                    continue
                with contextlib.suppress(OSError):
                    results[path] = self._copy(path, status, keeping)
                    room -= status.st_size
        files = {from_native(path): result for path, result in {**self._kept, **results}.items()}
        return Written(files, passed_over and from_native(passed_over))

    def _copy(self, path: str, status: os.stat_result, keeping: Keeping) -> Result:
        import shutil

        result = Result(status.st_size, stamp(status), is_kept=True)
        if self._kept.get(path) != result:
            copy = _copy_of(path, keeping)
            os.makedirs(native_path(keeping.folder), 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            with open(path, "rb") as source, owned.replacing(copy, status.st_mode & 0o777) as file:
                shutil.copyfileobj(source, file, 1 << 20)
                if stamp(os.fstat(source.fileno())) != result.stamp:
                    raise OSError("it has changed meanwhile")
                if keeping.earlier and path not in self._kept:
                    owned.move_aside(copy, _copy_of(path, keeping.replace(folder=keeping.earlier)))
            self._kept[path] = result
        return result

    def _drop(self, path: str, keeping: Keeping) -> None:
        if self._kept.pop(path, None):
            with contextlib.suppress(OSError):
                owned.remove_file(_copy_of(path, keeping), re.escape(keeping.run) + "/.+")


def _copy_of(path: str, keeping: Keeping) -> str:
    return native_path(keeping.folder, place_under(from_native(path), keeping.workdir))


def _room(keeping: Keeping) -> float:
    with contextlib.suppress(OSError):
        disk = os.statvfs(native_path(keeping.run_dir))
        return min(keeping.limit, _SHARE_OF_DISK * disk.f_bavail * disk.f_frsize)
    return keeping.limit


def _note_about(path: str) -> str:
    return os.path.join(_SAVES, hashlib.sha256(os.fsencode(path)).hexdigest()[:24])


def _is_of_another_run(path: str, status: os.stat_result, keeping: Keeping) -> bool:
    with contextlib.suppress(OSError, ValueError), open(_note_about(path)) as file:
        saved, run = file.read().split()
        return saved == stamp(status) and run != keeping.run
    return False


def _is_result(path: str, keeping: Keeping) -> bool:
    """Checkpoints carry their run's name, and what is in the run's folder is its own already."""
    folder = native_path(keeping.run_dir)
    if path.startswith(folder + "/"):
        is_shared = holds_workdir(keeping.run_dir, keeping.workdir)
        if not is_shared or re.fullmatch(keeping.own_files, os.path.relpath(path, folder)):
            return False
    name = os.path.basename(path)
    return not (name.startswith(".") or name.endswith((".py", ".pyc")) or name_of(name))


def _written_since(
    since: float, request: KeepResults
) -> Tuple[Dict[str, os.stat_result], Optional[str]]:
    """Return the new files, and where the time ran out.

    The search is breadth first, so that a large tree of data costs only its deepest levels.
    """
    found = {}
    workdir = request.keeping.workdir
    roots = [os.path.normpath(native_path(workdir, path)) for path in (".", *request.paths)]
    waiting = collections.deque(dict.fromkeys(roots))
    seen, deadline = set(roots), time.monotonic() + _LOOKING_SECONDS
    entered: Set[Tuple[int, int]] = set()
    while waiting and time.monotonic() < deadline:
        path = waiting.popleft()
        with contextlib.suppress(OSError, ValueError):
            is_near = path in roots or os.path.dirname(path) == native_path(workdir)
            status = os.stat(path) if is_near else os.lstat(path)  # as for a link to scratch space
            if stat.S_ISREG(status.st_mode):
                is_new = status.st_ctime >= since and status.st_uid == os.getuid()
                if is_new and _is_result(path, request.keeping):
                    found[path] = status
            elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in entered:
                entered.add((status.st_dev, status.st_ino))
                inside = _entries(path, status.st_mtime >= since, path == native_path(workdir))
                waiting.extend(each for each in inside if each not in seen)
                seen.update(inside)
    return found, waiting[0] if waiting else None


def _entries(folder: str, has_new: bool, is_workdir: bool) -> List[str]:
    names = os.listdir(folder)
    is_run = RECORD in names and CONTROL in names
    is_other = is_run or {"pyvenv.cfg", "conda-meta", owned.MARK}.intersection(names)
    if not is_workdir and (is_other or (len(names) > _MANY_FILES and not has_new)):
        return []
    shown = (name for name in names if name[0] != "." and name != "__pycache__")
    return [os.path.join(folder, name) for name in shown]

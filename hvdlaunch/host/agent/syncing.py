"""The host's side of `--sync`: compare its tree with the launcher's and with the last sync's."""

import contextlib
import json
import os
import stat
from typing import Any, Dict, Iterable, Iterator, List, Optional, Tuple

from hvdlaunch.host.agent.files import as_host_error, native_path
from hvdlaunch.shared import owned
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.native import from_native
from hvdlaunch.shared.protocol.questions import ChangeTree, CompareTree, TreeChanges
from hvdlaunch.shared.trees import FOLDER, RECORD, Entry, entries_in, record_of

_OTHER = Entry("other", None)
_CODE = (".py", ".pyc", ".pyx", ".sh", ".so")
_CACHE = "__pycache__"


def _read_record(folder: str) -> Dict[str, Any]:
    """An unreadable record counts as empty. What differs is then moved aside."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        with open(native_path(folder, RECORD), encoding="ascii") as file:
            record = json.load(file)
        if record["format"] == 1:
            return {"entries": entries_in(record), "written": dict(record.get("written", {}))}
    return {"entries": {}, "written": {}}


def _entry_at(path: str) -> Optional[Entry]:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return _OTHER if os.path.lexists(path) else None
    digest = checksum(path) if stat.S_ISREG(mode) else None
    return FOLDER if stat.S_ISDIR(mode) else Entry(digest, mode & 0o777) if digest else _OTHER


def _is_the_launchers(request: CompareTree) -> bool:
    """Tell whether this is the launcher's own folder, or a part of what it would send."""
    top = folder = os.path.realpath(native_path(request.folder))
    while not os.path.exists(os.path.join(top, request.mark)):
        if top == os.path.dirname(top):
            return False
        top = os.path.dirname(top)
    return top == folder or from_native(os.path.relpath(folder, top)) in request.entries


def compare(request: CompareTree) -> Optional[TreeChanges]:
    return None if _is_the_launchers(request) else _Comparison(request).changes()


class _Comparison:
    def __init__(self, request: CompareTree) -> None:
        self._folder, self._replaces = request.folder, request.replaces
        self._wanted = {name: Entry(*entry) for name, entry in request.entries.items()}
        record = _read_record(request.folder)
        self._last: Dict[str, Entry] = record["entries"]
        self._written: Dict[str, str] = record["written"]

    def changes(self) -> TreeChanges:
        names: Dict[str, List[str]] = {key: [] for key in ("send", "move", "chmod", "conflicts")}
        kept, moved = {}, set()
        for name, wanted in sorted(self._wanted.items()):
            is_behind_moved = os.path.dirname(name) in moved
            found = None if is_behind_moved else _entry_at(native_path(self._folder, name))
            actions = self._actions(name, wanted, found) if found else ["send"]
            if actions in (["conflicts"], ["keep"]) and self._replaces:
                actions = ["move", "send"]
            if "move" in actions or is_behind_moved:
                moved.add(name)
            if actions == ["keep"]:
                kept[name] = self._written[name]
                continue
            for action in actions:
                names[action].append(name)
        names["move" if self._replaces else "conflicts"] += self._shadows()
        gone = {name: entry for name, entry in self._last.items() if name not in self._wanted}
        left = dict(self._left(name for name, entry in gone.items() if entry != FOLDER))
        is_recorded = self._last == self._wanted and self._written == kept
        return TreeChanges(kept=kept, gone=gone, left=left, is_recorded=is_recorded, **names)

    def _actions(self, name: str, wanted: Entry, found: Entry) -> List[str]:
        last = self._last.get(name, Entry("", None))
        if found.content == wanted.content:
            if found.mode == wanted.mode:
                return []
            differs = bool(((found.mode or 0) ^ (wanted.mode or 0)) & stat.S_IXUSR)
            if last.mode == wanted.mode:
                return ["conflicts"] * differs
            return ["chmod"] * (differs or last.mode is not None)
        if last.content == wanted.content:
            return ["keep"] if self._is_result(name, found) else ["conflicts"]
        if found == FOLDER:
            return ["conflicts"] if any(self._strangers_in(name)) else ["move", "send"]
        is_link = os.path.islink(native_path(self._folder, name))
        is_as_sent = found.content == last.content and wanted != FOLDER and not is_link
        return ["send"] if is_as_sent else ["move", "send"]

    def _is_result(self, name: str, found: Entry) -> bool:
        """A run has written it. Code does not count, since a person may edit that meanwhile."""
        is_code = name.endswith(_CODE) or (found.mode or 0) & stat.S_IXUSR
        return self._written.get(name) == found.content and not is_code

    def _left(self, names: Iterable[str]) -> Iterator[Tuple[str, str]]:
        for name in names:
            found = _entry_at(native_path(self._folder, name))
            if found and found not in (FOLDER, _OTHER) and not self._is_result(name, found):
                yield name, found.content

    def _strangers_in(self, name: str) -> Iterator[str]:
        root = native_path(self._folder)
        for parent, folders, files in os.walk(native_path(self._folder, name)):
            folders[:] = [each for each in folders if each != _CACHE]
            paths = (from_native(os.path.relpath(os.path.join(parent, f), root)) for f in files)
            yield from (path for path in paths if path not in self._last)

    def _shadows(self) -> List[str]:
        """Return the host's own packages that Python would import in place of our modules."""
        packages = (name[:-3] + "/__init__.py" for name in self._wanted if name.endswith(".py"))
        unknown = (name for name in packages if name not in self._wanted and name not in self._last)
        return [name for name in unknown if os.path.exists(native_path(self._folder, name))]


def change(request: ChangeTree) -> None:
    """Hosts that share a disk do this at the same time, so each step may have been done."""

    def move(name: str) -> None:
        place = native_path(request.folder, request.aside, name)
        owned.move_aside(native_path(request.folder, name), place)

    with as_host_error("change the files in", request.folder):
        for name in sorted(request.move):
            move(name)
        for name in sorted(request.prune, reverse=True):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if os.listdir(native_path(request.folder, name)) == [_CACHE]:
                    move(f"{name}/{_CACHE}")
            owned.remove_if_empty(native_path(request.folder, name))
        for name in ("", *request.make):
            os.makedirs(native_path(request.folder, name), exist_ok=True)
        for name, mode in request.modes.items():
            os.chmod(native_path(request.folder, name), mode)


def note_results(folder: str, since: float) -> None:
    """Note which of the synced files a run has just written. The next sync keeps those."""
    record, written = _read_record(folder), {}
    for name, entry in record["entries"].items():
        with contextlib.suppress(OSError):
            if entry != FOLDER and os.stat(native_path(folder, name)).st_ctime >= since:
                written[name] = checksum(native_path(folder, name))
    if written:
        with contextlib.suppress(OSError), owned.replacing(native_path(folder, RECORD)) as file:
            file.write(record_of(record["entries"], {**record["written"], **written}))

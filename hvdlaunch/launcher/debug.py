"""The debug log holds the tracebacks of bugs, and with `--debug` all that the job does."""

from __future__ import annotations

import contextlib
import datetime
import errno
import json
import os
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from hvdlaunch.errors import HostError, LaunchError, UsageError
from hvdlaunch.launcher.masking import MASK, masked
from hvdlaunch.launcher.runs.paths import RunPaths, state_folder
from hvdlaunch.shared.protocol.record import Message, Record
from hvdlaunch.shared.protocol.reports import FromRank
from hvdlaunch.shared.text import printable

# These fields hold variables, the content of files or a token, so only their names are logged.
_HIDDEN = frozenset({"env", "defaults", "blob", "stdin", "texts", "greeting"})
_LONGEST_MESSAGE = 4000
_DISK_FIXES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some space on that disk"),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "check its permissions"),
    **dict.fromkeys((errno.EIO, errno.ESTALE), "check the disk and its mount"),
}


class InternalError(LaunchError):
    """A bug in hvdlaunch."""


def disk_trouble(error: Exception) -> LaunchError | None:
    """Explain an error that the machine has caused, and not a bug."""
    if not isinstance(error, OSError):
        return None
    if isinstance(error, FileNotFoundError):
        try:
            os.getcwd()
        except FileNotFoundError:
            return UsageError("the working directory has been deleted", "change to one that exists")
    if error.errno not in _DISK_FIXES:
        return None
    what = f"cannot use {error.filename}" if error.filename else "cannot write"
    return HostError(f"{what}: {error.strerror}", _DISK_FIXES[error.errno])


class DebugLog:
    def __init__(self, enabled: bool = False) -> None:
        """Until `keep_in` gives it a run, it is a file in the user's state folder."""
        self.enabled = enabled
        self.path = RunPaths(state_folder()).debug_log

    @classmethod
    def outside_a_run(cls, enabled: bool, say: Callable[[str], None]) -> DebugLog:
        log = cls(enabled)
        if enabled:
            say(f"the debug log is {log.path}")
        return log

    def keep_in(self, paths: RunPaths) -> None:
        self.path = os.path.abspath(paths.debug_log)

    def note(self, text: str, who: str = "launcher", when: float | None = None) -> None:
        if self.enabled:
            with contextlib.suppress(OSError):
                self._write(masked(text), who, when)

    def note_message(self, who: str, message: Message) -> None:
        if self.enabled:
            fields = json.dumps(masked(_public(message)))[:_LONGEST_MESSAGE]
            kind = type(message.report if isinstance(message, FromRank) else message)
            self.note(f"{kind.__name__} {fields}", who)

    def internal_error(self, summary: str, trace: str, who: str = "launcher") -> InternalError:
        """Keep the traceback, and return the error that says where it is."""
        try:
            self._write("internal error\n" + masked(trace), who, None)
            where = f"Its traceback is in {self.path}"
        except OSError:
            where = masked(trace).rstrip()
        return InternalError(
            f"internal error: {masked(summary)}\n  {where}",
            "this is a bug in hvdlaunch; please report it with the traceback",
        )

    @contextlib.contextmanager
    def catching_bugs(self) -> Iterator[None]:
        try:
            yield
        except LaunchError:
            raise
        except Exception as error:
            if trouble := disk_trouble(error):
                raise trouble from None
            raise self.internal_error(repr(error), traceback.format_exc()) from error

    def _write(self, text: str, who: str, when: float | None) -> None:
        """One write appends the whole entry, so threads need no lock."""
        moment = datetime.datetime.fromtimestamp(when or time.time())
        entry = f"{moment.isoformat(' ', 'milliseconds')} {who}: {text.rstrip()}\n"
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with open(fd, "ab", buffering=0) as file:
            file.write(printable(entry).encode())


def _public(value: Any) -> Any:
    if isinstance(value, Record):
        return {
            name: _names_only(each) if name in _HIDDEN else _public(each)
            for name, each in vars(value).items()
            if not (name == "answer" and isinstance(each, str))  # which may be a file's content
        }
    if isinstance(value, dict):
        return {key: _public(each) for key, each in value.items()}
    return list(map(_public, value)) if isinstance(value, (list, tuple)) else value


def _names_only(value: Any) -> Any:
    return " ".join(value) if isinstance(value, dict) else MASK

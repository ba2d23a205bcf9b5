"""A rank's line to its agent. Outside hvdlaunch there is none, and reports go nowhere."""

import contextlib
import os
import socket
import threading
from typing import Any, Dict, Optional, Set

from hvdlaunch.errors import LaunchError
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.shared.protocol import wire

_sockets: Dict[int, Optional[socket.socket]] = {}  # by pid: a forked child must not share one
_reported: Set[str] = set()
_sending = threading.RLock()


def _socket() -> Optional[socket.socket]:
    pid = os.getpid()
    if pid not in _sockets:
        _sockets[pid] = None
        if setting("socket"):
            line = socket.socket(socket.AF_UNIX)
            line.settimeout(None)
            try:
                line.connect(setting("socket"))
                _sockets[pid] = line
            except OSError:
                line.close()
    return _sockets[pid]


def has_reported(event: str) -> bool:
    return event in _reported


def report(event: str, **detail: Any) -> None:
    _reported.add(event)
    with _sending, contextlib.suppress(OSError):
        line = _socket()
        if line:
            rank = setting("rank", 0, int)
            line.sendall(wire.encode({"type": event, "rank": rank, "pid": os.getpid(), **detail}))


def report_error(error: LaunchError, text: str) -> None:
    """An exception whose cause and fix are known."""
    collective = getattr(error, "collective", False)
    known = {"message": error.message, "fix": error.fix, "status": error.status}
    report("exception", text=text, known={**known, "collective": collective})


def drain_requested() -> bool:
    """A request to drain is all that an agent ever sends. It stays unread, and so stays true."""
    line = _socket()
    try:
        return bool(line and line.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
    except OSError:
        return False

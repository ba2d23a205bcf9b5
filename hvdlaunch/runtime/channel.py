"""A rank's line to its agent. Outside hvdlaunch there is none, and reports go nowhere."""

import contextlib
import os
import socket
import threading
from typing import Any, Dict, Optional

from hvdlaunch import wire

_sockets: Dict[int, Optional[socket.socket]] = {}  # by pid: a forked child must not share one
_sending = threading.RLock()


def _socket() -> Optional[socket.socket]:
    pid = os.getpid()
    if pid not in _sockets:
        _sockets[pid] = None
        if "HVDLAUNCH_SOCKET" in os.environ:
            line = socket.socket(socket.AF_UNIX)
            line.settimeout(None)
            try:
                line.connect(os.environ["HVDLAUNCH_SOCKET"])
                _sockets[pid] = line
            except OSError:
                line.close()
    return _sockets[pid]


def report(event: str, **detail: Any) -> None:
    with _sending, contextlib.suppress(OSError):
        line = _socket()
        if line:
            rank = int(os.environ.get("HVDLAUNCH_RANK", "0"))
            line.sendall(wire.encode({"type": event, "rank": rank, "pid": os.getpid(), **detail}))


def drain_requested() -> bool:
    """A request to drain is all that an agent ever sends. It stays unread, and so stays true."""
    line = _socket()
    try:
        return bool(line and line.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
    except OSError:
        return False

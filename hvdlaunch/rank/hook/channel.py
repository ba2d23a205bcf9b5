"""A rank's connection to its agent. Outside hvdlaunch there is none, and reports go nowhere."""

import contextlib
import os
import socket
from typing import Optional, Type

from hvdlaunch.errors import HostError, LaunchError
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.orders import Met
from hvdlaunch.shared.protocol.reports import FromRank, KnownError, Meet, Phase, Raised, Report

_CONNECT_SECONDS = 60


def _socket() -> Optional[socket.socket]:
    key = os.getpid(), "reports"
    if key not in state.sockets:
        state.sockets[key] = None
        if setting("socket"):
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(None)
            try:
                connection.connect(setting("socket"))
                state.sockets[key] = connection
            except OSError:
                connection.close()
    return state.sockets[key]


def _meeting_place() -> Optional[socket.socket]:
    key = os.getpid(), "meetings"
    if key not in state.sockets and setting("meetings"):
        address, port, token = setting("meetings").split()
        try:
            connection = socket.create_connection((address, int(port)), _CONNECT_SECONDS)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(token.encode() + b"\n")
        except OSError as error:
            raise HostError(
                f"cannot reach the first host at {address}, port {port}: {error}",
                "let its firewall accept TCP on all ports from the job's other hosts",
            ) from None
        state.sockets[key] = connection
    return state.sockets.get(key)


def has_reported(kind: Type[Report]) -> bool:
    return kind in state.reported


def report(what: Report) -> None:
    state.reported.add(type(what))
    with state.sending, contextlib.suppress(OSError):
        connection = _socket()
        if connection:
            connection.sendall(wire.encode(FromRank(setting("rank", 0, int), os.getpid(), what)))


def report_phase(phase: Phase) -> None:
    report(phase)
    connection = _meeting_place()
    with state.sending, contextlib.suppress(OSError):
        if connection:
            connection.sendall(wire.encode(FromRank(setting("rank", 0, int), os.getpid(), phase)))


def ask(meet: Meet) -> Optional[Met]:
    """Wait for the answer. Return None if the agent is gone."""
    connection, decoder = _meeting_place(), wire.Decoder()
    with contextlib.suppress(OSError):
        if connection:
            connection.sendall(wire.encode(FromRank(setting("rank", 0, int), os.getpid(), meet)))
            for data in iter(lambda: connection.recv(1 << 16), b""):
                for answer in decoder.feed(data):
                    return answer if isinstance(answer, Met) else None
    return None


def report_error(error: LaunchError, text: str) -> None:
    """Report an exception whose cause and fix are known."""
    collective = getattr(error, "collective", False)
    report(Raised(text, KnownError(error.message, error.fix, error.status, collective)))


def drain_requested() -> bool:
    """`Drain` is all that an agent sends here. It stays unread, and so stays true."""
    connection = _socket()
    try:
        return bool(connection and connection.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
    except OSError:
        return False

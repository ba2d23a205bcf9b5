"""A pipe over a Fabric connection. It saves a process and a costly key exchange for each host."""

from __future__ import annotations

import base64
import contextlib
import logging
import socket
import time

import fabric
import paramiko

from hvdlaunch.launcher.transport.pipe import SHELL, Pipe
from hvdlaunch.launcher.transport.sshconfig import Route

# Paramiko would print a traceback for each failure that we go on to handle.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _QuickAckSocket(socket.socket):
    """Acknowledges at once. Otherwise sshd holds back small replies for 40 ms each."""

    def recv(self, size: int, flags: int = 0) -> bytes:
        data = super().recv(size, flags)
        if hasattr(socket, "TCP_QUICKACK"):
            with contextlib.suppress(OSError):
                self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return data


class FabricPipe(Pipe):
    def __init__(self, connection: fabric.Connection, channel: paramiko.Channel) -> None:
        self._connection = connection
        self._channel = channel
        super().__init__()

    def read(self, timeout: float | None = None) -> bytes:
        # The channel's own timeout would apply to its writer and to standard error as well.
        try:
            data: bytes = self._channel.in_buffer.read(
                0, None if timeout is None else max(0.0, timeout)
            )
        except paramiko.buffered_pipe.PipeTimeout:
            raise TimeoutError from None
        with contextlib.suppress(OSError, EOFError):
            data += self._channel.recv(1 << 18)
        return data

    def write(self, data: bytes) -> None:
        try:
            self._channel.sendall(data)
        except (EOFError, paramiko.SSHException) as error:
            raise BrokenPipeError from error

    def close_input(self) -> None:
        with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
            self._channel.shutdown_write()

    def close(self) -> None:
        self._connection.close()

    def _read_stderr(self) -> bytes:
        with contextlib.suppress(OSError, EOFError):
            return self._channel.recv_stderr(8192)
        return b""


def open_fabric(route: Route, opened: socket.socket, deadline: float) -> Pipe | None:
    """Open a pipe, or return None if Paramiko fails in any way. The system's ssh is tried next."""
    seconds = max(0.1, deadline - time.monotonic())
    sock = _QuickAckSocket(fileno=opened.detach())
    connection = fabric.Connection(
        route.address,
        user=route.user,
        port=route.port,
        config=fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True),
        connect_timeout=seconds,
        connect_kwargs={
            "key_filename": route.identities,
            "allow_agent": route.use_agent,
            "look_for_keys": False,
            "banner_timeout": seconds,
            "auth_timeout": seconds,
        },
    )
    try:
        # Left alone, Fabric accepts any host key, even a changed one.
        connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
        name = route.address if route.port == 22 else f"[{route.address}]:{route.port}"
        for kind, blob in route.host_keys:
            with contextlib.suppress(paramiko.pkey.UnknownKeyType):
                key = paramiko.PKey.from_type_string(kind, base64.b64decode(blob))
                connection.client.get_host_keys().add(name, kind, key)
        connection.connect_kwargs["sock"] = sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.open()
        channel = connection.transport.open_session(timeout=seconds)
        channel.exec_command(SHELL)
    except Exception:  # Paramiko's failures share no base class.
        connection.client.close()
        sock.close()
        return None
    return FabricPipe(connection, channel)

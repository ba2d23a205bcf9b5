"""The private socket on which hooks inside the ranks report, and are asked to drain."""

import contextlib
import socket
from typing import Callable, Dict, Set

from hvdlaunch.host.system.loop import Loop
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.orders import Drain
from hvdlaunch.shared.protocol.reports import Checkpointing, FromRank


class Reports:
    def __init__(self, loop: Loop, path: str, on_report: Callable[[FromRank], None]) -> None:
        self._loop = loop
        self._on_report = on_report
        self._decoders: Dict[socket.socket, wire.Decoder] = {}
        self._checkpointers: Dict[socket.socket, int] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(1024)
        self._listener.setblocking(False)
        loop.watch(self._listener, self.read_pending)

    def can_checkpoint(self) -> Set[int]:
        return set(self._checkpointers.values())

    def ask_to_drain(self) -> None:
        for hook in self._checkpointers:
            with contextlib.suppress(OSError):
                hook.send(wire.encode(Drain()))

    def read_pending(self) -> None:
        """Read all pending reports, so that a rank's last reports come before its exit."""
        with contextlib.suppress(OSError):
            while True:
                self._add_connection(self._listener.accept()[0])
        for hook in list(self._decoders):
            self._read(hook)

    def close(self) -> None:
        for each in [self._listener, *self._decoders]:
            self._drop(each)

    def _add_connection(self, hook: socket.socket) -> None:
        hook.setblocking(False)
        self._decoders[hook] = wire.Decoder()
        self._loop.watch(hook, lambda: self._read(hook))

    def _read(self, hook: socket.socket) -> None:
        try:
            data = hook.recv(1 << 20)
            messages = self._decoders[hook].feed(data)
        except BlockingIOError:
            return
        except (OSError, wire.WireError):
            data, messages = b"", []
        if not data:
            self._drop(hook)
        for message in (each for each in messages if isinstance(each, FromRank)):
            if isinstance(message.report, Checkpointing) and message.report.able:
                self._checkpointers[hook] = message.rank
            elif isinstance(message.report, Checkpointing):
                self._checkpointers.pop(hook, None)
            self._on_report(message)

    def _drop(self, hook: socket.socket) -> None:
        self._loop.forget(hook)
        self._decoders.pop(hook, None)
        self._checkpointers.pop(hook, None)
        hook.close()

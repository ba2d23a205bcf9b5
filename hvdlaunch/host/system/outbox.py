"""Everything that the agent sends. Sending never blocks, and control overtakes output."""

import collections
import os
import threading
from typing import Counter, Deque, List

from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.notices import Dropped, Output
from hvdlaunch.shared.protocol.record import Message

SPOOL_BYTES = 64 << 20
_MESSAGE_BYTES = 400  # what a waiting message costs besides its blob


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


class Outbox:
    def __init__(self, fd: int, text: bool = False, capacity: int = SPOOL_BYTES) -> None:
        self._fd = fd
        self._text = text
        self._room = capacity
        self._control: List[Message] = []
        self._spool: Deque[Message] = collections.deque()
        self._dropped: Counter[int] = collections.Counter()
        self._changed = threading.Condition()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: Message) -> None:
        with self._changed:
            self._control.append(message)
            self._changed.notify()

    def spool(self, message: Message) -> None:
        """Queue output, or a message that must follow it.

        A full spool drops its oldest output, because the newest holds the traceback.
        """
        with self._changed:
            self._spool.append(message)
            self._room -= _cost(message)
            while self._room < 0:
                oldest = self._spool[0]
                if not isinstance(oldest, Output):
                    break
                self._pop()
                self._dropped[oldest.rank] += oldest.blob.count(b"\n")
            self._changed.notify()

    def _pop(self) -> Message:
        self._room += _cost(self._spool[0])
        return self._spool.popleft()

    def _next(self) -> List[Message]:
        """Return the next messages.

        Control messages go together, since each write costs a packet.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._control or self._dropped or self._spool)
            if self._control:
                waiting, self._control = self._control, []
                return waiting
            if self._dropped:
                rank, lines = self._dropped.popitem()
                return [Dropped(rank, lines)]
            return [self._pop()]

    def _write(self) -> None:
        try:
            while True:
                write_all(
                    self._fd, b"".join(wire.encode(each, self._text) for each in self._next())
                )
        except OSError:
            return  # The launcher is gone, which the reading side will find too.


def _cost(message: Message) -> int:
    return _MESSAGE_BYTES + (len(message.blob) if isinstance(message, Output) else 0)

"""The port at which the ranks of all hosts meet. The first host's agent has it.

It is not the launcher's, so that the ranks go on while that sleeps. A caller's first line must be
the attempt's token.
"""

import contextlib
import socket
from typing import Dict, List, Tuple

from hvdlaunch.host.ranks.meetings import Meetings
from hvdlaunch.host.system.loop import Loop
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.orders import Met, RankGone, RanksIdle
from hvdlaunch.shared.protocol.questions import OpenMeetings
from hvdlaunch.shared.protocol.reports import FromRank, Meet, Phase


class MeetingPlace:
    def __init__(self, loop: Loop, request: OpenMeetings) -> None:
        self._loop, self._token = loop, request.token.encode() + b"\n"
        self._meetings = Meetings(request.size)
        self._greetings: Dict[socket.socket, bytes] = {}
        self._decoders: Dict[socket.socket, wire.Decoder] = {}
        self._waiting: Dict[Tuple[int, int], socket.socket] = {}  # by rank and pid
        self._listener = socket.socket()
        self._listener.bind((request.address, 0))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        loop.watch(self._listener, self._accept)

    def on_gone(self, order: RankGone) -> None:
        self._release(self._meetings.on_exit(order.rank))

    def on_idle(self, order: RanksIdle) -> None:
        for rank, seconds in order.ranks:
            self._release(self._meetings.on_activity(int(rank), seconds))

    def close(self) -> None:
        for each in [self._listener, *self._greetings, *self._decoders]:
            self._drop(each)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            caller = self._listener.accept()[0]
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            caller.settimeout(5)
            self._greetings[caller] = b""
            self._loop.watch(caller, lambda: self._read(caller))

    def _read(self, caller: socket.socket) -> None:
        try:
            if caller in self._greetings:
                self._read_token(caller)
            else:
                self._read_reports(caller)
        except (OSError, wire.WireError):
            self._drop(caller)

    def _read_token(self, caller: socket.socket) -> None:
        import hmac

        self._greetings[caller] += _receive(caller, len(self._token) - len(self._greetings[caller]))
        if len(self._greetings[caller]) == len(self._token):
            if not hmac.compare_digest(self._greetings.pop(caller), self._token):
                raise ConnectionRefusedError
            self._decoders[caller] = wire.Decoder()

    def _read_reports(self, caller: socket.socket) -> None:
        for message in self._decoders[caller].feed(_receive(caller, 1 << 16)):
            if isinstance(message, FromRank) and isinstance(message.report, Phase):
                self._release(self._meetings.on_phase(message.rank, message.report))
            elif isinstance(message, FromRank) and isinstance(message.report, Meet):
                self._waiting[message.rank, message.pid] = caller
                self._release(self._meetings.on_meet(message.rank, message.pid, message.report))

    def _release(self, meetings: List[Met]) -> None:
        for met in meetings:
            for attendee in met.attendees:
                with contextlib.suppress(OSError):  # It is waiting to read all of this, or dead.
                    self._waiting.pop((attendee.rank, attendee.pid)).sendall(wire.encode(met))

    def _drop(self, caller: socket.socket) -> None:
        self._loop.forget(caller)
        self._greetings.pop(caller, None)
        self._decoders.pop(caller, None)
        caller.close()


def _receive(caller: socket.socket, most: int) -> bytes:
    data = caller.recv(most)
    if not data:
        raise ConnectionResetError
    return data

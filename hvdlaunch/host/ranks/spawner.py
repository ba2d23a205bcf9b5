"""The agent's end of a keeper process."""

import contextlib
import os
from typing import Callable, Iterable, List, Optional

from hvdlaunch.host.ranks import keeper
from hvdlaunch.host.system.loop import Loop
from hvdlaunch.host.system.outbox import write_all
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.onhost import SignalRanks, Spawn
from hvdlaunch.shared.protocol.record import Message


class Spawner:
    """`order` has each rank's command, variables and two pipes, which this takes over."""

    def __init__(
        self,
        loop: Loop,
        order: Spawn,
        on_message: Callable[[Message], None],
        on_end: Callable[[int], None],
        fork_keeper: Callable[[List[int]], Optional[int]] = lambda fds: None,
    ) -> None:
        """Unless `fork_keeper` makes one and returns its pid, the agent forks one."""
        self._loop = loop
        self._on_message = on_message
        self._on_end = on_end
        self._decoder = wire.Decoder()
        self._open = True
        pipes: List[int] = sorted({fd for rank in order.ranks for fd in rank.pipes})
        (keeper_in, self._to_keeper), (self._from_keeper, keeper_out) = os.pipe(), os.pipe()
        fds = [keeper_in, keeper_out, *pipes]
        preloaded = fork_keeper(fds)
        self.preloaded = preloaded is not None
        self._keeper = preloaded or keeper.fork(fds)
        for fd in fds:
            os.close(fd)
        loop.watch(self._from_keeper, self._read)
        self._send(order)

    def signal(self, ranks: Iterable[int], number: int) -> None:
        self._send(SignalRanks(sorted(ranks), int(number)))

    def close(self) -> None:
        """Close the keeper's input, which makes it kill all its descendants."""
        if self._open:
            self._open = False
            os.close(self._to_keeper)

    def _send(self, message: Message) -> None:
        if self._open:
            with contextlib.suppress(BrokenPipeError):
                write_all(self._to_keeper, wire.encode(message))

    def _read(self) -> None:
        data = os.read(self._from_keeper, 1 << 16)
        for message in self._decoder.feed(data):
            self._on_message(message)
        if not data:
            self._loop.forget(self._from_keeper)
            os.close(self._from_keeper)
            self.close()
            self._on_end(_wait_for(self._keeper))


def _wait_for(pid: int) -> int:
    try:
        return os.waitpid(pid, 0)[1]
    except ChildProcessError:
        return 0

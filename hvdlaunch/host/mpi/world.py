"""This host's part in forming an Open MPI world from ranks that MPI does not start.

mpirun or srun starts a stub for each rank. The stub lends the environment that MPI gave it to
the agent, which starts the real rank with it, and then exits as that rank did. mpirun also
believes that it logs in to the other hosts, but its `rsh` only asks their agents to start orted.
"""

import contextlib
import os
import shlex
import socket
from typing import Callable, Dict, List

from hvdlaunch.host.ranks.spawner import Spawner
from hvdlaunch.host.system.children import module_command
from hvdlaunch.host.system.environment import environment
from hvdlaunch.host.system.loop import Loop
from hvdlaunch.host.system.scratch import remove_scratch, scratch_folder
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.wire import Message, from_native


class World:
    def __init__(self, loop: Loop, send: Callable[[Message], None], order: Message) -> None:
        self._loop = loop
        self._send = send
        self._folder = scratch_folder()
        # Without the defaults, or mpirun would hand this host's interface to all the others.
        self._env = {**environment({**order, "defaults": {}}), "TMPDIR": from_native(self._folder)}
        self._expected = len(order["ranks"])
        self._callers: List[socket.socket] = []
        self._stubs: Dict[int, socket.socket] = {}
        self._helpers: List[Spawner] = []
        self.lent: Dict[int, Dict[str, str]] = {}
        address = os.path.join(self._folder, "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(1024)
        loop.watch(self._listener, self._accept)
        self.script = os.path.join(self._folder, "stub")
        with open(self.script, "wb") as file:
            words = map(shlex.quote, [*module_command("hvdlaunch.host.mpi.stub"), address])
            file.write(os.fsencode('exec {} "$@"\n'.format(" ".join(words))))

    def run_helper(self, command: List[str]) -> None:
        """Start mpirun or orted, which must outlive this host's ranks for the other hosts' sake."""
        path = os.path.join(self._folder, f"log-{len(self._helpers)}")
        log = open(path, "w+b")  # noqa: SIM115 - closed when the helper ends
        pipe = os.dup(log.fileno())

        def on_message(message: Message) -> None:
            if message["type"] == "exit":
                words = os.pread(log.fileno(), 4000, 0).decode("utf-8", "replace")
                self._send({"type": "helper ended", "status": message["status"], "words": words})

        helper = {"rank": 0, "command": command, "env": {}, "pipes": [pipe, pipe]}
        order = {"ranks": [helper], "env": self._env, "scratch": from_native(self._folder)}
        self._helpers.append(Spawner(self._loop, order, on_message, lambda _: log.close()))

    def mirror_exit(self, rank: int, status: int) -> None:
        with contextlib.suppress(OSError, KeyError):
            self._stubs[rank].sendall(wire.encode({"type": "exit", "status": status}))

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()
        for each in [self._listener, *self._callers]:
            self._loop.forget(each)
            each.close()
        remove_scratch(self._folder)

    def _accept(self) -> None:
        caller = self._listener.accept()[0]
        self._callers.append(caller)
        decoder = wire.Decoder()

        def read() -> None:
            data = caller.recv(1 << 16)
            messages = decoder.feed(data)
            if messages or not data:  # Each caller says one thing, and then waits.
                self._loop.forget(caller)
            for message in messages:
                self._hear(caller, message)

        self._loop.watch(caller, read)

    def _hear(self, caller: socket.socket, message: Message) -> None:
        if message["type"] == "rsh":
            self._send(message)
            return
        self._stubs[message["rank"]] = caller
        self.lent[message["rank"]] = message["env"]
        if len(self.lent) == self._expected:
            self._send({"type": "lent"})

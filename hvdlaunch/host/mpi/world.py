"""This host's part in forming an Open MPI world from ranks that MPI does not start.

mpirun or srun starts a stub for each rank. The stub passes the environment that MPI gave it to
the agent, which starts the real rank with it, and then exits as that rank did. mpirun also
believes that it logs in to the other hosts, but its `rsh` only asks their agents to start orted.
"""

import contextlib
import os
import shlex
import socket
from typing import Callable, Dict, List, Mapping, Sequence

from hvdlaunch.host.ranks.spawner import Spawner
from hvdlaunch.host.system.children import module_command
from hvdlaunch.host.system.environment import environment
from hvdlaunch.host.system.loop import Loop
from hvdlaunch.host.system.scratch import remove_scratch, scratch_folder
from hvdlaunch.shared.native import from_native
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.notices import Exit, MpiHelperEnded, MpiLogin, MpiReady
from hvdlaunch.shared.protocol.onhost import MpiEnvironment, RankProcess, Spawn
from hvdlaunch.shared.protocol.orders import HostLaunch, RankLaunch
from hvdlaunch.shared.protocol.record import Message


class World:
    def __init__(self, loop: Loop, send: Callable[[Message], None], launch: HostLaunch) -> None:
        self._loop = loop
        self._send = send
        self._folder = scratch_folder()
        # Without the defaults, or mpirun would hand this host's interface to all the others.
        self._env = {
            **environment(launch.replace(defaults={})),
            "TMPDIR": from_native(self._folder),
        }
        self._expected = len(launch.ranks)
        self._connections: List[socket.socket] = []
        self._stubs: Dict[int, socket.socket] = {}
        self._helpers: List[Spawner] = []
        self._mpi_environments: Dict[int, Mapping[str, str]] = {}
        address = os.path.join(self._folder, "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(1024)
        loop.watch(self._listener, self._accept)
        self.script = os.path.join(self._folder, "stub")
        with open(self.script, "wb") as file:
            argv = map(shlex.quote, [*module_command("hvdlaunch.host.mpi.stub"), address])
            file.write(os.fsencode('exec {} "$@"\n'.format(" ".join(argv))))

    def run_helper(self, command: Sequence[str]) -> None:
        """Start mpirun or orted, which must outlive this host's ranks for the other hosts' sake."""
        path = os.path.join(self._folder, f"log-{len(self._helpers)}")
        log = open(path, "w+b")  # noqa: SIM115 - closed when the helper ends
        pipe = os.dup(log.fileno())

        def on_message(message: Message) -> None:
            if isinstance(message, Exit):
                output = os.pread(log.fileno(), 4000, 0).decode("utf-8", "replace")
                self._send(MpiHelperEnded(message.status, output))

        helper = RankProcess(RankLaunch(0, command, {}), [pipe, pipe])
        order = Spawn([helper], self._env, from_native(self._folder))
        self._helpers.append(Spawner(self._loop, order, on_message, lambda _: log.close()))

    def with_mpi_environment(self, rank: RankLaunch) -> RankLaunch:
        return rank.replace(env={**self._mpi_environments[rank.rank], **rank.env})

    def mirror_exit(self, ended: Exit) -> None:
        with contextlib.suppress(OSError, KeyError):
            self._stubs[ended.rank].sendall(wire.encode(ended))

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()
        for each in [self._listener, *self._connections]:
            self._loop.forget(each)
            each.close()
        remove_scratch(self._folder)

    def _accept(self) -> None:
        connection = self._listener.accept()[0]
        self._connections.append(connection)
        decoder = wire.Decoder()

        def read() -> None:
            data = connection.recv(1 << 16)
            messages = decoder.feed(data)
            if messages or not data:  # Each stub sends one message, and then waits.
                self._loop.forget(connection)
            for message in messages:
                self._on_message(connection, message)

        self._loop.watch(connection, read)

    def _on_message(self, connection: socket.socket, message: Message) -> None:
        if isinstance(message, MpiLogin):
            self._send(message)
        elif isinstance(message, MpiEnvironment):
            self._stubs[message.rank] = connection
            self._mpi_environments[message.rank] = message.env
            if len(self._mpi_environments) == self._expected:
                self._send(MpiReady())

"""The agent's end of the process that imports TensorFlow once and forks this host's ranks."""

import array
import contextlib
import functools
import os
import socket
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional

from hvdlaunch.host.system import debug
from hvdlaunch.host.system.loop import Loop
from hvdlaunch.shared.invocation import parse_python_arguments
from hvdlaunch.shared.native import to_native, to_native_env
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.onhost import Descriptors, KeeperForked, Loaded, LoadLibraries
from hvdlaunch.shared.protocol.orders import HostLaunch

if TYPE_CHECKING:
    from hvdlaunch.host.probes.preloadable import Decision

DESCRIPTORS_AT_ONCE = 200
MESSAGE_BYTES = 1 << 17
_TITLE_BYTES = 4096
_STUB = (
    "import sys; sys.path = [p for p in sys.path if p]; "
    "from hvdlaunch.host.forkserver.server import main; main()"
)
# These differ between ranks or attempts, and nothing reads them while it is imported.
_LATE = ("HVDLAUNCH_", "HOROVOD_", "NCCL_", "OMPI_")


class Preloader:
    """It lasts across attempts. `why` says why the ranks start cold, if the user should know."""

    def __init__(self, loop: Loop) -> None:
        self.why: Optional[str] = None
        self.ready = False
        self.import_output = {1: b"", 2: b""}
        """What the imports printed."""
        self._loop = loop
        self._process: Any = None
        self._wanted: object = None
        self._scan: object = None
        self._after_scan: List[Callable[[], None]] = []
        self._callbacks: List[Callable[[], None]] = []
        self._streams: Dict[int, int] = {}

    @property
    def pid(self) -> Optional[int]:
        return self._process.pid if self._process else None

    def prepare(self, launch: HostLaunch, env: Dict[str, str]) -> None:
        """Read the script in a thread, since its files may be many and their disk slow."""
        first = launch.ranks[0]
        command = list(map(to_native, first.command))
        if parse_python_arguments(command[1:]).target[:1] == ["-c"]:
            return
        env = to_native_env({**env, "CUDA_VISIBLE_DEVICES": first.env["CUDA_VISIBLE_DEVICES"]})
        scan = self._scan = object()

        def decide() -> "Decision":
            from hvdlaunch.host.probes import preloadable

            targets = {tuple(parse_python_arguments(e.command[1:]).target) for e in launch.ranks}
            if len(targets) > 1:
                return preloadable.Decision([], "its ranks run different scripts")
            return preloadable.decide(command, env["PYTHONPATH"])

        def follow(decision: Optional["Decision"]) -> None:
            if self._scan is scan:
                self._scan, waiting, self._after_scan = None, self._after_scan, []
                self._follow(decision, command, first.gpu, env)
                for callback in waiting:
                    callback()

        self._loop.in_thread(decide, follow)

    def _follow(
        self,
        decision: Optional["Decision"],
        command: List[str],
        gpu: Optional[str],
        env: Dict[str, str],
    ) -> None:
        """Start importing, unless the same has been imported or tried already."""
        if decision is None:
            self.close()
            return
        options, target, _ = parse_python_arguments(command[1:])
        request = LoadLibraries(target, decision.imports, decision.assignments, gpu)
        early = {name: value for name, value in env.items() if not name.startswith(_LATE)}
        wanted = request, early, command[0], options
        if wanted == self._wanted and (self._process or self.why):
            return
        self.close()
        self._wanted, self.why = wanted, decision.why
        if decision.imports:
            self._start([command[0], *options], request, env)

    def when_decided(self, callback: Callable[[], None]) -> None:
        """Call back once the script has been read, and any importing has begun."""
        if self._scan:
            self._after_scan.append(callback)
        else:
            callback()

    def when_ready_or_failed(self, callback: Callable[[], None]) -> None:
        """Call back once it is ready, or it is clear that the ranks must start cold."""
        self._callbacks.append(callback)
        if self.ready or not self._process:
            self._run_callbacks()

    def fork_keeper(self, fds: List[int]) -> Optional[int]:
        """Fork a keeper with this input, output and pipes. Return its pid, or None on failure."""
        if not self.ready:
            return None
        try:
            for start in range(0, len(fds), DESCRIPTORS_AT_ONCE):
                some = fds[start : start + DESCRIPTORS_AT_ONCE]
                message = Descriptors(some, last=start + DESCRIPTORS_AT_ONCE >= len(fds))
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", some))
                self._socket.sendmsg([wire.encode(message)], [rights])
            return wire.decode(self._socket.recv(MESSAGE_BYTES), KeeperForked).pid
        except (OSError, wire.WireError):
            self.close()
            return None

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._loop.forget(self._socket)
            self._socket.close()
        for fd in list(self._streams):
            self._close_stream(fd)
        self._process, self.ready, self.import_output = None, False, {1: b"", 2: b""}
        self._scan, self._after_scan, waiting = None, [], self._after_scan
        self._callbacks += waiting
        self._run_callbacks()

    def _start(self, interpreter: List[str], request: LoadLibraries, env: Dict[str, str]) -> None:
        import subprocess

        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        try:
            self._process = subprocess.Popen(
                # The spaces are room for a rank's own command line.
                [*interpreter, "-c", _STUB, str(theirs.fileno()), " " * _TITLE_BYTES],
                stdin=subprocess.DEVNULL,
                stdout=their_out,
                stderr=their_err,
                env=env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError:  # Starting the ranks will report what is wrong with the interpreter.
            for fd in (self._socket.detach(), out, err):
                os.close(fd)
            return
        finally:
            for fd in (theirs.detach(), their_out, their_err):
                os.close(fd)
        modules = ", ".join(each.module for each in request.imports)
        debug.note(f"the preloader, process {self._process.pid}, imports {modules}")
        self._streams = {out: 1, err: 2}
        for fd in self._streams:
            os.set_blocking(fd, False)
            self._loop.watch(fd, functools.partial(self._read_output, fd))
        with contextlib.suppress(OSError):  # If it has died, `_on_reply` finds out.
            self._socket.send(wire.encode(request))
        self._loop.watch(self._socket, self._on_reply)

    def _read_output(self, fd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            data, stream = os.read(fd, 1 << 16), self._streams[fd]
            self.import_output[stream] = (self.import_output[stream] + data)[-MESSAGE_BYTES:]
            if not data:
                self._close_stream(fd)

    def _close_stream(self, fd: int) -> None:
        del self._streams[fd]
        self._loop.forget(fd)
        os.close(fd)

    def _on_reply(self) -> None:
        try:
            self.why = wire.decode(self._socket.recv(MESSAGE_BYTES), Loaded).why_not
        except (OSError, wire.WireError):
            self.why = None if self.ready else "the process that imported its libraries died"
            self.close()
            return
        if self.why:
            self.close()
            return
        for fd in list(self._streams):
            self._read_output(fd)
        debug.note("the preloader is ready")
        self.ready = True
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks.pop()()

"""The parent of one attempt's ranks on one host.

It is a process of its own so that one side survives if the other is killed: when its input
closes, because the agent has died, it kills every descendant. The agent does as much for it.
"""

import contextlib
import os
import resource
import shutil
import signal
from typing import Dict, List, Set

from hvdlaunch import wire
from hvdlaunch.agent import processes
from hvdlaunch.agent.loop import Loop
from hvdlaunch.agent.outbox import write_all
from hvdlaunch.wire import Message, to_native

_LEFTOVER_SECONDS = 0.3  # for a `tee` to write the last of a finished rank's output


class Keeper:
    def __init__(self) -> None:
        self._loop = Loop()
        self._decoder = wire.Decoder()
        self._ranks: Dict[int, int] = {}  # by pid
        self._signalled: Set[int] = set()
        self._scratch = ""

    def run(self) -> None:
        processes.adopt_orphans()
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        # A scheduler signals every process of a job. What follows from that is the agent's affair.
        for number in (
            signal.SIGTERM,
            signal.SIGINT,
            signal.SIGHUP,
            signal.SIGUSR1,
            signal.SIGUSR2,
        ):
            self._loop.on_signal(number, lambda: None)
        self._loop.watch(0, self._read)
        try:
            self._loop.run()
        finally:
            for pid in self._ranks:
                processes.send_signal(-pid, signal.SIGKILL)
            processes.kill_descendants(0 if self._ranks or self._signalled else _LEFTOVER_SECONDS)
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _read(self) -> None:
        data = os.read(0, 1 << 16)
        if not data:
            self._loop.stop()
        for order in self._decoder.feed(data):
            if order["type"] == "spawn":
                self._spawn(order)
            else:
                self._signal(order)

    def _spawn(self, order: Message) -> None:
        self._scratch = to_native(order["scratch"])
        # Gloo holds two sockets for each other rank, and 1,024 is the usual soft limit.
        with contextlib.suppress(ValueError, OSError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
        pipes = {fd for rank in order["ranks"] for fd in rank["pipes"]}
        for fd in pipes:
            os.set_inheritable(fd, False)
        # Held back until a child has shed our handler, so that it cannot swallow one.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        for rank in order["ranks"]:
            pid = os.fork()
            if not pid:
                _become(rank, order["env"], order.get("ignored", []))
            self._ranks[pid] = rank["rank"]
            self._tell({"type": "started", "rank": rank["rank"], "pid": pid})
        for fd in pipes:
            os.close(fd)

    def _signal(self, order: Message) -> None:
        self._reap()  # A rank that has just died of its own accord must not count as our doing.
        for pid, rank in self._ranks.items():
            if rank in order["ranks"]:
                self._signalled.add(rank)
                # A rank that was forked a moment ago leads no group yet.
                leads = os.getpgid(pid) == pid
                processes.send_signal(-pid if leads else pid, order["signal"])

    def _reap(self) -> None:
        while self._ranks:
            pid, raw = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid in self._ranks:
                rank = self._ranks.pop(pid)
                status = -os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw)
                signalled = rank in self._signalled
                self._tell({"type": "exit", "rank": rank, "status": status, "signalled": signalled})
        self._loop.stop()

    def _tell(self, message: Message) -> None:
        with contextlib.suppress(BrokenPipeError):
            write_all(1, wire.encode(message))


def _become(rank: Message, shared: Dict[str, str], ignored: List[int]) -> None:
    """In a forked child: turn into the rank. Never returns."""
    status = 126
    command = [to_native(word) for word in rank["command"]]
    try:
        os.setsid()
        processes.die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for ignore in ignored:
            signal.signal(ignore, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for target, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *rank["pipes"]]):
            os.dup2(fd, target)
        env = {
            to_native(name): to_native(value) for name, value in {**shared, **rank["env"]}.items()
        }
        os.execvpe(command[0], command, env)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        os.write(2, os.fsencode(f"cannot run {command[0]}: {error.strerror}\n"))
    finally:
        os._exit(status)


def main() -> None:
    Keeper().run()

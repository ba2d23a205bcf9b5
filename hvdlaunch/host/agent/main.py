"""Obey the launcher's messages. When it goes away or falls silent, abort the ranks and leave."""

import functools
import os
import signal
import sys
import threading
from typing import Any, Callable, Dict, Optional

from hvdlaunch.errors import EXIT_UNAVAILABLE
from hvdlaunch.host.agent import files
from hvdlaunch.host.mpi.world import World
from hvdlaunch.host.probes import facts, peers
from hvdlaunch.host.ranks.group import KILL_SECONDS, Ranks
from hvdlaunch.host.ranks.preloader import Preloader
from hvdlaunch.host.system import children, processes
from hvdlaunch.host.system.environment import environment
from hvdlaunch.host.system.loop import Loop
from hvdlaunch.host.system.outbox import Outbox
from hvdlaunch.shared import trainerfiles
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.wire import Message

_SHARDING_SECONDS = 3600
_spare_descendants = threading.Event()


def _traceback() -> str:
    import traceback

    return traceback.format_exc()


def _shard(request: Message) -> Any:
    return children.call("hvdlaunch.host.agent.sharding", "sharding", request, _SHARDING_SECONDS)


def _emancipate(request: Message) -> Any:
    """Start a launcher, the one descendant that is meant to outlive this agent."""
    _spare_descendants.set()
    command = [sys.executable, *request["arguments"]]
    return children.run(command, _SHARDING_SECONDS, feed=request["input"].encode())


# Questions that may take a while, each answered on a thread of its own.
_QUESTIONS: Dict[str, Callable[[Message], Any]] = {
    "facts": facts.gather,
    "trainer": trainerfiles.inspect,
    "dial": peers.dial,
    "shard": _shard,
    "compare": files.compare,
    "reconcile": files.reconcile,
    "emancipate": _emancipate,
    "sizes": files.sizes,
    "list": files.listing,
    "read": files.read,
    "write": files.write,
}


class Agent:
    def __init__(self, text: bool) -> None:
        self._loop = Loop()
        self._outbox = Outbox(1, text)
        self._decoder = wire.Decoder()
        self._ranks: Optional[Ranks] = None
        self._greeter: Optional[peers.Greeter] = None
        self._world: Optional[World] = None
        self._preloader = Preloader(self._loop)
        self._silent_beats = 0
        self._leaving = False

    def run(self) -> None:
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            notice = {"type": "signal", "signal": int(number)}
            self._loop.on_signal(number, functools.partial(self._outbox.send, notice))
        for number in (signal.SIGINT, signal.SIGHUP):
            self._loop.on_signal(number, self._leave)
        self._loop.watch(0, self._read)
        self._beat()
        self._loop.run()
        self._close_world()

    def _beat(self) -> None:
        self._outbox.send({"type": "beat"})
        self._silent_beats += 1
        if self._silent_beats > wire.SILENT_BEATS:
            self._leave()
        else:
            self._loop.later(wire.HEARTBEAT_SECONDS, self._beat)

    def _leave(self) -> None:
        self._leaving = True
        self._loop.forget(0)
        if self._ranks:
            self._ranks.abort()
        self._loop.later(KILL_SECONDS + 0.5 if self._ranks else 0, self._loop.stop)

    def _on_end(self) -> None:
        self._ranks = None
        if self._leaving:
            self._loop.stop()

    def _read(self) -> None:
        try:
            data = os.read(0, 1 << 16)
        except OSError:
            data = b""
        self._silent_beats = 0
        for message in self._decoder.feed(data):
            self._obey(message)
        if not data:
            self._leave()

    def _obey(self, message: Message) -> None:
        kind = message["type"]
        if kind in _QUESTIONS:
            threading.Thread(target=self._answer, args=(message,), daemon=True).start()
        elif kind == "greet":
            self._greeter = peers.Greeter(self._loop, message["greeting"])
            self._outbox.send({"type": "reply", "result": self._greeter.port})
        elif kind == "stop greeting" and self._greeter:
            self._greeter.close()
        elif kind == "preload":
            self._preloader.prepare(message, environment(message))
        elif kind == "start":
            self._start(message)
        elif kind == "open world":
            self._world = World(self._loop, self._outbox.send, message)
            self._outbox.send({"type": "reply", "result": self._world.script})
        elif kind == "helper" and self._world:
            self._world.run_helper(message["command"])
        elif kind == "close world":
            self._close_world()
        elif self._ranks is None:
            return
        elif kind == "abort":
            self._ranks.abort()
        elif kind == "drain":
            self._ranks.drain()
        elif kind == "dump":
            self._ranks.dump_stacks()
        elif kind == "value":
            self._ranks.rendezvous.on_value(message)
        elif kind == "deleted":
            self._ranks.rendezvous.on_deleted(message)

    def _start(self, order: Message) -> None:
        world = self._world
        if world:
            for rank in order["ranks"]:
                rank["env"] = {**world.lent[rank["rank"]], **rank["env"]}
        on_exit = world.mirror_exit if world else lambda rank, status: None
        self._ranks = Ranks(self._loop, self._outbox, order, self._preloader, on_exit, self._on_end)

    def _close_world(self) -> None:
        if self._world:
            self._world.close()
        self._world = None

    def _answer(self, question: Message) -> None:
        try:
            reply = children.reply_to(_QUESTIONS[question["type"]], question)
        except Exception:
            failure = "the agent failed:\n" + _traceback()
            reply = {"error": failure, "fix": None, "status": EXIT_UNAVAILABLE}
        self._outbox.send({"type": "reply", **reply})


def main(text: bool) -> None:
    status = 1
    try:
        Agent(text).run()
        status = 0
    except OSError as error:
        os.write(2, os.fsencode(f"{error}\n"))
    except Exception:
        os.write(2, os.fsencode(_traceback()))
    finally:
        if not _spare_descendants.is_set():
            processes.kill_descendants()
        os._exit(status)  # A thread may be stuck on a dead mount.

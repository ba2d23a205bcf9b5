"""Run a plan's ranks once, until none of their processes is left, and return what happened."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any

from hvdlaunch.errors import LaunchError
from hvdlaunch.launcher.attempt import hangs, store
from hvdlaunch.launcher.attempt.diagnosis import SIGNALLED_STATUSES
from hvdlaunch.launcher.attempt.events import Event
from hvdlaunch.launcher.attempt.monitor import Monitor
from hvdlaunch.launcher.attempt.mpi import mpi_world
from hvdlaunch.launcher.attempt.orders import start_order
from hvdlaunch.launcher.attempt.output import RankOutput
from hvdlaunch.launcher.checks.ownership import Ownership
from hvdlaunch.launcher.cluster.cluster import SIGNAL_STATUSES, Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.shared.protocol.wire import Message

_ABORT_SECONDS = 5.0
# A thread that is not a daemon can keep a rank alive for ever after its script has failed.
_EXIT_AFTER_EXCEPTION_SECONDS = 5.0
# A scheduler signals a job's processes one by one, so a rank may die before we hear of it.
_SIGNAL_LAG_SECONDS = 2.0


class Attempt:
    def __init__(
        self,
        cluster: Cluster,
        plan: LaunchPlan,
        console: Console,
        output: RankOutput,
        on_event: Callable[[Event], None],
    ) -> None:
        self._cluster = cluster
        self._plan = plan
        self._console = console
        self._on_event = on_event
        self._output = output
        self._monitor = Monitor(plan)
        self._dumps: dict[str, list[tuple[int, str]]] | None = None  # while they are coming in
        self.on_stacks: Callable[[str], None] = lambda text: None
        self.progress: dict[str, Any] = {}
        self._store = store.Store()
        self._ownership = Ownership(plan)
        self._events: list[Event] = []
        self._hosts = {host.name for host in plan.hosts}  # that have not ended
        self._running = set(range(plan.size))
        self._joining: set[int] = set()
        self._loners: set[int | None] = set()  # that train without having joined
        self._pids: set[tuple[int, int]] = set()  # each rank's own, and the one that runs Horovod
        self.phase = "running"  # then perhaps draining, then perhaps aborting
        self._deadline: float | None = None
        self._signal: Message | None = None
        self._signal_due: float | None = None  # once a rank has died of one that we have not had

    def run(self) -> list[Event]:
        orders = {host.name: start_order(self._plan, host) for host in self._plan.hosts}
        with contextlib.ExitStack() as stack:
            if self._plan.spec.controller == "mpi":
                stack.enter_context(mpi_world(self._cluster, self._plan, orders))
            for name, order in orders.items():
                self._cluster.send(name, order)
            while self._hosts:
                self._handle(*self._cluster.receive(self._deadline))
            self._await_signal()
        if self.phase == "running":
            self._judge_options(None)
        if self._signal:  # It may have come while a failure was being cleaned up: do not restart.
            self._cluster.post(self._signal)
        return self._events

    def _await_signal(self) -> None:
        while self._signal_due and not self._signal:
            host, message = self._cluster.receive(self._signal_due)
            if message["type"] == "timeout":
                return
            self._handle(host, message)

    def _handle(self, host: str, message: Message) -> None:
        kind = message["type"]
        if kind in store.REQUESTS:
            for name, reply in self._store.handle(host, message):
                self._cluster.send(name, reply)
        elif message.get("event") == "step":
            self._monitor.on_step(message)
            self.progress = self._monitor.progress()
        elif kind == "report":
            self._on_report(self._record(message.pop("event"), host, message))
        elif kind == "started":
            self._pids.add((message["rank"], message["pid"]))
            self._record(kind, host, message)
        elif kind == "spawned":
            self._on_spawned(self._record(kind, host, message))
        elif kind == "exit":
            self._on_exit(self._record(kind, host, message))
        elif kind == "pulse" and self.phase == "running":
            self._on_pulse(message)
        elif kind == "fatal output" and not any(each.kind == "refused" for each in self._events):
            self._record("refused", "", message)
            self._abort()
        elif kind == "dump":
            self._ask_for_stacks()
        elif kind == "stacks" and self._dumps is not None:
            self._dumps[host] = message["stacks"]
        elif kind == "signal":
            self._on_signal(host, message["signal"], message.get("cause"))
            self._signal = message
        elif kind == "timeout":
            self._on_deadline()
        elif kind in ("ended", "lost") and host in self._hosts:
            self._hosts.remove(host)
            if kind == "lost":
                self._record(kind, host, message)
                self._abort()
        if self._dumps is not None and self._hosts <= self._dumps.keys():
            dumps, self._dumps = dict(each for own in self._dumps.values() for each in own), None
            self._on_stacks(dumps)

    def _on_spawned(self, event: Event) -> None:
        why = event.detail["why"]
        earlier = [each.detail["why"] for each in self._events[:-1] if each.kind == "spawned"]
        if why and why not in earlier and not self._plan.run.attempt and self.phase == "running":
            self._console.say(f"each rank imports TensorFlow by itself, which is slower: {why}")

    def _on_pulse(self, pulse: Message) -> None:
        for warning in self._monitor.on_pulse(pulse):
            self._console.warn(warning)
        self.progress = self._monitor.progress()
        if self._monitor.hung:
            self._ask_for_stacks()

    def _ask_for_stacks(self) -> None:
        if self._dumps is None:
            self._dumps = {}
            for name in self._hosts:
                self._cluster.send(name, {"type": "dump"})

    def _on_stacks(self, dumps: dict[int, str]) -> None:
        plan, stacks = self._plan, hangs.folded_stacks(self._plan, dumps)
        self.on_stacks(stacks)
        if self._monitor.hung and self.phase == "running" and dumps:
            left = {event.rank or 0 for event in self._events if event.kind == "leaving"}
            said, finished = self._output.last_words(0), () if left & self._running else left
            ranks, words = hangs.blame(
                plan, dumps, self._monitor.frozen, self._joining, said, finished
            )
            report = f"the job hung for {plan.spec.hang_timeout:g} s: {words}{stacks}"
            self._record("hung", "", {"rank": next(iter(ranks), None), "report": report})
            self._abort()

    def _record(self, kind: str, host: str, fields: Message) -> Event:
        detail = {name: value for name, value in fields.items() if name not in ("type", "rank")}
        event = Event(kind, time.time(), host, fields.get("rank"), detail)
        self._events.append(event)
        self._on_event(event)
        return event

    def _on_report(self, event: Event) -> None:
        if event.kind == "joining" and event.rank is not None:
            self._joining.add(event.rank)
            self._check_absence()
        elif event.kind == "joined":
            self._pids.add((event.rank or 0, event.detail["pid"]))
        elif event.kind == "applied":
            self._ownership.note_applied(event.detail["options"])
        elif event.kind == "training" and self.phase == "running":
            self._judge_options(event.detail["rate"])
            self._check_unity(event.rank)
        elif event.kind == "exception" and (event.rank, event.detail["pid"]) in self._pids:
            self._deadline = self._deadline or time.monotonic() + _EXIT_AFTER_EXCEPTION_SECONDS

    def _judge_options(self, rate: float | None) -> None:
        try:
            for warning in self._ownership.judge(rate):
                self._console.warn(warning)
        except LaunchError as error:
            self._record("refused", "", {"message": error.message, "fix": error.fix})
            self._abort()

    def _check_unity(self, rank: int | None) -> None:
        if rank not in self._joining:
            self._loners.add(rank)
        if len(self._loners) == 2 and not self._plan.spec.independent and self.phase == "running":
            message = f"the ranks train without Horovod, as {self._plan.size} separate models"
            fix = "add --auto, or call hl.distribute(model); add --independent if it is meant"
            if self._plan.spec.auto:
                fix = "--auto handles only fit(): call hl.distribute(model, optimizer) instead"
            self._record("refused", "", {"message": message, "fix": fix})
            self._abort()

    def _on_exit(self, event: Event) -> None:
        assert event.rank is not None
        self._running.discard(event.rank)
        self._monitor.on_exit(event.rank)
        if event.detail["status"] in SIGNALLED_STATUSES and not event.detail["signalled"]:
            self._signal_due = time.monotonic() + _SIGNAL_LAG_SECONDS
        if self.phase == "running" and event.detail["status"]:
            self._abort()
        self._check_absence()

    def _check_absence(self) -> None:
        """Ranks that are in hvd.init() would wait for ever for one that has ended without it."""
        if self.phase == "running" and self._joining and len(self._running) < self._plan.size:
            for rank in sorted(set(range(self._plan.size)) - self._running - self._joining)[:1]:
                self._record("absent", self._plan.ranks[rank].host, {"rank": rank})
                self._abort()

    def _on_signal(self, host: str, number: int, cause: str | None) -> None:
        """A scheduler signals the agents too, so a repeated request to drain changes nothing."""
        cause = cause or signal.Signals(number).name + (f" on {host}" if host else "")
        drains = number in (signal.SIGTERM, signal.SIGUSR1)
        stop = {"cause": cause, "status": SIGNAL_STATUSES[number], "drain": drains}
        if self.phase == "running":
            self._record("stop", host, stop)
            if drains:
                self._drain(cause)
            else:
                self._abort()
        elif not drains and self.phase == "draining":
            self._record("stop", host, stop)
            self._abort()
        elif not drains:
            self._hosts.clear()  # Closing the connections aborts whatever is left.
        elif self._signal_due and not self._signal:
            self._record("stop", host, stop)  # It explains that rank's end.

    def _on_deadline(self) -> None:
        if self.phase == "draining":
            self._console.warn(f"the grace period of {self._plan.spec.grace:g} s is over")
        if self.phase != "aborting":
            self._abort()
            return
        # A host whose ranks have all ended is only sending their last output. Others are let go.
        self._deadline = None
        for name in self._hosts & {self._plan.ranks[rank].host for rank in self._running}:
            self._hosts.remove(name)
            self._record(
                "lost", name, {"reason": "it did not confirm the end of its ranks", "fix": None}
            )
            self._cluster.release([name], 0)

    def _drain(self, cause: str) -> None:
        grace = self._plan.spec.grace
        self._console.say(f"{cause}: stopping; ranks that can save a checkpoint have {grace:g} s")
        self._enter("draining", "drain", grace)

    def _abort(self) -> None:
        if self.phase != "aborting":
            self._enter("aborting", "abort", _ABORT_SECONDS)

    def _enter(self, phase: str, order: str, seconds: float) -> None:
        self.phase, self._deadline = phase, time.monotonic() + seconds
        for name in self._hosts:
            self._cluster.send(name, {"type": order})

"""The hosts that a job may use: those that are listed, answer, and do not keep failing."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from hvdlaunch.errors import HostError, LaunchError
from hvdlaunch.launcher.attempt.events import Resize
from hvdlaunch.launcher.cluster.cluster import Cluster, Interrupted, Problems, folded
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job.discovery import discover
from hvdlaunch.launcher.plan.devices import stated_ranks
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.prepare.survey import count_slots
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from hvdlaunch.shared.text import count

_POLL_SECONDS = 1.0
_PROBE_SECONDS = 5.0


def slots_in(hosts: Iterable[HostSpec]) -> int:
    return sum(host.ranks or 0 for host in hosts)


class Pool:
    def __init__(self, spec: JobSpec, console: Console) -> None:
        self._spec, self._console = spec, console
        self._listed = {} if spec.host_discovery_script else {h.name: h for h in spec.hosts}
        self._has_discovered, self._complaint = False, ""
        self._slots: dict[str, int] = {}  # of the hosts that state none
        self._strikes: collections.Counter[str] = collections.Counter()
        self._left_out_until: dict[str, float] = {}

    def note(self, plan: LaunchPlan) -> None:
        for host in plan.hosts:
            self._slots.setdefault(host.name, len(host.ranks))

    def strike(self, name: str, at_least: int = 1) -> None:
        """Count a failure. From its second on, the host is left out, each time twice as long."""
        least, most = self._spec.cooldown_range
        if time.monotonic() > self._left_out_until.get(name, 0.0) + most:
            self._strikes[name] = 0  # It has behaved for long enough.
        strikes = self._strikes[name] = max(at_least, self._strikes[name] + 1)
        seconds = min(most, least * 2 ** min(strikes - 2, 30)) if strikes > 1 else 0.0
        self._left_out_until[name] = time.monotonic() + seconds
        if seconds:
            self._console.say(f"{name} keeps failing, so it is left out for {seconds:g} s")

    def gather(
        self, cluster: Cluster, least: int, seconds: float
    ) -> tuple[list[HostSpec], Problems]:
        """Connect, and return the hosts with their slots, and what is wrong with the others.

        It waits this long for `least` slots. A host that is left out is used if they need it.
        """
        deadline, has_said = time.monotonic() + seconds, False
        while True:
            listed = self._list()
            present, absent = self._reach(cluster, [h for h in listed if self._is_welcome(h)])
            if slots_in(present) < least and not all(map(self._is_welcome, listed)):
                present, absent = self._reach(cluster, listed)
            if slots_in(present) >= least:
                return present, absent
            short = f"the hosts that answer have {count(slots_in(present), 'slot')}, and the job "
            short += f"needs {least}"
            if time.monotonic() >= deadline:
                too_few = HostError(short, "bring hosts back, or allow fewer with --min-ranks")
                raise HostError.combining(
                    [*[folded(absent, HostError) for _ in absent][:1], too_few]
                )
            if not has_said:
                has_said = True
                self._console.say(f"{short}; waiting up to {seconds:g} s for more")
            cluster.pause(time.monotonic() + _POLL_SECONDS)

    @contextlib.contextmanager
    def watching(
        self, plan: LaunchPlan, is_better: Callable[[int], bool], post: Callable[[Resize], None]
    ) -> Iterator[None]:
        """While the plan runs, ask for a resize if a host must go, or enough slots have come."""
        over = threading.Event()
        if self._spec.is_elastic:
            arguments = (
                plan,
                is_better,
                lambda resize: None if over.is_set() else post(resize),
                over,
            )
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _watch(
        self,
        plan: LaunchPlan,
        is_better: Callable[[int], bool],
        post: Callable[[Resize], None],
        over: threading.Event,
    ) -> None:
        running = {host.name: len(host.ranks) for host in plan.hosts}
        answering, next_probe = set(running), 0.0
        while not over.wait(_POLL_SECONDS):
            listed = {host.name: self._counted(host) for host in self._list()}
            if gone := [
                n for n in running if n not in listed or slots_in([listed[n]]) < running[n]
            ]:
                post(Resize(f"{fold(gone)} must be given back", is_needed=True))
                continue
            usable = [h for h in listed.values() if h.name in running or self._is_welcome(h)]
            unknown = [host for host in usable if host.name not in answering]
            may_help = not all(host.ranks for host in usable) or is_better(slots_in(usable))
            if unknown and may_help and time.monotonic() > next_probe:
                with Cluster() as probe:
                    answering |= {host.name for host in self._reach(probe, unknown)[0]}
                next_probe = time.monotonic() + _PROBE_SECONDS
            ready = [self._counted(host) for host in usable if host.name in answering]
            if is_better(slots_in(ready)):
                more = [host.name for host in ready if host.ranks != running.get(host.name)]
                post(Resize(f"{fold(more)} can take more ranks", is_needed=False))

    def _is_welcome(self, host: HostSpec) -> bool:
        return time.monotonic() >= self._left_out_until.get(host.name, 0.0)

    def _counted(self, host: HostSpec) -> HostSpec:
        return dataclasses.replace(host, ranks=stated_ranks(host) or self._slots.get(host.name))

    def _list(self) -> list[HostSpec]:
        """Hosts keep their order, so rank 0 stays where it is. A failed listing changes none."""
        if self._spec.host_discovery_script:
            try:
                found = {host.name: host for host in discover(self._spec)}
            except LaunchError as error:
                if not self._has_discovered:
                    raise
                if error.message != self._complaint:
                    self._console.warn(f"{error.message}\n  The job keeps the hosts that it has.")
                self._complaint = error.message
            else:
                self._listed = {name: found[name] for name in self._listed if name in found} | found
                self._has_discovered, self._complaint = True, ""
        return list(self._listed.values())

    def _reach(
        self, cluster: Cluster, hosts: Sequence[HostSpec]
    ) -> tuple[list[HostSpec], Problems]:
        missing = [host for host in hosts if not cluster.has(host.name)]
        absent = dict(cluster.try_to_connect(missing, self._spec.connect_timeout))
        for host in map(self._counted, hosts):
            if host.name not in absent and not host.ranks:
                try:
                    self._slots[host.name] = count_slots(cluster, self._spec, host)
                except Interrupted:
                    raise
                except LaunchError as error:
                    absent[host.name] = error.message.removeprefix(f"{host.name}: "), error.fix
        return [self._counted(host) for host in hosts if host.name not in absent], absent

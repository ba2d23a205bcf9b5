"""Each host's state in a few words, for the live view and for `status`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hvdlaunch.launcher.attempt.events import Event
from hvdlaunch.launcher.cluster.link import Lost
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.shared.protocol import notices, reports
from hvdlaunch.shared.text import count

_STATES = {notices.Started: "running", reports.Joining: "joining", reports.Joined: "running"}


class Overview:
    def __init__(self, plan: LaunchPlan) -> None:
        self._plan, self._seen = plan, 0
        self._ranks = ["starting"] * plan.size
        self._lost: set[str] = set()

    def hosts(self, events: Sequence[Event], progress: Mapping[str, Any]) -> dict[str, str]:
        """Hosts that are alike share a line."""
        new = events[self._seen :]
        self._seen += len(new)
        for event in new:
            what = event.what
            if isinstance(what, Lost):
                self._lost.add(event.host)
            elif isinstance(what, notices.Exit):
                ended = "failed" if what.status else "finished"
                self._ranks[what.rank] = "stopped" if what.signalled else ended
            elif type(what) in _STATES and event.rank is not None:
                self._ranks[event.rank] = _STATES[type(what)]
        alike: dict[str, list[str]] = {}
        for host in self._plan.hosts:
            states = Counter(self._ranks[rank.rank] for rank in host.ranks)
            parts = [f"{count(number, 'rank')} {state}" for state, number in states.items()]
            parts += [
                f"rank {rank.rank} is slow"
                for rank in host.ranks
                if rank.rank == progress.get("slow_rank")
            ]
            text = "lost" if host.name in self._lost else ", ".join(parts)
            alike.setdefault(text, []).append(host.name)
        return {fold(names): text for text, names in alike.items()}

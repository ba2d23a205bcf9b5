"""Under `--auto`: open the ranks' meeting place, and know how far each rank has come."""

from __future__ import annotations

import os
from collections.abc import Iterable

from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.shared.protocol.orders import RankGone, RanksIdle
from hvdlaunch.shared.protocol.questions import OpenMeetings
from hvdlaunch.shared.protocol.reports import Phase

_OPENING_SECONDS = 60


class Meetings:
    def __init__(self, cluster: Cluster, plan: LaunchPlan) -> None:
        self._cluster, self._size, self._host = cluster, plan.size, plan.hosts[0]
        self._is_on = plan.spec.auto and plan.size > 1
        self._is_debugged = plan.spec.debug_rank is not None
        self.phases = dict.fromkeys(range(plan.size), Phase(0, False))

    def open(self) -> dict[str, str]:
        """Return the variables that lead a rank there."""
        if not self._is_on:
            return {}
        host, token = self._host, os.urandom(16).hex()
        own = (each.address for each in host.facts.interfaces if each.name == host.interface)
        question = OpenMeetings(next(own, "127.0.0.1"), token, self._size)
        port = self._cluster.ask({host.name: question}, _OPENING_SECONDS)[host.name]
        return {"HVDLAUNCH_MEETINGS": f"{question.address} {port} {token}"}

    def is_past_training(self, rank: int) -> bool:
        return self.phases[rank].after_training

    def is_needed(self, rank: int) -> bool:
        """Tell whether another rank has entered a collective that this one has not."""
        return any(each.number > self.phases[rank].number for each in self.phases.values())

    def on_exit(self, rank: int) -> None:
        if self._is_on:
            self._cluster.send(self._host.name, RankGone(rank))

    def on_activity(self, idle_seconds: Iterable[tuple[int, float]]) -> None:
        if self._is_on and not self._is_debugged:
            self._cluster.send(self._host.name, RanksIdle(list(idle_seconds)))

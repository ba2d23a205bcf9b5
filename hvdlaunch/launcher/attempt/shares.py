"""Where the time of a step goes, by the ranks' reports, and what would help."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.shared.protocol.reports import Step

_REPORTS = 10
_SETTLED = 5
_MUCH_LOADING = 0.5
WORDS = {
    "data": "waiting for data",
    "compute": "computing",
    "exchange": "exchanging",
    "slowest_rank": "waiting for the slowest rank",
}


class Shares(NamedTuple):
    data: float
    compute: float
    exchange: float
    slowest_rank: float


def describe(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{shares[name]:.0%} {words}" for name, words in WORDS.items())


class Window:
    """The latest reports of each rank. Medians leave out the steps in which a graph was built."""

    def __init__(self, ranks: int) -> None:
        self._reports = [collections.deque[Step](maxlen=_REPORTS) for _ in range(ranks)]
        self.shares: Shares | None = None
        self.is_settled = False

    def add(self, rank: int, report: Step) -> None:
        if report.seconds:
            self._reports[rank].append(report)
        if rank == 0 and all(self._reports):
            data, exchange, waiting = (
                statistics.mean(
                    statistics.median(getattr(each, name) for each in own) for own in self._reports
                )
                for name in ("loading", "exchanging", "waiting")
            )
            self.shares = Shares(data, max(0.0, 1 - data - exchange - waiting), exchange, waiting)
            self.is_settled = min(map(len, self._reports)) >= _SETTLED


class Speaker:
    """Gives the shares early in a launch, and warns once if they are bad."""

    def __init__(self, plan: LaunchPlan, console: Console) -> None:
        self._plan, self._console = plan, console

    def consider(self, window: Window) -> None:
        shares, plan = window.shares if window.is_settled else None, self._plan
        if not shares or "HVDLAUNCH_BENCH" in plan.hosts[0].spec.env:  # which has its own table
            return
        layout = tuple(len(host.ranks) for host in plan.hosts)
        if self._console.is_first(("shares", layout)):
            self._console.say(f"a step's time: {describe(shares._asdict())}")
        if (advice := warning(shares, plan)) and self._console.is_first(("slow", layout)):
            self._console.warn(advice)


def warning(shares: Shares, plan: LaunchPlan) -> str | None:
    """One host is taken to need only the time for data and computing, so this errs towards it."""
    spans_hosts = len(plan.hosts) > 1
    fewer = max(len(host.ranks) for host in plan.hosts) if spans_hosts else 1
    speed = (shares.data + shares.compute) * plan.size / fewer
    if plan.size > 1 and speed < 1:
        return (
            f"the job runs at about {speed:.0%} of the speed of one "
            f"{'host' if spans_hosts else 'rank'}\n  fix: {remedy(shares, plan)}"
        )
    if shares.data > _MUCH_LOADING and plan.device == "gpu":
        return f"the GPUs mostly wait for data\n  fix: {remedy(shares, plan)}"
    return None


def remedy(shares: Shares, plan: LaunchPlan) -> str:
    """Name what addresses the largest share that is not computing."""
    spans_hosts = len(plan.hosts) > 1
    if shares.data >= max(shares.exchange, shares.slowest_rank):
        return (
            "speed up the input pipeline: give map num_parallel_calls, and add cache and prefetch"
        )
    if shares.slowest_rank > shares.exchange:
        return (
            f"leave out the slowest {'host' if spans_hosts else 'device'}, or give the ranks "
            "batches of more even cost"
        )
    # With this many steps to an exchange, it takes half as long as the work.
    times = 2 * shares.exchange / max(0.01, shares.data + shares.compute)
    ways = [f"--accumulate {plan.scaling.batch.accumulate * max(2, math.ceil(times))}"]
    if spans_hosts and not (plan.spec.compression or "").startswith("lowrank"):
        ways.append("--compression lowrank")
    return f"send less with {' or '.join(ways)}, or use fewer {'hosts' if spans_hosts else 'ranks'}"

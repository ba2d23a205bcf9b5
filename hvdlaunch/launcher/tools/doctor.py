"""Examine the hosts in depth: every check of `train`, then real computations."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from hvdlaunch import __version__
from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.checks.preflight import preflight
from hvdlaunch.launcher.cluster.cluster import Cluster, Problems
from hvdlaunch.launcher.debug import DebugLog
from hvdlaunch.launcher.job import start
from hvdlaunch.launcher.plan.devices import hosts_needed
from hvdlaunch.launcher.plan.environment import forwarded, host_defaults
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.launcher.tools.internal_job import NO_RUN
from hvdlaunch.launcher.tools.trials import Trials
from hvdlaunch.shared.protocol.record import Record


class _NoHostReached(Exception):
    pass


def examine(spec: JobSpec, log: DebugLog) -> tuple[list[Finding], LaunchPlan | None]:
    findings: list[Finding] = []

    def without(unreachable: Problems) -> JobSpec:
        for name, (reason, fix) in unreachable.items():
            findings.append(
                Finding(name, "login", "error", reason, fix and fix.replace("HOST", name))
            )
        reached = tuple(host for host in hosts_needed(spec) if host.name not in unreachable)
        if not reached:
            raise _NoHostReached
        return dataclasses.replace(spec, hosts=reached, ranks=None)

    with Cluster(log) as cluster:
        try:
            plan = start.plan_job(cluster, spec, NO_RUN, go_on_without=without, needs_horovod=True)
        except _NoHostReached:
            return findings, None
        findings += preflight(plan)
        findings = [
            each._replace(level="warning") if each.check in spec.skip_check else each
            for each in findings
        ]
        findings += _inventory(plan)
        # A missing script or data file is no reason not to try the machines.
        blocking = [
            each
            for each in findings
            if each.level == "error" and each.check not in ("files", "program", "preset", "login")
        ]
        if not blocking:
            findings += Trials(cluster, plan).run()
        return findings, plan


def _inventory(plan: LaunchPlan) -> Iterator[Finding]:
    for host in plan.hosts:
        facts = host.facts
        versions = [
            f"{name} {package.version}" for name, package in facts.packages.items() if name != "pip"
        ]
        yield Finding(
            host.name,
            "python",
            "ok",
            ", ".join([f"Python {facts.python_version} at {facts.python}", *versions]),
        )
        if host.keras:
            yield Finding(host.name, "keras", "ok", f"jobs get {host.describe_keras()}")
        cards = [gpu.name for gpu in facts.gpus]
        for card in dict.fromkeys(cards):
            yield Finding(
                host.name,
                "gpus",
                "ok",
                f"{cards.count(card)} x {card}, driver {facts.gpus[0].driver}",
            )


def for_a_bug_report(plan: LaunchPlan | None) -> dict[str, Any]:
    """Return each host's facts, and the variables that bear on GPUs and collectives."""

    def plain(value: Any) -> Any:
        if isinstance(value, Record):
            return plain(vars(value))
        if isinstance(value, Mapping):
            return {name: plain(each) for name, each in value.items()}
        return list(map(plain, value)) if isinstance(value, (list, tuple)) else value

    hosts = {
        host.name: {
            **plain(host.facts),
            "ranks": len(host.ranks),
            "interface": host.interface,
            "variables": forwarded({**host_defaults(plan, host), **os.environ, **host.spec.env}),
        }
        for host in (plan.hosts if plan else ())
        if plan
    }
    return {"hvdlaunch": __version__, "hosts": hosts}

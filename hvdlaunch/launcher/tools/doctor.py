"""Examine the hosts in depth: every check of `train`, then real computations."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator

from hvdlaunch.errors import EXIT_DRAINED, LaunchError
from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.checks.preflight import preflight
from hvdlaunch.launcher.cluster.cluster import Cluster, Interrupted, Problems
from hvdlaunch.launcher.debug import DebugLog
from hvdlaunch.launcher.job import start
from hvdlaunch.launcher.plan.devices import hosts_needed
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.launcher.tools.internal_job import NO_RUN, Results, attempt_internal_job
from hvdlaunch.shared.text import count

_SECONDS = 300
_PROGRAM = ("python", "-m", "hvdlaunch.rank.tensorflow.examine")


class _NoHostReached(Exception):
    pass


def examine(spec: JobSpec, log: DebugLog) -> list[Finding]:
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
            return findings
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
            findings += _trial(cluster, plan)
        return findings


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


def _trial(cluster: Cluster, plan: LaunchPlan) -> Iterator[Finding]:
    """Run the test job. Each GPU is first tried alone, so one bad card does not hide another."""
    stages = [(), ("together",)] if plan.device == "gpu" else [("together",)]
    everyone = fold(host.name for host in plan.hosts)
    for arguments in stages:
        checks = {"gpu-use": True, "options": True}
        spec = dataclasses.replace(
            plan.spec,
            command=(*_PROGRAM, *arguments),
            skip_check=checks,
            grace=1.0,
            auto=False,
            trainer=None,
        )
        timer = threading.Timer(_SECONDS, cluster.request_drain, ["its time limit"])
        timer.daemon = True
        timer.start()
        try:
            outcome, results = attempt_internal_job(
                cluster, dataclasses.replace(plan, spec=spec, trainer=None), None
            )
        except Interrupted:
            raise
        except LaunchError as error:
            yield Finding(everyone, "allreduce", "error", error.message, error.fix)
            return
        finally:
            timer.cancel()
        findings = list(_from_results(plan, results, everyone))
        if outcome.state == "stopped" and outcome.status != EXIT_DRAINED:
            raise Interrupted(outcome.status - 128)
        if outcome.status:
            host = everyone if outcome.rank is None else plan.ranks[outcome.rank].host
            report = (
                f"the trial hung for {_SECONDS} s" if outcome.state == "stopped" else outcome.report
            )
            findings.append(
                Finding(host, "allreduce" if arguments else "compute", "error", report, outcome.fix)
            )
        if arguments or any(each.level == "error" for each in findings):
            yield from findings
            return


def _from_results(plan: LaunchPlan, results: Results, everyone: str) -> Iterator[Finding]:
    for rank in plan.ranks:
        device = f"GPU {rank.gpu.index}" if rank.gpu else "the CPU"
        for result in results[rank.rank]:
            if "error" in result:
                yield Finding(
                    rank.host, "compute", "error", f"{device}: {result['error']}", result["fix"]
                )
            elif result["check"] == "compute":
                yield Finding(
                    rank.host, "compute", "ok", f"a product and a convolution on {device} are right"
                )
            elif rank.rank == 0:
                message = (
                    f"through {result['check']} on {count(plan.size, 'rank')}, the sums are right: "
                )
                message += f"latency {result['latency'] * 1e3:.2f} ms, "
                message += f"bandwidth {result['bandwidth'] / 1e6:,.0f} MB/s"
                yield Finding(everyone, "allreduce", "ok", message)

"""Measure a job's speed on all hosts, on one, and on one rank."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

from hvdlaunch.errors import HostError, LaunchError
from hvdlaunch.launcher.attempt.attempt import Attempt
from hvdlaunch.launcher.attempt.diagnosis import diagnose
from hvdlaunch.launcher.attempt.orders import preload
from hvdlaunch.launcher.attempt.output import RankOutput
from hvdlaunch.launcher.checks.preflight import enforce, preflight
from hvdlaunch.launcher.cluster.cluster import Cluster, Interrupted
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.build import check_spec
from hvdlaunch.launcher.plan.devices import hosts_needed
from hvdlaunch.launcher.plan.model import LaunchPlan, RunIdentity
from hvdlaunch.launcher.prepare.shards import stage_shards
from hvdlaunch.launcher.prepare.survey import survey
from hvdlaunch.launcher.prepare.sync import project_files, sync
from hvdlaunch.launcher.prepare.trainer import stage_config
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.text import count

_RUN = RunIdentity("bench", ".hvdlaunch/bench")
_SYNTHETIC = ("python", "-m", "hvdlaunch.rank.example.synthetic")
_SYNTHETIC_BATCH = 128


class Trial(NamedTuple):
    hosts: int
    ranks: int
    unit: str
    per_second: float


def bench(spec: JobSpec, seconds: float, console: Console) -> list[Trial]:
    """From the smallest to the largest."""
    if spec.head or spec.detach:
        console.warn("bench runs here and in the foreground, whatever `head` and `detach` say")
    hosts = tuple(
        dataclasses.replace(host, env=host.env | {"HVDLAUNCH_BENCH": str(seconds)})
        for host in hosts_needed(spec)
    )
    spec = dataclasses.replace(spec, hosts=hosts)
    if not spec.command:
        spec = dataclasses.replace(
            spec,
            command=_SYNTHETIC,
            batch_size=spec.batch_size or _SYNTHETIC_BATCH,
            skip_check=spec.skip_check | {"workdir": True},
        )
    check_spec(spec, _RUN)
    with Cluster() as cluster:
        cluster.connect(hosts, spec.connect_timeout)
        if spec.sync:
            sync(cluster, spec, hosts, project_files(spec), console)
        whole = survey(cluster, spec, _RUN, needs_horovod=True)
        for warning in enforce(preflight(whole), spec.skip_check):
            console.warn(warning)
        first, batch = whole.hosts[0], whole.scaling.batch
        trials = [_measure(cluster, whole, console)]
        for ranks in sorted({len(first.ranks), 1} - {whole.size}, reverse=True):
            smaller = dataclasses.replace(
                spec,
                hosts=(first.spec,),
                ranks=ranks,
                batch_size=batch.per_rank,
                accumulate=batch.accumulate,
                global_batch_size=None,
            )
            trials.insert(0, _measure(cluster, survey(cluster, smaller, _RUN), console))
    return trials


def _measure(cluster: Cluster, plan: LaunchPlan, console: Console) -> Trial:
    console.say(f"measuring {count(plan.size, 'rank')} on {count(len(plan.hosts), 'host')}")
    preload(cluster, plan)
    stage_config(cluster, plan)
    stage_shards(cluster, plan, console)
    cluster.on_output = output = RankOutput(plan, None, None)
    events = Attempt(cluster, plan, console, output, lambda event: None).run()
    outcome = diagnose(plan, events, output.last_words)
    rates = [event.detail["updates_per_second"] for event in events if event.kind == "measured"]
    if outcome.state == "stopped":
        raise Interrupted(outcome.status - 128 if outcome.status > 128 else 15)
    before = itertools.takewhile(lambda event: event.kind != "measured", events)
    if outcome.status and (
        not rates or any(each.kind in ("exception", "refused") for each in before)
    ):
        raise HostError(outcome.report, outcome.fix)
    if not rates:
        raise LaunchError("the job ended before any update was timed", "let it train for longer")
    batch = plan.scaling.batch
    each = batch.effective or batch.ranks * batch.accumulate
    return Trial(
        len(plan.hosts), plan.size, "examples" if batch.effective else "batches", rates[0] * each
    )


def verdict(trials: list[Trial]) -> str | None:
    """What to do about the figures, where they are bad."""
    local = [trial for trial in trials if trial.hosts == 1][-1]
    if trials[-1].per_second < local.per_second:
        return (
            f"{trials[-1].hosts} hosts are slower than one: the network costs more than they add\n"
            "  fix: train on one host, choose a faster --interface, or send less with a larger "
            "--batch-size or --accumulate"
        )
    if local.per_second < trials[0].per_second:
        return (
            f"{local.ranks} ranks on one host are slower than one rank\n"
            "  fix: use a larger --batch-size or --accumulate, or fewer ranks if they share CPUs"
        )
    return None

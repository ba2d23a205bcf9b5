"""A job from end to end: connect, survey, plan, check, stage, attempt, and perhaps all again."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import threading
import time
from collections.abc import Callable

from hvdlaunch.errors import HostError, LaunchError
from hvdlaunch.launcher.attempt.attempt import Attempt
from hvdlaunch.launcher.attempt.diagnosis import diagnose
from hvdlaunch.launcher.attempt.events import Outcome
from hvdlaunch.launcher.attempt.orders import preload
from hvdlaunch.launcher.attempt.output import RankOutput, log_path
from hvdlaunch.launcher.checks.preflight import enforce, preflight
from hvdlaunch.launcher.cluster.cluster import Cluster, Interrupted, folded
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job import restarts
from hvdlaunch.launcher.job.control import Control
from hvdlaunch.launcher.job.epilogue import epilogue
from hvdlaunch.launcher.plan.build import check_spec
from hvdlaunch.launcher.plan.describe import summary, table
from hvdlaunch.launcher.plan.devices import hosts_needed
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.prepare.shards import hosts_sharing_disk, stage_shards
from hvdlaunch.launcher.prepare.survey import survey
from hvdlaunch.launcher.prepare.sync import project_files, stale_script, sync
from hvdlaunch.launcher.prepare.trainer import stage_config
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.runs.writer import RunDirectory
from hvdlaunch.launcher.schedulers.slurm import batchjob
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.text import count

_ON_FINISH_SECONDS = 300


def train(
    spec: JobSpec, console: Console, on_start: Callable[[str], None] = lambda folder: None
) -> Outcome:
    """Raises if no rank could be started. `on_start` gets the run's folder once one can."""
    with contextlib.closing(RunDirectory(spec)) as run:
        with Cluster() as cluster, Control(run.path, cluster, console) as control:
            job = _Job(spec, run, cluster, control, console)
            outcome = job.run(on_start)
        report = outcome.report + epilogue(spec, run.path, job.history, outcome)
        outcome = outcome._replace(report=report, run_dir=os.path.abspath(run.path))
        run.finish(outcome)
    if spec.on_finish:
        _notify(spec.on_finish, outcome, console)
    return outcome


class _Job:
    def __init__(
        self, spec: JobSpec, run: RunDirectory, cluster: Cluster, control: Control, console: Console
    ) -> None:
        self._spec, self._run, self._cluster = spec, run, cluster
        self._control, self._console = control, console
        self.history: list[restarts.Past] = []
        self._with_first_disk: set[str] = set()

    def run(self, on_start: Callable[[str], None]) -> Outcome:
        plan, checksums = self._first_plan()
        self._run.begin(plan, checksums)
        self._control.open()
        self._console.say(f"logs are in {self._run.attempt_folder}")
        on_start(self._run.path)
        try:
            while (outcome := self._attempt(plan)).state == "failed" and restarts.allowance(
                self._spec
            ):
                if why_not := restarts.refusal(self._spec, self.history):
                    return outcome._replace(report=f"{outcome.report}\n  Not restarted: {why_not}.")
                self._console.warn(str(LaunchError(outcome.report, outcome.fix)))
                plan = self._next_plan()
                self._run.begin(plan, self._stage(plan))
        except Interrupted as stop:
            return Outcome("stopped", stop.status, stop.message, cause=stop.cause)
        except LaunchError as error:
            return Outcome("failed", error.status, error.message, error.fix, cause="check")
        return outcome

    def _first_plan(self) -> tuple[LaunchPlan, dict[str, str]]:
        spec, run, cluster = self._spec, self._run, self._cluster
        if os.path.isdir(run.path):
            run.claim()
        if node := spec.hosts[0].slurm:
            watch = (
                node.job,
                spec.grace,
                cluster.closed,
                lambda: cluster.request_drain("Slurm's time limit"),
            )
            threading.Thread(target=batchjob.watch_time_limit, args=watch, daemon=True).start()
        check_spec(spec, run.identity)
        files = project_files(spec) if spec.sync else {}
        cluster.connect(hosts_needed(spec), spec.connect_timeout)
        if spec.sync:
            sync(cluster, spec, hosts_needed(spec), files, self._console)
        plan = survey(cluster, spec, run.identity)
        if stale := stale_script(plan):
            self._console.warn(stale)
        checksums = self._stage(plan)
        if spec.min_ranks:
            self._with_first_disk = hosts_sharing_disk(cluster, plan)
        return plan, checksums

    def _stage(self, plan: LaunchPlan) -> dict[str, str]:
        preload(self._cluster, plan)
        for warning in enforce(preflight(plan), plan.spec.skip_check):
            self._console.warn(warning)
        for line in summary(plan):
            self._console.say(line)
        if plan.spec.verbose:
            self._console.write("\n".join(table(plan)))
        self._run.claim()
        stage_config(self._cluster, plan)
        return stage_shards(self._cluster, plan, self._console)

    def _attempt(self, plan: LaunchPlan) -> Outcome:
        folder = self._run.attempt_folder
        self._cluster.on_output = output = RankOutput(
            plan, folder, self._console, self._cluster.post
        )
        attempt = Attempt(self._cluster, plan, self._console, output, self._run.log)
        self._control.follow(attempt)
        events = attempt.run()
        self._control.follow(None)
        outcome = diagnose(plan, events, output.last_words)
        if outcome.rank is not None:
            outcome = outcome._replace(
                report=f"{outcome.report}\n  log: {log_path(folder, outcome.rank)}"
            )
        self.history.append(restarts.Past(plan, events, outcome))
        self._run.end(outcome)
        return outcome

    def _next_plan(self) -> LaunchPlan:
        """Wait, take in whichever hosts answer, and plan anew from what they have."""
        spec, cluster, first = self._spec, self._cluster, self.history[0]
        seconds = restarts.delay(self.history)
        why = ", when the lost host must have killed its ranks" if self.history[-1].lost else ""
        self._console.say(
            f"restart {len(self.history)} of {restarts.allowance(spec)} in {seconds:g} s{why}"
        )
        cluster.pause(time.monotonic() + seconds)

        hosts = tuple(host.spec for host in first.plan.hosts)
        absent = cluster.try_to_connect(
            [host for host in hosts if not cluster.has(host.name)], spec.connect_timeout
        )
        spec = dataclasses.replace(spec, hosts=hosts)
        if absent:
            present = [host.name for host in first.plan.hosts if host.name not in absent]
            size = sum(len(host.ranks) for host in first.plan.hosts if host.name in present)
            if not spec.min_ranks or size < spec.min_ranks:
                floor = (
                    f"--min-ranks is {spec.min_ranks}"
                    if spec.min_ranks
                    else "there is no --min-ranks"
                )
                raise HostError.combining(
                    [
                        folded(absent, HostError),
                        HostError(f"{count(size, 'rank')} would be left, and {floor}"),
                    ]
                )
            self._check_reach(present)
            spec, words = restarts.resized(spec, first, present, size)
            self._console.say(f"going on without {fold(absent)}: {words}")
        identity = self._run.identity._replace(checkpoints=restarts.checkpoint_folder(self.history))
        return survey(cluster, spec, identity)

    def _check_reach(self, present: list[str]) -> None:
        """The library keeps a copy on every disk. Other scripts save where their rank 0 runs."""
        if (
            not any(past.has("checkpointing") for past in self.history)
            and present[0] not in self._with_first_disk
        ):
            raise HostError(
                f"no checkpoint is in reach: rank 0 ran on {self.history[0].plan.hosts[0].name}, "
                f"whose disk {present[0]} does not share",
                "bring that host back and resume; hl.Checkpoint keeps a copy on every host",
            )


def _notify(command: str, outcome: Outcome, console: Console) -> None:
    told = {
        "STATE": outcome.state,
        "STATUS": outcome.status,
        "REPORT": outcome.report,
        "RUN_DIR": outcome.run_dir,
    }
    env = os.environ | {
        f"HVDLAUNCH_{name}": str(value).replace("\0", "") for name, value in told.items()
    }
    try:
        subprocess.run(
            command,
            shell=True,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=2,
            timeout=_ON_FINISH_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        console.warn(f"on_finish failed: {error}")

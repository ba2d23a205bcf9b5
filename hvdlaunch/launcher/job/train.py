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
from hvdlaunch.launcher.attempt.events import Outcome
from hvdlaunch.launcher.attempt.output import RankOutput
from hvdlaunch.launcher.cluster.cluster import Cluster, Interrupted, Problems, folded
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.debug import DebugLog
from hvdlaunch.launcher.job import restarts, start
from hvdlaunch.launcher.job.control import Control
from hvdlaunch.launcher.job.epilogue import epilogue
from hvdlaunch.launcher.plan.describe import summary, table
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.prepare.shards import hosts_sharing_disk
from hvdlaunch.launcher.prepare.sync import stale_script
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.runs.writer import RunDirectory
from hvdlaunch.launcher.schedulers.slurm import batchjob
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol.reports import Checkpointing
from hvdlaunch.shared.text import count

_ON_FINISH_SECONDS = 300


def train(
    spec: JobSpec, console: Console, on_start: Callable[[str], None] = lambda folder: None
) -> Outcome:
    """Run the job. Raise if no rank could start; otherwise `on_start` gets the run's folder."""
    log = DebugLog(spec.debug)
    with log.catching_bugs(), contextlib.closing(RunDirectory(spec, log)) as run:
        with Cluster(log) as cluster, Control(run.paths, cluster, console) as control:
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
        self.history: list[restarts.FinishedAttempt] = []
        self._with_first_disk: set[str] = set()

    def run(self, on_start: Callable[[str], None]) -> Outcome:
        plan, checksums = self._first_plan()
        self._run.begin(plan, checksums)
        self._control.open()
        self._console.say(f"logs are in {self._run.paths.attempt(plan.run.attempt)}")
        on_start(self._run.path)
        try:
            with self._cluster.log.catching_bugs():
                return self._attempts(plan)
        except Interrupted as stop:
            return Outcome("stopped", stop.status, stop.message, cause=stop.cause)
        except LaunchError as error:
            return Outcome("failed", error.status, error.message, error.fix, cause="check")

    def _attempts(self, plan: LaunchPlan) -> Outcome:
        while (outcome := self._attempt(plan)).state == "failed" and restarts.restart_limit(
            self._spec
        ):
            if why_not := restarts.why_not_restart(self._spec, self.history):
                return outcome._replace(report=f"{outcome.report}\n  Not restarted: {why_not}.")
            self._console.warn(str(LaunchError(outcome.report, outcome.fix)))
            plan = self._next_plan()
            self._run.begin(plan, self._stage(plan))
        return outcome

    def _first_plan(self) -> tuple[LaunchPlan, dict[str, str | None]]:
        spec, run, cluster = self._spec, self._run, self._cluster
        if os.path.isdir(run.path) or spec.debug:
            run.claim()
        if spec.debug:
            self._console.say(f"the debug log is {run.paths.debug_log}")
        if node := spec.hosts[0].slurm:
            watch = (
                node.job,
                spec.grace,
                cluster.closed,
                lambda: cluster.request_drain("Slurm's time limit"),
            )
            threading.Thread(target=batchjob.watch_time_limit, args=watch, daemon=True).start()
        plan = start.plan_job(cluster, spec, run.identity, sync_console=self._console)
        if stale := stale_script(plan):
            self._console.warn(stale)
        checksums = self._stage(plan)
        if spec.min_ranks:
            self._with_first_disk = hosts_sharing_disk(cluster, plan)
        return plan, checksums

    def _stage(self, plan: LaunchPlan) -> dict[str, str | None]:
        start.check(self._cluster, plan, self._console)
        for line in summary(plan):
            self._console.say(line)
        if plan.run.seed is not None and not self.history:
            self._console.say(f"the run's seed is {plan.seed}; --seed {plan.seed} repeats it")
        if plan.spec.verbose:
            self._console.write("\n".join(table(plan)))
        self._run.claim()
        return start.stage(self._cluster, plan, self._console)

    def _attempt(self, plan: LaunchPlan) -> Outcome:
        paths = self._run.paths
        output = RankOutput(plan, paths, self._console, self._cluster.post)
        attempt = Attempt(self._cluster, plan, self._console, output, self._run.log)
        self._control.follow(attempt)
        outcome = attempt.run()
        self._control.follow(None)
        if outcome.rank is not None:
            log = paths.rank_log(plan.run.attempt, outcome.rank)
            outcome = outcome._replace(report=f"{outcome.report}\n  log: {log}")
        self.history.append(restarts.FinishedAttempt(plan, attempt.events, outcome))
        self._run.end(outcome)
        return outcome

    def _next_plan(self) -> LaunchPlan:
        """Wait, connect to the hosts that answer, and plan again from what they have."""
        spec, cluster, first = self._spec, self._cluster, self.history[0]
        seconds = restarts.delay(self.history)
        why = ", when the lost host must have killed its ranks" if self.history[-1].lost else ""
        self._console.say(
            f"restart {len(self.history)} of {restarts.restart_limit(spec)} in {seconds:g} s{why}"
        )
        cluster.pause(time.monotonic() + seconds)

        spec = dataclasses.replace(spec, hosts=tuple(host.spec for host in first.plan.hosts))
        identity = self._run.identity._replace(checkpoints=restarts.checkpoint_folder(self.history))
        return start.plan_job(
            cluster, spec, identity, go_on_without=lambda absent: self._without(spec, absent)
        )

    def _without(self, spec: JobSpec, absent: Problems) -> JobSpec:
        first = self.history[0]
        present = [host.name for host in first.plan.hosts if host.name not in absent]
        size = sum(len(host.ranks) for host in first.plan.hosts if host.name in present)
        if not spec.min_ranks or size < spec.min_ranks:
            floor = (
                f"--min-ranks is {spec.min_ranks}" if spec.min_ranks else "there is no --min-ranks"
            )
            too_few = HostError(f"{count(size, 'rank')} would be left, and {floor}")
            raise HostError.combining([folded(absent, HostError), too_few])
        self._check_checkpoint_reachable(present)
        spec, effect = restarts.resized(spec, first, present, size)
        self._console.say(f"going on without {fold(absent)}: {effect}")
        return spec

    def _check_checkpoint_reachable(self, present: list[str]) -> None:
        """Raise if the new rank 0 cannot read the checkpoints.

        The library keeps a copy on every disk. Other scripts save where their rank 0 runs.
        """
        if (
            not any(attempt.has(Checkpointing) for attempt in self.history)
            and present[0] not in self._with_first_disk
        ):
            raise HostError(
                f"no checkpoint is reachable: rank 0 ran on {self.history[0].plan.hosts[0].name}, "
                f"whose disk {present[0]} does not share",
                "bring that host back and resume; hl.Checkpoint keeps a copy on every host",
            )


def _notify(command: str, outcome: Outcome, console: Console) -> None:
    variables = {
        "STATE": outcome.state,
        "STATUS": outcome.status,
        "REPORT": outcome.report,
        "RUN_DIR": outcome.run_dir,
    }
    env = os.environ | {
        f"HVDLAUNCH_{name}": str(value).replace("\0", "") for name, value in variables.items()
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

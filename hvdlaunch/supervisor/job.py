"""A job from end to end: connect, survey, plan, check, stage, attempt, diagnose."""

from __future__ import annotations

import contextlib
import os
import threading

from hvdlaunch.checks.preflight import enforce, preflight
from hvdlaunch.errors import LaunchError
from hvdlaunch.plan.build import check_spec
from hvdlaunch.plan.describe import summary
from hvdlaunch.plan.devices import hosts_needed
from hvdlaunch.slurm import batchjob
from hvdlaunch.spec.model import JobSpec
from hvdlaunch.supervisor.attempt import Attempt
from hvdlaunch.supervisor.cluster import Cluster, Interrupted
from hvdlaunch.supervisor.console import Console
from hvdlaunch.supervisor.diagnosis import diagnose
from hvdlaunch.supervisor.events import Outcome
from hvdlaunch.supervisor.output import RankOutput, log_path
from hvdlaunch.supervisor.rundir import RunDirectory
from hvdlaunch.supervisor.staging import stage_shards
from hvdlaunch.supervisor.survey import survey
from hvdlaunch.supervisor.sync import project_files, sync


def train(spec: JobSpec, console: Console) -> Outcome:
    """Raises if no rank could be started."""
    with contextlib.closing(RunDirectory(spec)) as run, Cluster() as cluster:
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
            sync(cluster, spec, hosts_needed(spec), files, console)
        plan = survey(cluster, spec, run.identity)
        for warning in enforce(preflight(plan), spec.skip_check):
            console.warn(warning)
        for line in summary(plan):
            console.say(line)
        run.claim()
        run.begin(plan, stage_shards(cluster, plan, console))
        console.say(f"logs are in {run.attempt_folder}")

        cluster.on_output = output = RankOutput(plan, run.attempt_folder, console)
        try:
            events = Attempt(cluster, plan, console, run.log).run()
        except LaunchError as error:
            state = "stopped" if isinstance(error, Interrupted) else "failed"
            run.end(Outcome(state, error.status, error.message, error.fix))
            raise
        outcome = diagnose(plan, events, output.last_words)
        if outcome.rank is not None:
            log = log_path(run.attempt_folder, outcome.rank)
            outcome = outcome._replace(report=f"{outcome.report}\n  log: {log}")
        elif outcome.state == "stopped":
            where = (
                f"--run-dir {spec.run_dir}"
                if spec.run_dir
                else f"--name {os.path.basename(run.path)}"
            )
            without = " and without --fresh" if spec.fresh else ""
            outcome = outcome._replace(
                report=f"{outcome.report}\n  To resume, run the same command with {where}{without}"
            )
        run.end(outcome)
        return outcome

"""`hvdlaunch plan`"""

from __future__ import annotations

import json
from typing import Any

import click

from hvdlaunch.launcher.checks.preflight import CHECKS, enforce, preflight
from hvdlaunch.launcher.cli.flags import JobCommand, say, spec_from
from hvdlaunch.launcher.job.discovery import with_present_hosts
from hvdlaunch.launcher.plan import describe
from hvdlaunch.launcher.plan.build import make_plan
from hvdlaunch.launcher.runs.writer import RunDirectory
from hvdlaunch.shared.text import printable


@click.command("plan", cls=JobCommand)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "--offline", is_flag=True, help="Contact no host. Each then needs its count of ranks."
)
def command(argv: tuple[str, ...], as_json: bool, offline: bool, **flags: Any) -> None:
    """Show the ranks, devices, arithmetic and commands that train would use. Starts no rank."""
    spec = with_present_hosts(spec_from(flags, argv))
    run = RunDirectory(spec).identity
    if offline and spec.trainer:
        from hvdlaunch.launcher.prepare.trainer import inspect_trainer

        plan = make_plan(spec, run, inspected=inspect_trainer(spec))
        for unread in dict.fromkeys(problem.message for problem in plan.problems):
            click.echo(printable("warning: on this machine: " + unread), err=True)
    elif offline:
        plan = make_plan(spec, run)
    else:
        from hvdlaunch.launcher.cluster.cluster import Cluster
        from hvdlaunch.launcher.debug import DebugLog
        from hvdlaunch.launcher.job.start import plan_job

        with Cluster(DebugLog.outside_a_run(spec.debug, say)) as cluster:
            plan = plan_job(cluster, spec, run)
        findings = preflight(plan)
        # What would stop train but leaves the plan as it is shows as a warning.
        warnings = enforce(
            findings, {*spec.skip_check, *(each.check for each in findings if each.check in CHECKS)}
        )
        for warning in warnings:
            click.echo(printable("warning: " + warning), err=True)
    if as_json:
        click.echo(json.dumps(describe.as_json(plan)))
    else:
        lines = map(printable, [*describe.summary(plan), *describe.keras(plan)])
        click.echo("\n".join([*lines, "", *describe.table(plan)]))

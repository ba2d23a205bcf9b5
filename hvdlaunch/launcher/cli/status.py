"""`hvdlaunch status`"""

from __future__ import annotations

import json

import click

from hvdlaunch.launcher.attempt import noise, shares
from hvdlaunch.launcher.attempt.monitor import describe_progress
from hvdlaunch.launcher.runs.mirror import open_run
from hvdlaunch.shared.text import count, printable


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--stacks", is_flag=True, help="Show where each rank of a live job is in its Python.")
@click.argument("name", required=False, metavar="[RUN]")
def command(name: str | None, as_json: bool, stacks: bool) -> None:
    """Show how a run is doing. RUN is a name or a run's folder; the default is the latest."""
    with open_run(name) as run:
        status = run.status()
        if stacks and status["state"] == "running":
            status["stacks"] = run.stacks().strip("\n")
    if as_json:
        click.echo(json.dumps(status))
        return
    measured = status.get("time_shares")
    lines = [
        f"{status['name']}: {describe_progress(status.get('phase') or status['state'], status)}",
        f"  {count(status['size'], 'rank')}, attempt {status['attempt']}, in {status['run_dir']}",
        measured and f"  a step's time: {shares.describe(measured)}",
        "  " + noise.describe(status) if "example_worth" in status else None,
        status["report"] and "  " + status["report"],
        status["state"] == "lost" and "  Its launcher is gone, so the hosts have ended its ranks.",
        status.get("stacks"),
    ]
    click.echo(printable("\n".join(filter(None, lines))))

"""`hvdlaunch stop`"""

from __future__ import annotations

import time

import click

from hvdlaunch.launcher.runs.mirror import open_run
from hvdlaunch.shared.text import printable


@click.command("stop")
@click.argument("name", required=False, metavar="[RUN]")
def command(name: str | None) -> None:
    """Have a run save a checkpoint and stop, and wait until it has.

    RUN is a name or a run's folder; the default is the latest.
    """
    with open_run(name) as run:
        if not run.running:
            click.echo(printable(f"hvdlaunch: {run.record['name']} is not running"), err=True)
        else:
            run.request("stop")
            click.echo(printable(f"hvdlaunch: stopping {run.record['name']}"), err=True)
            while run.running:
                time.sleep(0.25)
        status = run.status()
    click.echo(
        printable(f"hvdlaunch: {status['name']}: {status['report'] or status['state']}"), err=True
    )

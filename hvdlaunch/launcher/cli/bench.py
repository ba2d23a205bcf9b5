"""`hvdlaunch bench`"""

from __future__ import annotations

import json
from typing import Any

import click

from hvdlaunch.launcher.cli.flags import JobCommand, spec_from
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job.discovery import with_present_hosts
from hvdlaunch.launcher.spec import values
from hvdlaunch.launcher.tools.bench import advice, bench

_SHARES = "".join(f"  {name:>8}" for name in ("DATA", "COMPUTE", "EXCHANGE", "SLOWEST"))


@click.command("bench", cls=JobCommand)
@click.option(
    "--seconds", metavar="N", default="10", help="Time each trial this long. [default: 10]"
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(argv: tuple[str, ...], seconds: str, as_json: bool, **flags: Any) -> None:
    """Measure throughput on 1 rank, on 1 host and on all hosts.

    COMMAND runs until its updates have been timed, and is then killed. With no COMMAND here or in
    the spec, a synthetic model is trained.
    """
    duration = values.positive(values.Value(seconds, "--seconds"))
    console = Console()
    try:
        trials = bench(with_present_hosts(spec_from(flags, argv)), duration, console)
    finally:
        console.flush()
    efficiencies = [each.per_second / each.ranks / trials[0].per_second for each in trials]
    rows = list(zip(trials, efficiencies, strict=True))
    if as_json:
        listed = [trial._asdict() | {"efficiency": efficiency} for trial, efficiency in rows]
        click.echo(json.dumps({"format": 1, "trials": listed}))
    else:
        has_shares = any(each.time_shares for each in trials)
        click.echo(
            f"HOSTS  RANKS  {trials[0].unit.upper() + '/S':>12}  EFFICIENCY" + _SHARES * has_shares
        )
        for trial, efficiency in rows:
            click.echo(
                f"{trial.hosts:5}  {trial.ranks:5}  {trial.per_second:12,.1f}  {efficiency:10.0%}"
                + "".join(f"  {share:8.0%}" for share in (trial.time_shares or {}).values())
            )
    if warning := advice(trials):
        click.echo("warning: " + warning, err=True)

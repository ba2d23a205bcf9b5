"""`hvdlaunch doctor`"""

from __future__ import annotations

import json
from typing import Any

import click

from hvdlaunch.errors import EXIT_UNAVAILABLE
from hvdlaunch.launcher.checks.finding import fold_findings
from hvdlaunch.launcher.cli.flags import (
    ENDS_AT_THE_COMMAND,
    PLACE_OPTIONS,
    say,
    spec_from,
    with_flags,
)
from hvdlaunch.launcher.debug import DebugLog
from hvdlaunch.launcher.job.discovery import with_present_hosts
from hvdlaunch.launcher.masking import masked
from hvdlaunch.launcher.spec.model import JOB_OPTIONS
from hvdlaunch.launcher.tools.doctor import examine, for_a_bug_report
from hvdlaunch.shared.text import printable

_LEVELS = {"ok": "green", "warning": "yellow", "error": "red"}
_FOR_THE_TRIAL = {
    key: JOB_OPTIONS[key]
    for key in ("ranks", "device", "controller", "hang_timeout", "skip_check", "debug")
}


@with_flags(PLACE_OPTIONS | _FOR_THE_TRIAL)
@click.command("doctor", context_settings=ENDS_AT_THE_COMMAND)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.argument("argv", nargs=-1, metavar="[--] [COMMAND]...")
def command(argv: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Examine the hosts: software, every GPU, an allreduce, and a short training on them all.

    COMMAND is not run. Its files are checked.
    """
    spec = with_present_hosts(spec_from(flags, argv))
    found, plan = examine(spec, DebugLog.outside_a_run(spec.debug, say))
    findings = list(dict.fromkeys(found))
    if as_json:
        each = [fold_findings([finding])[0]._asdict() for finding in findings]
        click.echo(json.dumps(masked({"format": 1, "findings": each, **for_a_bug_report(plan)})))
    else:
        rows = sorted(fold_findings(findings), key=lambda row: list(_LEVELS).index(row.level))
        hosts, checks = max(len(row.host) for row in rows), max(len(row.check) for row in rows)
        for row in rows:
            text = row.message + (f"\n  fix: {row.fix}" if row.fix else "")
            line = f"{row.host:{hosts}}  {row.check:{checks}}  " + text.replace(
                "\n", "\n" + " " * 7
            )
            click.echo(click.style(f"{row.level:9}", fg=_LEVELS[row.level]) + printable(line))
    return EXIT_UNAVAILABLE if any(finding.level == "error" for finding in findings) else 0

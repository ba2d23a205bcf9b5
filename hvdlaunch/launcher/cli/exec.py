"""`hvdlaunch exec`"""

from __future__ import annotations

from typing import Any

import click

from hvdlaunch.errors import EXIT_UNAVAILABLE, HostError, UsageError
from hvdlaunch.launcher.cli.flags import ENDS_AT_THE_COMMAND, PLACE_OPTIONS, spec_from, with_flags
from hvdlaunch.launcher.cluster.cluster import folded
from hvdlaunch.launcher.console import prefixed, readable
from hvdlaunch.launcher.job.discovery import with_present_hosts
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.tools.everywhere import run_everywhere
from hvdlaunch.shared.lines import Lines
from hvdlaunch.shared.text import ending, printable


@with_flags(PLACE_OPTIONS)
@click.command("exec", context_settings=ENDS_AT_THE_COMMAND)
@click.argument("argv", nargs=-1, metavar="[--] COMMAND...")
def command(argv: tuple[str, ...], **flags: Any) -> int:
    """Run COMMAND once on each host, with a job's directory, variables and Python.

    Hosts with the same output are shown together. For a line of shell, use `sh -c LINE`.
    """
    if not argv:
        raise UsageError(
            "there is no command to run", "name one, as in `hvdlaunch exec nvidia-smi`"
        )
    answers, problems = run_everywhere(with_present_hosts(spec_from(flags, argv)), argv)
    alike: dict[tuple[str, int], list[str]] = {}
    for name, answer in answers.items():
        alike.setdefault((answer.output, answer.status or 0), []).append(name)
    for (output, status), names in alike.items():
        lines = Lines(0)
        if text := lines.feed(output.encode(), 0) + lines.finish():
            click.echo(prefixed(f"[{fold(names)}] ".encode(), readable(text)), nl=False)
        if status:
            click.echo(printable(f"error: {fold(names)}: {argv[0]} {ending(status)}"), err=True)
    if problems:
        click.echo(printable(f"error: {folded(problems, HostError)}"), err=True)
        return EXIT_UNAVAILABLE
    return max(status if status >= 0 else 128 - status for _, status in alike)

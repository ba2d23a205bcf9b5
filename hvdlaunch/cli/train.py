"""`hvdlaunch train`"""

from __future__ import annotations

from typing import Any

import click

from hvdlaunch.cli.flags import ALL_OPTIONS, ENDS_AT_THE_COMMAND, given, with_flags
from hvdlaunch.errors import LaunchError
from hvdlaunch.spec.load import load_spec
from hvdlaunch.supervisor.console import Console
from hvdlaunch.supervisor.job import train


@with_flags(ALL_OPTIONS)
@click.command("train", context_settings=ENDS_AT_THE_COMMAND)
@click.argument("words", nargs=-1, metavar="[--] [COMMAND]...")
def command(words: tuple[str, ...], **flags: Any) -> int:
    """Run COMMAND once for each GPU of the hosts, as one Horovod job.

    Options end at the first word that is not one. With no COMMAND here or in the spec, the
    bundled example is trained. In COMMAND, {rank}, {size}, {lr}, {batch_size}, {data.NAME} and
    {run_dir} are filled in for each rank.
    """
    spec = load_spec(given(flags), words)
    console = Console()
    try:
        outcome = train(spec, console)
        if outcome.state == "failed":
            console.write(f"error: {LaunchError(outcome.report, outcome.fix)}")
        else:
            console.say(outcome.report)
    finally:
        console.flush()
    return outcome.status

"""`hvdlaunch train --head`: start the launcher there, and watch from here."""

from __future__ import annotations

from hvdlaunch.errors import EXIT_UNAVAILABLE, LaunchError
from hvdlaunch.launcher.cli.runs.logs import show_output
from hvdlaunch.launcher.cluster.cluster import Interrupted
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job.head import start_on_head
from hvdlaunch.launcher.runs.mirror import open_run
from hvdlaunch.launcher.spec.model import JobSpec


def train_on_head(spec: JobSpec) -> int:
    console = Console()
    try:
        folder = start_on_head(spec, console)
        console.flush()
        if spec.detach:
            return 0
        try:
            with open_run(folder) as run:
                show_output(run, None, follow=True)
                status = run.status()
        except LaunchError as error:
            error.message = "no longer watching" + (
                "" if isinstance(error, Interrupted) else ": " + error.message
            )
            error.message += f"\n  The job goes on on {spec.head}."
            error.fix = "`hvdlaunch logs -f` watches it again, and `hvdlaunch stop` ends it"
            raise
        console.say(status["report"] or f"the launcher on {spec.head} is gone")
        return EXIT_UNAVAILABLE if status["status"] is None else int(status["status"])
    finally:
        console.flush()

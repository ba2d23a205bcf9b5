"""`hvdlaunch train`"""

from __future__ import annotations

import os
from typing import Any

import click

from hvdlaunch.errors import EXIT_DRAINED, HostError, LaunchError
from hvdlaunch.launcher.attempt.events import Outcome
from hvdlaunch.launcher.cli.flags import JobCommand, spec_from
from hvdlaunch.launcher.cluster.cluster import Interrupted
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job.control import STOP_CAUSE
from hvdlaunch.launcher.job.detach import detach
from hvdlaunch.launcher.job.train import train
from hvdlaunch.launcher.schedulers.slurm import allocation, batchjob
from hvdlaunch.launcher.spec.model import JobSpec


@click.command("train", cls=JobCommand)
def command(argv: tuple[str, ...], **flags: Any) -> int:
    """Run COMMAND once for each GPU of the hosts, as one Horovod job.

    Options end at the first word that is not one. With no COMMAND here or in the spec, the
    bundled example is trained. In COMMAND, {rank}, {size}, {lr}, {batch_size}, {data.NAME} and
    {run_dir} are filled in for each rank.
    """
    if allocation.is_extra_task(os.environ):
        if os.environ["SLURM_PROCID"] == "1":
            click.echo(
                "warning: hvdlaunch needs no `srun`; only the first task runs the job", err=True
            )
        return 0
    spec = spec_from(flags, argv)
    if spec.head:
        from hvdlaunch.launcher.cli.onhead import train_on_head

        return train_on_head(spec)
    release_terminal = detach() if spec.detach else lambda console, folder: None
    console = Console()
    is_requeued = False

    parent = os.getppid()

    def on_end(outcome: Outcome) -> None:
        nonlocal is_requeued
        if outcome.state == "failed":
            console.write(f"error: {LaunchError(outcome.report, outcome.fix)}")
        else:
            console.say(outcome.report)
        is_requeued = outcome.state == "stopped" and _continue_in_slurm(spec, outcome, console)
        console.flush()

    try:
        outcome = train(spec, console, lambda folder: release_terminal(console, folder), on_end)
    except Interrupted as stop:
        outcome = Outcome("stopped", stop.status, stop.message, cause=stop.cause)
        on_end(outcome)
    finally:
        console.flush()
    if is_requeued:
        batchjob.await_requeue(parent)
    return outcome.status


def _continue_in_slurm(spec: JobSpec, outcome: Outcome, console: Console) -> bool:
    """Return whether the job was requeued."""
    if node := spec.hosts[0].slurm:
        warned = outcome.status == EXIT_DRAINED and outcome.cause != STOP_CAUSE
        try:
            return batchjob.requeue_or_resubmit(node.job, warned, spec.max_requeues, console.say)
        except HostError as error:
            console.warn(f"the job will not go on by itself: {error}")
    return False

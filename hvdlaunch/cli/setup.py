"""`hvdlaunch setup`"""

from __future__ import annotations

import os
import sys
import tempfile

import click

from hvdlaunch.errors import LaunchError
from hvdlaunch.spec import values
from hvdlaunch.spec.model import HostSpec, JobSpec
from hvdlaunch.stack.install import DEFAULT_TENSORFLOW, install
from hvdlaunch.stack.steps import Steps
from hvdlaunch.stack.target import Target
from hvdlaunch.supervisor.console import Console
from hvdlaunch.supervisor.job import train

_version = values.matching(r"\d+\.\d+(\.\d+)?", "a version", "write it as in 2.15")


@click.command("setup")
@click.option("--python", metavar="PATH", help="Set up this interpreter's environment instead.")
@click.option(
    "--tensorflow",
    metavar="VERSION",
    default=DEFAULT_TENSORFLOW,
    show_default=True,
    help="The TensorFlow to install where there is none.",
)
@click.option(
    "--mpi", is_flag=True, help="Insist on MPI, and build mpi4py against the same library."
)
def command(python: str | None, tensorflow: str, mpi: bool) -> None:
    """Give this environment TensorFlow and a Horovod built for it, and prove that they work."""
    version = _version(values.Value(tensorflow, "--tensorflow"))
    console = Console()
    try:
        steps = Steps(console.say)
        target = Target(os.path.expanduser(python or sys.executable), steps)
        console.say(f"setting up {target.python}; the log is {steps.log}")
        install(target, steps, version, mpi)
        _prove(target, console, "mpi" if mpi else "gloo")
        versions = map(target.version_of, ("tensorflow", "horovod"))
        console.say("ready: TensorFlow {}, Horovod {}".format(*versions))
    finally:
        console.flush()


def _prove(target: Target, console: Console, controller: str) -> None:
    console.say(f"trying an allreduce on 2 ranks, under {controller}")
    with tempfile.TemporaryDirectory(prefix="hvdlaunch-proof-") as folder:
        host = HostSpec(
            "localhost", 2, python=target.python, workdir=folder, env={"TF_CPP_MIN_LOG_LEVEL": "2"}
        )
        command = ("python", "-m", "hvdlaunch.runtime.proof")
        outcome = train(
            JobSpec((host,), command=command, device="cpu", controller=controller, run_dir=folder),
            console,
            quiet=True,
        )
    if outcome.status:
        raise LaunchError(
            "Horovod is installed, but does not work: " + outcome.report.partition("\n  log:")[0],
            "mend the cause above, or run `hvdlaunch setup` in a new environment",
        )

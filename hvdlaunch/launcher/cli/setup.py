"""`hvdlaunch setup`"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

import click

from hvdlaunch.errors import UsageError
from hvdlaunch.host.install.install import DEFAULT_TENSORFLOW, SetupOptions, finish, prepare
from hvdlaunch.host.install.steps import Steps
from hvdlaunch.host.install.target import Target
from hvdlaunch.launcher.cli.flags import PLACE_OPTIONS, given, with_flags
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.spec import values
from hvdlaunch.launcher.spec.load import load_spec
from hvdlaunch.launcher.spec.model import SOURCE_OPTIONS, HostSpec
from hvdlaunch.launcher.tools.requirements import pinned_tensorflow
from hvdlaunch.launcher.tools.setup import prove, provision

_version = values.matching(r"\d+\.\d+(\.\d+)?", "a version", "write it as in 2.15")
_architectures = values.matching(
    r"(\d{1,2}\.?\d(,|$))*", "a list of compute capabilities", "write it as in 80,90"
)


@with_flags(
    {key: option for key, option in PLACE_OPTIONS.items() if key not in ("gpus", "workdir")}
)
@click.command("setup")
@click.option(
    "--tensorflow",
    metavar="VERSION",
    help=f"The TensorFlow to install where there is none. [default: {DEFAULT_TENSORFLOW}]",
)
@click.option(
    "-r", "--requirements", metavar="FILE", help="Also install these packages, as pip -r would."
)
@click.option(
    "--gpu/--cpu", default=None, help="Build with CUDA and NCCL. [default: on a GPU host]"
)
@click.option("--cuda-arch", metavar="LIST", default="", help="Only these cards, as in 80,90.")
@click.option(
    "--mpi", is_flag=True, help="Insist on MPI, and build mpi4py against the same library."
)
@click.option(
    "--keras",
    type=click.Choice(["2", "3"]),
    help="The Keras that jobs in this environment get. [default: as before]",
)
def command(
    tensorflow: str | None,
    gpu: bool | None,
    cuda_arch: str,
    mpi: bool,
    keras: str | None = None,
    requirements: str | None = None,
    **flags: Any,
) -> None:
    """Install TensorFlow, build Horovod for it, and prove that they work.

    With --hosts, --hostfile or --config this sets up those hosts, and otherwise this environment.
    """
    listed = _architectures(values.Value(cuda_arch, "--cuda-arch")).replace(".", "")
    if listed and gpu is False:
        raise UsageError("--cuda-arch and --cpu contradict each other", "keep one of them")
    pinned = requirements and pinned_tensorflow(requirements)
    version = _version(values.Value(tensorflow or pinned or DEFAULT_TENSORFLOW, "--tensorflow"))
    cards = list(map(int, re.findall(r"\d+", listed)))
    options = SetupOptions(
        version, True if listed else gpu, cards, mpi, int(keras or 0), requirements
    )
    chosen = given(flags)
    console = Console()
    try:
        if chosen.keys() & SOURCE_OPTIONS.keys():
            hosts = provision(load_spec(chosen), options, console)
            prove(hosts, mpi, console)
            console.say(f"ready: {fold(host.name for host in hosts)}")
        elif chosen.keys() - {"python"}:
            raise UsageError("options for hosts are given, but no host", "add --hosts")
        else:
            _set_up_here(
                values.word(chosen["python"]) if chosen else sys.executable, options, console
            )
    finally:
        console.flush()


def _set_up_here(python: str, options: SetupOptions, console: Console) -> None:
    steps = Steps(console.say)
    target = Target(os.path.expanduser(python), steps)
    console.say(f"setting up {target.python}; the log is {steps.log}")
    finish(prepare(target, steps, options), target, steps, options)
    prove([HostSpec("localhost", python=target.python, workdir="/")], options.mpi, console)
    versions = map(target.version_of, ("tensorflow", "horovod"))
    console.say("ready: TensorFlow {}, Horovod {}".format(*versions))

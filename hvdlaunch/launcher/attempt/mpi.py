"""Form an MPI world: start mpirun or srun, and wait until every rank's stub has reported."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.cluster.cluster import Cluster, folded
from hvdlaunch.launcher.cluster.link import Lost
from hvdlaunch.launcher.plan import mpi
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.schedulers.slurm.commands import step_environment
from hvdlaunch.launcher.transport.bootstrap import quoted_lines
from hvdlaunch.launcher.transport.pipe import Pipe, ProcessPipe
from hvdlaunch.launcher.transport.srun import STEP_OPTIONS
from hvdlaunch.shared.protocol.notices import MpiHelperEnded, MpiLogin, MpiReady
from hvdlaunch.shared.protocol.orders import CloseMpiWorld, HostLaunch, RunMpiHelper
from hvdlaunch.shared.protocol.questions import OpenMpiWorld

_FORMING_SECONDS = 60
_FIX = (
    "the hosts need the same Open MPI, and must reach one another; --controller gloo needs no MPI"
)


@contextlib.contextmanager
def mpi_world(
    cluster: Cluster, plan: LaunchPlan, launches: Mapping[str, HostLaunch]
) -> Iterator[None]:
    """Put the ranks that the agents start inside this context into one MPI world."""
    scripts = cluster.ask(
        {name: OpenMpiWorld(launch) for name, launch in launches.items()}, _FORMING_SECONDS
    )
    step = None
    try:
        if mpi.through_srun(plan):
            step = ProcessPipe(
                ["srun", *STEP_OPTIONS, *mpi.srun_arguments(plan, scripts)], step_environment()
            )
        else:
            cluster.send(plan.hosts[0].name, RunMpiHelper(mpi.mpirun_command(plan, scripts)))
        _await_stubs(cluster, plan, step)
        yield
    finally:
        for name in launches:
            cluster.send(name, CloseMpiWorld())
        if step:
            _has_ended(step, 3)
            step.close()


def _await_stubs(cluster: Cluster, plan: LaunchPlan, step: Pipe | None) -> None:
    by_alias = {mpi.alias(plan, host): host.name for host in plan.hosts}
    waiting = {host.name for host in plan.hosts}
    deadline = time.monotonic() + _FORMING_SECONDS
    while waiting:
        name, message = cluster.receive_unless_signalled(time.monotonic() + 0.2)
        if isinstance(message, MpiReady):
            waiting.remove(name)
        elif isinstance(message, MpiLogin):
            cluster.send(by_alias[message.host], RunMpiHelper(["/bin/sh", "-c", message.command]))
        elif isinstance(message, Lost):
            raise folded({name: (message.reason, message.fix)}, HostError)
        elif isinstance(message, MpiHelperEnded):
            output = quoted_lines(message.output.replace("-" * 74, ""))
            raise HostError(f"{name}: Open MPI could not start{output}", _FIX)
        elif step and _has_ended(step, 0):
            raise HostError(f"`srun --mpi=pmix` failed{quoted_lines(step.stderr_tail())}", _FIX)
        elif time.monotonic() > deadline:
            raise HostError(
                f"{fold(sorted(waiting))}: MPI did not start within {_FORMING_SECONDS} s", _FIX
            )


def _has_ended(step: Pipe, seconds: float) -> bool:
    try:
        return not step.read(seconds)
    except TimeoutError:
        return False

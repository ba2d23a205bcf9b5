"""What an agent is told about the ranks that it is to start."""

from __future__ import annotations

import os
import signal

from hvdlaunch.launcher.attempt.monitor import pulse_seconds
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.plan import environment
from hvdlaunch.launcher.plan.commands import rank_commands, uses_job_interpreter
from hvdlaunch.launcher.plan.cpus import share_cpus
from hvdlaunch.launcher.plan.model import HostPlan, LaunchPlan
from hvdlaunch.shared.invocation import is_python
from hvdlaunch.shared.protocol.orders import HostLaunch, Preload, RankLaunch


def preload(cluster: Cluster, plan: LaunchPlan) -> None:
    """Have the hosts begin to import, as soon as there is a plan."""
    command = plan.spec.command
    if (uses_job_interpreter(command) or is_python(command[0])) and not plan.spec.no_preload:
        for host in plan.hosts:
            cluster.send(host.name, Preload(host_launch(plan, host)))


def host_launch(plan: LaunchPlan, host: HostPlan) -> HostLaunch:
    cpus = share_cpus(host).cpus or {}
    ranks = [
        RankLaunch(
            rank.rank,
            command,
            environment.rank_environment(plan, host, rank),
            gpu=rank.gpu.uuid if rank.gpu else None,
            cpus=cpus.get(rank.rank),
            has_terminal=rank.rank == plan.spec.debug_rank,
        )
        for rank, command in rank_commands(plan, host)
    ]
    return HostLaunch(
        ranks,
        env=environment.host_environment(plan, host, os.environ),
        defaults=environment.host_defaults(plan, host),
        unset=sorted(environment.OWNED | {"TF_CONFIG"}),
        # Slurm sends its warning to every process of a step. The agent acts on it for all.
        ignored_signals=[int(signal.SIGUSR1)] if host.spec.slurm else [],
        pulse_seconds=pulse_seconds(plan),
        launcher_timeout=plan.spec.launcher_timeout,
        grace=plan.spec.grace,
    )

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
from hvdlaunch.shared.protocol.wire import Message


def preload(cluster: Cluster, plan: LaunchPlan) -> None:
    """Have the hosts begin to import, as soon as there is a plan."""
    if uses_job_interpreter(plan.spec.command) and not plan.spec.no_preload:
        for host in plan.hosts:
            cluster.send(host.name, start_order(plan, host) | {"type": "preload"})


def start_order(plan: LaunchPlan, host: HostPlan) -> Message:
    cpus = share_cpus(host).cpus or {}
    ranks = [
        {
            "rank": rank.rank,
            "command": command,
            "gpu": rank.gpu and rank.gpu.uuid,
            "cpus": cpus.get(rank.rank),
            "env": environment.rank_environment(plan, host, rank),
        }
        for rank, command in rank_commands(plan, host)
    ]
    return {
        "type": "start",
        "ranks": ranks,
        "pulse_seconds": pulse_seconds(plan),
        "defaults": environment.host_defaults(plan, host),
        # Slurm sends its warning to every process of a step. The agent acts on it for all.
        "ignored": [int(signal.SIGUSR1)] if host.spec.slurm else [],
        "unset": sorted(environment.OWNED | {"TF_CONFIG"}),
        "env": environment.host_environment(plan, host, os.environ),
    }

"""Run a command once on each host. A host that fails does not hold up the others."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hvdlaunch.launcher.cluster.cluster import Cluster, Problems
from hvdlaunch.launcher.plan.commands import uses_job_interpreter
from hvdlaunch.launcher.plan.environment import forwarded
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from hvdlaunch.launcher.transport.bootstrap import workdir_of
from hvdlaunch.shared.protocol.questions import CommandResult, RunCommand


def run_everywhere(spec: JobSpec, argv: Sequence[str]) -> tuple[dict[str, CommandResult], Problems]:
    with Cluster() as cluster:
        problems = cluster.try_to_connect(spec.hosts, spec.connect_timeout)
        questions = {h.name: _question(h, argv) for h in spec.hosts if h.name not in problems}
        return cluster.ask(questions), problems


def _question(host: HostSpec, argv: Sequence[str]) -> RunCommand:
    env = forwarded(os.environ) | host.env
    if host.gpus.indices and not host.slurm:
        shown = ",".join(map(str, host.gpus.indices))
        env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": shown} | env
    is_python = uses_job_interpreter(argv)
    arguments = argv[1:] if is_python and not argv[0].endswith(".py") else argv
    return RunCommand(arguments, is_python, workdir_of(host), bool(host.workdir), env)

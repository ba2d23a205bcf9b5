"""Each rank must have a GPU to itself, and a CPU to feed it."""

from __future__ import annotations

from collections.abc import Iterator

from hvdlaunch.checks.finding import Finding
from hvdlaunch.plan.model import LaunchPlan


def check_gpus(plan: LaunchPlan) -> Iterator[Finding]:
    owners: dict[tuple[str, str], str] = {}
    for host in plan.hosts:
        gpus = [rank.gpu for rank in host.ranks if rank.gpu]
        twins = {owners.setdefault((host.facts.network_id, gpu.uuid), host.name) for gpu in gpus}
        for twin in sorted(twins - {host.name}):
            yield Finding(
                host.name,
                "same-machine",
                "error",
                f"it is the same machine as {twin}, so two ranks would share a GPU",
                "list the machine once",
            )
        if gpus and host.facts.gpu_problem:
            yield Finding(host.name, "driver", "warning", host.facts.gpu_problem)
        node = host.spec.slurm
        if node and node.cpus < len(gpus):
            message = f"Slurm granted fewer CPUs ({node.cpus}) than GPUs, which will wait for data"
            yield Finding(host.name, "cpus", "warning", message, "ask for --cpus-per-gpu=4 or so")

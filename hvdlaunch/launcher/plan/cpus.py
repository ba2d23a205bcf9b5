"""Divide a host's CPUs among its ranks."""

from __future__ import annotations

from typing import NamedTuple

from hvdlaunch.launcher.plan.model import HostPlan


class Share(NamedTuple):
    threads: int | None = None
    """The threads of each rank. None leaves it to the libraries."""
    cpus: dict[int, list[int]] | None = None
    """The CPUs of each rank. None leaves it to the kernel."""


def share_cpus(host: HostPlan) -> Share:
    ranks, cores = host.ranks, host.facts.cores
    total = sum(map(len, cores))
    if node := host.spec.slurm:
        threads = max(1, node.cpus // len(ranks))
        if total > node.cpus:  # Slurm does not confine the job, so other jobs use the same CPUs.
            return Share(threads)
    elif len(ranks) == 1 or not total or 0 < len(host.gpus) < len(host.facts.gpus):
        return Share()
    else:
        threads = max(1, total // len(ranks))
    if not 1 < len(ranks) <= len(cores):
        return Share(threads)

    neighbours: dict[tuple[int, ...], list[int]] = {}
    for rank in ranks:
        neighbours.setdefault(tuple(rank.gpu.near_cpus if rank.gpu else ()), []).append(rank.rank)
    pools = [
        (members, [core for core in cores if core[0] in near])
        for near, members in neighbours.items()
    ]
    # Ignore NUMA locality if it is unknown, or if it would cost a rank half of its share.
    fair = len(cores) / len(ranks)
    if any(len(own) < len(members) * max(1, fair / 2 + 0.01) for members, own in pools):
        pools = [([rank.rank for rank in ranks], list(cores))]
    cpus = {}
    for members, own in pools:
        for place, member in enumerate(members):
            part = own[len(own) * place // len(members) : len(own) * (place + 1) // len(members)]
            cpus[member] = sorted(cpu for core in part for cpu in core)
    return Share(threads if host.spec.slurm else min(map(len, cpus.values())), cpus)

"""Shared memory, disk and descriptors."""

from __future__ import annotations

from collections.abc import Iterator

from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.plan.model import LaunchPlan

_SHM_PER_RANK = 128_000_000
_DISK_FOR_CHECKPOINTS = 1_000_000_000


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def check_resources(plan: LaunchPlan) -> Iterator[Finding]:
    for host in plan.hosts:
        facts, ranks = host.facts, len(host.ranks)
        needed = _SHM_PER_RANK * ranks
        if len(host.gpus) > 1 and facts.shm_bytes is not None and facts.shm_bytes < needed:
            message = f"/dev/shm has {_megabytes(facts.shm_bytes)} free, and NCCL needs about "
            message += f"{_megabytes(needed)} for {ranks} ranks"
            yield Finding(
                host.name, "shm", "warning", message, "enlarge it; for Docker, add --ipc host"
            )

        shards = sum(size or 0 for size in facts.file_sizes.values()) * ranks // plan.size
        if facts.disk_bytes is not None and facts.disk_bytes < shards + _DISK_FOR_CHECKPOINTS:
            fatal = facts.disk_bytes < shards
            need = (
                f"the shards need {_megabytes(shards)}"
                if fatal
                else "logs and checkpoints should have 1,000 MB"
            )
            message = (
                f"the disk of the run's folder has {_megabytes(facts.disk_bytes)} free, and {need}"
            )
            yield Finding(
                host.name,
                "disk",
                "error" if fatal else "warning",
                message,
                "free some, or set --run-dir",
            )

        needed = 2 * plan.size + 4 * ranks + 100  # Gloo holds two sockets for each other rank.
        if facts.descriptors and facts.descriptors < needed:
            message = (
                f"a process may open {facts.descriptors} files, and {plan.size} ranks need {needed}"
            )
            fix = "raise the hard `nofile` limit in /etc/security/limits.conf"
            yield Finding(host.name, "descriptors", "error", message, fix)

"""Describe a plan as text, as a table and as JSON."""

from __future__ import annotations

import shlex
from typing import Any

from hvdlaunch.launcher.plan.commands import rank_commands
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.shared.text import count, printable

PLAN_FORMAT = 1


def summary(plan: LaunchPlan) -> list[str]:
    """Return the choices made for the user, where the ranks run, and the arithmetic."""
    kind = {"gpu": "GPU rank", "cpu": "CPU rank"}.get(plan.device, "rank")
    hosts_by_layout: dict[tuple[int, str | None], list[str]] = {}
    for host in plan.hosts:
        via = host.interface if len(plan.hosts) > 1 else None
        hosts_by_layout.setdefault((len(host.ranks), via), []).append(host.name)
    places = [
        f"{fold(names)}:{ranks}" + (f" via {via}" if via else "")
        for (ranks, via), names in hosts_by_layout.items()
    ]
    lines = [*plan.notes, f"{count(plan.size, kind)}: " + "; ".join(places)]
    if plan.scaling.batch.per_rank or plan.base_lr or plan.spec.accumulate:
        lines.append(plan.scaling.batch.describe())
    if plan.base_lr:
        lines.append(plan.scaling.describe(plan.base_lr, plan.spec.warmup_epochs))
    return lines


def keras(plan: LaunchPlan) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for host in plan.hosts:
        if host.keras:
            hosts.setdefault(host.describe_keras(), []).append(host.name)
    return [f"{version} on {fold(names)}" for version, names in hosts.items()]


def table(plan: LaunchPlan) -> list[str]:
    rows = [("RANK", "HOST", "LOCAL", "CROSS", "DEVICE", "COMMAND")]
    for host in plan.hosts:
        for rank, command in rank_commands(plan, host):
            device = {"cpu": "CPU", "gpu": "GPU"}.get(plan.device, "?")
            rows.append(
                (
                    str(rank.rank),
                    host.name,
                    f"{rank.local_rank}/{rank.local_size}",
                    f"{rank.cross_rank}/{rank.cross_size}",
                    f"GPU {rank.gpu.index} ({rank.gpu.name})" if rank.gpu else device,
                    shlex.join(command).replace("\n", r"\n"),
                )
            )
    widths = [max(len(row[column]) for row in rows) for column in range(5)] + [0]
    return [printable("  ".join(map(str.ljust, row, widths))) for row in rows]


def as_json(plan: LaunchPlan) -> dict[str, Any]:
    batch, is_known = plan.scaling.batch, plan.scaling.rule != "auto"
    return {
        "format": PLAN_FORMAT,
        "size": plan.size,
        "device": plan.device,
        "batch_size": batch.per_rank,
        "accumulate": batch.accumulate,
        "global_batch_size": batch.effective,
        "base_batch_size": plan.scaling.base_batch,
        "base_lr": plan.base_lr,
        "lr": plan.lr if is_known else None,
        "lr_scaling": plan.scaling.rule,
        "lr_factor": plan.scaling.factor if is_known else None,
        "warmup_epochs": plan.spec.warmup_epochs,
        "hosts": [
            {
                "name": host.name,
                "ranks": len(host.ranks),
                "interface": host.interface,
                "python": host.facts.python,
                "keras": host.keras,
                "workdir": host.facts.workdir,
                "run_dir": host.run_dir,
            }
            for host in plan.hosts
        ],
        "ranks": [
            {
                **rank._asdict(),
                "gpu": rank.gpu
                and {"index": rank.gpu.index, "uuid": rank.gpu.uuid, "name": rank.gpu.name},
                "command": command,
            }
            for host in plan.hosts
            for rank, command in rank_commands(plan, host)
        ],
    }

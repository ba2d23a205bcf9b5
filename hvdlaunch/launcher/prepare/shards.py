"""Have each host write its ranks' shards, and compare what they read."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.model import HostPlan, LaunchPlan
from hvdlaunch.launcher.plan.placeholders import rank_values
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.shared.protocol.questions import (
    CompareFiles,
    ManifestToShard,
    ShardFile,
    ShardSummary,
    WriteShards,
)
from hvdlaunch.shared.text import count


def stage_shards(cluster: Cluster, plan: LaunchPlan, console: Console) -> dict[str, str | None]:
    """Have the hosts write the shards, and return each manifest's checksum."""
    paths = plan.spec.data | plan.spec.eval_data
    if not paths:
        return {}
    reports = cluster.ask({host.name: _question(plan, host, paths) for host in plan.hosts})
    checksums = {}
    for name, path in paths.items():
        report = _agreed(path, {host: own[name] for host, own in reports.items()})
        checksums[name] = report.sha256
        message = f"{path}: {count(report.rows, 'row')}, "
        if name in plan.spec.data:
            message += f"{report.most:,} for each rank"
        else:
            message += "each on exactly one rank"
        message += f", balanced by {report.balanced_by}" if report.balanced_by else ""
        message += f"; {count(report.repeated, 'row')} repeated" if report.repeated else ""
        console.say("; ".join([message, *report.notes]))
    return checksums


def _question(plan: LaunchPlan, host: HostPlan, paths: Mapping[str, str]) -> WriteShards:
    values = {rank.rank: rank_values(plan, host, rank) for rank in host.ranks}
    manifests = [
        ManifestToShard(
            name,
            path,
            training=name in plan.spec.data,
            shards=[ShardFile(rank, own["data." + name]) for rank, own in values.items()],
        )
        for name, path in paths.items()
    ]
    return WriteShards(plan.size, manifests)


def _agreed(path: str, reports: Mapping[str, ShardSummary]) -> ShardSummary:
    copies: dict[tuple[int, str], list[str]] = {}
    for host, report in reports.items():
        copies.setdefault((report.rows, report.sha256 or ""), []).append(host)
    if len(copies) > 1:
        listing = "".join(
            f"\n  {fold(hosts)}: {count(rows, 'row')}, SHA-256 {digest[:12]}"
            for (rows, digest), hosts in copies.items()
        )
        raise HostError(
            f"the hosts' copies of {path} differ, so their shards would overlap{listing}",
            "copy the same file to every host",
        )
    return next(iter(reports.values()))


def leave_a_mark(cluster: Cluster, plan: LaunchPlan, mark: bytes) -> None:
    """Write it in the run's folder on the first host."""
    first, file = plan.hosts[0], transfer.Upload(RunPaths().disk_mark, 0o600, lambda: mark)
    transfer.upload(cluster, {first.name: first.run_dir}, [file])


def sees_the_mark(cluster: Cluster, plan: LaunchPlan, mark: bytes) -> bool:
    """Tell whether the first host shares its disk with the one that has the mark."""
    first, checksums = plan.hosts[0], {RunPaths().disk_mark: hashlib.sha256(mark).hexdigest()}
    return not cluster.ask({first.name: CompareFiles(first.run_dir, checksums)})[first.name]

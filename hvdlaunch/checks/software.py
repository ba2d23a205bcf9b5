"""The job's interpreter must have what the job needs."""

from __future__ import annotations

from collections.abc import Iterator

from hvdlaunch.checks.finding import Finding
from hvdlaunch.plan.model import LaunchPlan


def check_software(plan: LaunchPlan) -> Iterator[Finding]:
    if plan.spec.command:
        return
    for host in plan.hosts:
        missing = [
            name for name in ("TensorFlow", "Horovod") if name.lower() not in host.facts.packages
        ]
        if missing:
            yield Finding(
                host.name,
                "software",
                "error",
                f"{host.facts.python} has no {' and no '.join(missing)}",
                "run `hvdlaunch setup` on HOSTS, or choose another interpreter with --python",
            )

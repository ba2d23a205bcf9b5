"""The result of a check."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hvdlaunch.launcher.ranges import fold


class Finding(NamedTuple):
    host: str
    check: str
    """The name that --skip-check takes."""
    level: str
    """ok, warning or error."""
    message: str
    fix: str | None = None
    """HOSTS in it stands for the hosts that the finding is about."""


def fold_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merge findings that are equal on several hosts."""
    hosts: dict[Finding, list[str]] = {}
    for finding in findings:
        hosts.setdefault(finding._replace(host=""), []).append(finding.host)
    return [
        finding._replace(
            host=fold(names), fix=finding.fix and finding.fix.replace("HOSTS", fold(names))
        )
        for finding, names in hosts.items()
    ]

"""The checks that run before every job, and what their findings mean for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from hvdlaunch.checks.files import check_files
from hvdlaunch.checks.finding import Finding, fold_findings
from hvdlaunch.checks.gpus import check_gpus
from hvdlaunch.checks.mpi import check_mpi
from hvdlaunch.checks.software import check_software
from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.plan.model import LaunchPlan
from hvdlaunch.text import suggestion

CHECKS = (
    "workdir",
    "program",
    "files",
    "software",
    "same-machine",
    "driver",
    "cpus",
    "mpi",
    "options",
)


def preflight(plan: LaunchPlan) -> list[Finding]:
    return [*check_files(plan), *check_software(plan), *check_gpus(plan), *check_mpi(plan)]


def enforce(findings: Iterable[Finding], skipped: Collection[str]) -> list[str]:
    """Raise all the errors at once. Returns the warnings, which skipped errors have become."""
    for name in set(skipped).difference(CHECKS):
        raise UsageError(
            f"--skip-check: there is no check named `{name}`", suggestion(name, CHECKS)
        )
    errors, warnings = [], []
    for finding in fold_findings(findings):
        problem = HostError(f"{finding.host}: {finding.message} [{finding.check}]", finding.fix)
        if finding.level == "error" and finding.check not in skipped:
            errors.append(problem)
        elif finding.level != "ok":
            warnings.append(str(problem))
    if errors:
        raise HostError.combining(errors)
    return warnings

"""What --controller mpi needs."""

from __future__ import annotations

from collections.abc import Iterator

from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.plan.mpi import through_srun

_OR_GLOO = ", or use --controller gloo"


def check_mpi(plan: LaunchPlan) -> Iterator[Finding]:
    if plan.spec.controller != "mpi":
        return
    first = plan.hosts[0]
    for host in plan.hosts:
        facts = host.facts
        problems = []
        if "horovod" in facts.packages and not facts.packages["horovod"].build["mpi"]:
            problems.append(
                ("its Horovod was built without MPI", "run `hvdlaunch setup --mpi` there")
            )
        if not facts.open_mpi:
            problems.append(
                ("Open MPI is not on its PATH", "install it or load it with --activate")
            )
        elif through_srun(plan) and not facts.mpi_has_pmix:
            problems.append(
                (
                    f"its Open MPI {facts.open_mpi} has no PMIx, which srun needs",
                    "load one that has",
                )
            )
        elif (
            first.facts.open_mpi
            and facts.open_mpi.split(".")[:2] != first.facts.open_mpi.split(".")[:2]
        ):
            message = (
                f"it has Open MPI {facts.open_mpi}, and {first.name} has {first.facts.open_mpi}"
            )
            problems.append((message, "use one version everywhere"))
        if through_srun(plan) and not facts.slurm_has_pmix:
            problems.append(("`srun --mpi=list` shows no pmix", "ask for Slurm's PMIx plugin"))
        for message, fix in problems:
            yield Finding(host.name, "mpi", "error", message, fix + _OR_GLOO)

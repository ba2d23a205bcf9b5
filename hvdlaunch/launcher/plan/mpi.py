"""The commands that start the stubs of an MPI world. See `hvdlaunch.host.mpi.world`."""

from __future__ import annotations

from collections.abc import Mapping

from hvdlaunch.launcher.plan.model import HostPlan, LaunchPlan


def through_srun(plan: LaunchPlan) -> bool:
    return all(host.spec.slurm for host in plan.hosts)


def alias(plan: LaunchPlan, host: HostPlan) -> str:
    """Return mpirun's name for a host. mpirun runs on the first, and never resolves the others."""
    return "localhost" if host is plan.hosts[0] else f"hvdlaunch-host-{host.ranks[0].rank}"


def _stubs(plan: LaunchPlan, scripts: Mapping[str, str], rank_variable: str) -> list[str]:
    """Return a command in which each task picks its own host's script from a list by rank."""
    pick = f'shift "${rank_variable}"; exec /bin/sh "$1" "${rank_variable}"'
    return ["/bin/sh", "-c", pick, "stub", *(scripts[rank.host] for rank in plan.ranks)]


def mpirun_command(plan: LaunchPlan, scripts: Mapping[str, str]) -> list[str]:
    networks = {
        interface.network
        for host in plan.hosts
        for interface in host.facts.interfaces
        if interface.name == host.interface
    }
    is_5 = int((plan.hosts[0].facts.open_mpi or "4").partition(".")[0]) >= 5
    launcher = "ssh" if is_5 else "rsh"
    settings = {
        "plm": launcher,
        "ras": "^slurm",
        f"plm_{launcher}_agent": f"/bin/sh {scripts[plan.hosts[0].name]} rsh",
        f"plm_{launcher}_no_tree_spawn": "1",
        f"plm_{launcher}_num_concurrent": str(len(plan.hosts)),
        "prte_do_not_resolve" if is_5 else "opal_if_do_not_resolve": "1",
    }
    if not is_5 or any(host.interface != "lo" for host in plan.hosts):  # 5 refuses loopback here.
        settings["oob_tcp_if_include"] = ",".join(sorted(networks))
    theirs = plan.spec.mpi_args
    named = {argument.lstrip("-") for argument in theirs}  # mpirun refuses a repetition
    placing = {"bind-to": "none", "map-by": "slot"}
    return [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--leave-session-attached"),
        *(
            argument
            for name in sorted(placing.keys() - named)
            for argument in ("--" + name, placing[name])
        ),
        *("--wdir", "/", "-np", str(plan.size)),
        *("--host", ",".join(f"{alias(plan, host)}:{len(host.ranks)}" for host in plan.hosts)),
        *(
            argument
            for name in sorted(settings.keys() - named)
            for argument in ("--prtemca" if is_5 else "--mca", name, settings[name])
        ),
        *theirs,
        *_stubs(plan, scripts, "OMPI_COMM_WORLD_RANK"),
    ]


def srun_arguments(plan: LaunchPlan, scripts: Mapping[str, str]) -> list[str]:
    node = plan.hosts[0].spec.slurm
    assert node
    return [
        *(f"--jobid={node.job}", "--mpi=pmix", "--overcommit", "--gres=none", "--chdir=/"),
        *("--distribution=arbitrary", "--nodelist=" + ",".join(rank.host for rank in plan.ranks)),
        *(f"--ntasks={plan.size}", "--input=none", "--job-name=hvdlaunch-mpi"),
        *_stubs(plan, scripts, "SLURM_PROCID"),
    ]

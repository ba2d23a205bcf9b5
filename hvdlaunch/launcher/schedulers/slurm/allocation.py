"""The nodes, GPUs and CPUs that Slurm has granted to the job that the launcher runs in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.launcher import ranges
from hvdlaunch.launcher.schedulers.slurm import commands
from hvdlaunch.launcher.spec.model import SlurmNode

_SHARE = re.compile(r"(?:^|,)((?:shard|mps)(?::[^:,(]+)?:[0-9]+)(?:\(IDX:([0-9]+))?")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch script and salloc's shell have step numbers above it.


def job_id(environ: Mapping[str, str]) -> str | None:
    """Return the Slurm job's ID. An SSH shell in a job has the ID but no nodes, and gets None."""
    return environ.get("SLURM_JOB_ID") if environ.get("SLURM_JOB_NODELIST") else None


def is_extra_task(environ: Mapping[str, str]) -> bool:
    """Return whether `srun hvdlaunch` has started this launcher beside a first one."""
    step = environ.get("SLURM_STEP_ID", "")
    in_step = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    return in_step and environ.get("SLURM_PROCID", "0") != "0"


def repeated_counts(text: str) -> list[int]:
    """Expand Slurm's counts: `2(x3),1` gives 2, 2, 2 and 1."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", item)
        if not match:
            raise UsageError(f"cannot read Slurm's counts {text[:100]!r}", "give --hosts instead")
        ranges.check_count(len(counts) + int(match[2] or 1))
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def granted_gpus(description: str) -> dict[str, int]:
    """Return each node's number of GPUs. Slurm's variables describe only the first node."""
    found = {}
    for nodes, resources in re.findall(r"^ +Nodes=(\S+) .*GRES=(.*)$", description, re.MULTILINE):
        gpus = re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:([0-9]+)(?=[(,]|$)", resources.strip())
        found.update(dict.fromkeys(ranges.expand_list(nodes), sum(map(int, gpus))))
    return found


def granted_shares(description: str) -> dict[str, tuple[str, str]]:
    """Return each node's part of a GPU, and the index of that GPU."""
    found = {}
    for nodes, resources in re.findall(r"^ +Nodes=(\S+) .*GRES=(.*)$", description, re.MULTILINE):
        if share := _SHARE.search(resources):
            found.update(dict.fromkeys(ranges.expand_list(nodes), (share[1], share[2] or "")))
    return found


def _without_gpu_resources(nodelist: str) -> set[str]:
    """Return the nodes on which Slurm knows of no GPU. A site may keep that to itself."""
    try:
        listing = commands.run("sinfo", "--all", "-Nh", "-n", nodelist, "-o", "%N %G")
    except HostError:
        return set()
    rows = (line.partition(" ") for line in listing.splitlines())
    return {name for name, _, resources in rows if "gpu" not in resources}


def allocated_nodes(environ: Mapping[str, str], named: Sequence[str] = ()) -> dict[str, SlurmNode]:
    """Return the Slurm job's nodes, or none if the user has `named` only other hosts."""
    if int(environ.get("SLURM_HET_SIZE", "1")) > 1 and not named:
        raise UsageError(
            "this is a heterogeneous Slurm job, which hvdlaunch cannot span",
            "ask for all nodes in one component; they may still differ in their numbers of GPUs",
        )
    job = job_id(environ)
    if job is None:
        return {}
    names = ranges.expand_list(environ["SLURM_JOB_NODELIST"])
    if named and not set(named) & set(names):
        return {}
    try:
        description = commands.describe_job(job)
    except HostError as error:
        raise HostError(
            f"cannot look up Slurm job {job}: {error.message}",
            "to train on this machine without Slurm, add --hosts localhost",
        ) from None
    gpus, shares = granted_gpus(description), granted_shares(description)
    gpus |= {name: 1 for name in shares if not gpus.get(name)}
    is_granted = all(map(gpus.get, names))
    unmanaged = set() if is_granted else _without_gpu_resources(environ["SLURM_JOB_NODELIST"])
    cpus = repeated_counts(environ.get("SLURM_JOB_CPUS_PER_NODE", f"1(x{len(names)})"))
    # Where no tasks were asked for, Slurm counts one for each CPU. We take one for each node.
    asked = "SLURM_NTASKS" in environ or "SLURM_NTASKS_PER_NODE" in environ
    tasks = repeated_counts(environ.get("SLURM_TASKS_PER_NODE", "1")) if asked else []
    if len(tasks) != len(names):  # as also in a step on only some of the nodes
        tasks = [1] * len(names)
    return {
        name: SlurmNode(
            job,
            cpus[min(index, len(cpus) - 1)],
            tasks[index],
            gpus.get(name, 0),
            *shares.get(name, ("", "")),
            name not in unmanaged,
        )
        for index, name in enumerate(names)
    }

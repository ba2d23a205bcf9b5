"""Decide how many ranks each host runs, and on which GPUs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.launcher.plan.model import Problem
from hvdlaunch.launcher.ranges import fold, fold_numbers
from hvdlaunch.launcher.spec.model import MAX_RANKS_PER_HOST, HostSpec, JobSpec
from hvdlaunch.shared.protocol.facts import Gpu, HostFacts
from hvdlaunch.shared.text import count

Slots = list[Gpu | None]
_DISPLAY_MIB = 4096


class Devices(NamedTuple):
    kind: str
    slots: dict[str, Slots]
    """For each host that runs any rank, the GPU of each."""
    note: str | None = None
    problems: tuple[Problem, ...] = ()


def stated_ranks(host: HostSpec) -> int | None:
    """Return the host's ranks, where they are known without asking it."""
    return host.ranks or host.gpus.number or len(host.gpus.indices or ()) or None


def hosts_needed(spec: JobSpec) -> tuple[HostSpec, ...]:
    """Return the hosts without those that --ranks is sure to leave idle, which need not be up."""
    total = 0
    for index, host in enumerate(spec.hosts):
        total += stated_ranks(host) or 0
        if spec.ranks and total >= spec.ranks:
            return spec.hosts[: index + 1]
    return spec.hosts


def choose_devices(spec: JobSpec, facts: Mapping[str, HostFacts] | None) -> Devices:
    devices = _choose_devices(spec, facts)
    if spec.max_ranks and sum(map(len, devices.slots.values())) > spec.max_ranks:
        return _choose_devices(dataclasses.replace(spec, ranks=spec.max_ranks), facts)
    return devices


def _choose_devices(spec: JobSpec, facts: Mapping[str, HostFacts] | None) -> Devices:
    hosts = [host for host in spec.hosts if facts is None or host.name in facts]
    if facts is None:
        return _offline(spec, hosts)
    wanted = spec.device == "gpu" or any(any(host.gpus) for host in hosts)
    found = any(
        host.slurm.gpus
        if host.slurm and host.slurm.manages_gpus
        else facts[host.name].nvidia_hardware
        for host in hosts
    )
    if spec.device != "cpu" and (wanted or found):
        return _gpu_devices(spec.ranks, hosts, facts)
    node = hosts[0].slurm
    note = "Slurm granted no GPU" if node and node.manages_gpus else "no host has an NVIDIA GPU"
    note += ", so the ranks run on the CPU"
    slots = _first(spec.ranks, _cpu_slots(spec.ranks, hosts))
    return Devices("cpu", slots, note if spec.device == "auto" else None)


def _offline(spec: JobSpec, hosts: Sequence[HostSpec]) -> Devices:
    hosts = hosts_needed(spec)
    unknown = [host.name for host in hosts if not stated_ranks(host)]
    if unknown and not (len(hosts) == 1 and spec.ranks):
        raise UsageError(
            f"--offline cannot count the GPUs of {fold(unknown)}",
            f"give each host its ranks, as in --hosts {unknown[0]}:4",
        )
    return Devices(spec.device, _first(spec.ranks, _cpu_slots(spec.ranks, hosts)))


def _cpu_slots(total: int | None, hosts: Sequence[HostSpec]) -> dict[str, Slots]:
    """Return each host's CPU slots.

    Hosts without a count follow Slurm's tasks, share what --ranks leaves, or run one rank.
    """
    tasks = {host.name: host.slurm.tasks for host in hosts if host.slurm}
    tasks = tasks if sum(tasks.values()) >= (total or 0) else {}
    stated = {host.name: stated_ranks(host) or tasks.get(host.name) for host in hosts}
    open_hosts = [name for name, ranks in stated.items() if not ranks]
    left = (total or 0) - sum(ranks or 0 for ranks in stated.values())
    for index, name in enumerate(open_hosts):
        stated[name] = min(MAX_RANKS_PER_HOST, max(1, len(range(index, left, len(open_hosts)))))
    return {name: [None] * (ranks or 0) for name, ranks in stated.items()}


def _first(total: int | None, slots: dict[str, Slots]) -> dict[str, Slots]:
    if total is None:
        return slots
    kept = {}
    left = total
    for name, own in slots.items():
        if left:
            kept[name] = _free_first(own, left)
            left -= len(kept[name])
    if left:
        raise UsageError(
            f"--ranks is {total}, but the hosts have {count(total - left, 'slot')}",
            f"use --ranks {total - left} or fewer, or add hosts",
        )
    return kept


def _gpu_devices(
    total: int | None, hosts: Sequence[HostSpec], facts: Mapping[str, HostFacts]
) -> Devices:
    """Assign the GPUs. A host that lacks them stays in the plan, so that its other checks run."""
    slots: dict[str, Slots] = {}
    problems = []
    for host in hosts:
        try:
            slots[host.name] = _gpus_of(host, facts[host.name])
        except HostError as error:
            slots[host.name] = [None] * (stated_ranks(host) or 1)
            problems.append(Problem(host.name, "gpus", error.message, error.fix or ""))
    if not problems or (total or 0) <= sum(map(len, slots.values())):
        slots = _first(total, slots)
    left_out = {
        f"GPU {gpu.index} ({gpu.name})"
        for name, own in slots.items()
        for gpu in _for_display(visible_gpus(facts[name]))
        if gpu not in own
    }
    note = f"{', '.join(sorted(left_out))} seems to be for a display, so only --gpus would use it"
    return Devices(
        "gpu", slots, note if left_out else None, tuple(e for e in problems if e.host in slots)
    )


def _for_display(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the small cards that stand beside far larger ones."""
    largest = max((gpu.memory_mib or 0 for gpu in gpus), default=0)
    found = [
        gpu
        for gpu in gpus
        if "Display" in gpu.name or 0 < (gpu.memory_mib or 0) <= min(_DISPLAY_MIB, largest / 3)
    ]
    return found if len(found) < len(gpus) else []


def _why_none(host: HostSpec, facts: HostFacts) -> HostError:
    on_cpus = ", or train on CPUs with --device cpu"
    problem = facts.gpu_problem or ""
    if facts.in_container and facts.nvidia_hardware and not facts.has_nvidia_smi:
        return HostError(
            "the machine has GPUs, but this container was started without them",
            "add `--gpus all` to docker run, or `--nv` to apptainer" + on_cpus,
        )
    if not problem:
        problem = "it has no NVIDIA hardware"
        if facts.nvidia_hardware:
            problem = "it has an NVIDIA card, but no nvidia-smi on its PATH"
    fix = "leave the host out, fix its driver"
    if "mismatch" in problem:
        fix = "its driver was upgraded while in use: reboot it, leave it out"
    elif "did not answer" in problem:
        fix = (
            "if it is only slow, turn on persistence mode with `nvidia-smi -pm 1`, or wait for it "
            "with --skip-check nvidia-smi. If `dmesg | grep Xid` shows a GPU that has hung, reboot "
            "the host, leave it out"
        )
    return HostError("no working GPU: " + problem, fix + on_cpus)


def visible_gpus(facts: HostFacts) -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES leaves, and never more than Slurm granted."""
    visible = _listed(facts, facts.visible_devices)
    return [gpu for gpu in visible if gpu in granted_gpus(facts)]


def granted_gpus(facts: HostFacts) -> list[Gpu]:
    return _listed(facts, facts.granted_devices)


def _listed(facts: HostFacts, devices: str | None) -> list[Gpu]:
    """Return the GPUs that `devices` lists. As in CUDA, a bad entry ends the list."""
    if devices is None:
        return list(facts.gpus)
    visible: list[Gpu] = []
    for entry in map(str.strip, devices.split(",")):
        named = [
            gpu
            for gpu in facts.gpus
            if entry == str(gpu.index) or (len(entry) > 4 and gpu.uuid.startswith(entry))
        ]
        if len({gpu.index for gpu in named}) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _gpus_of(host: HostSpec, facts: HostFacts) -> Slots:
    if host.slurm and host.slurm.manages_gpus and not host.slurm.gpus:
        raise HostError("Slurm granted no GPU there", "ask for GPUs, as with --gpus-per-node")
    if not facts.gpus:
        raise _why_none(host, facts)
    is_confined = host.slurm and host.slurm.share and len(facts.gpus) == 1  # and so renumbered
    gpus = list(facts.gpus) if is_confined else visible_gpus(facts)
    limit = ""
    if len(gpus) < len(facts.gpus):
        limit = f" within CUDA_VISIBLE_DEVICES={facts.visible_devices}"
        limit += f" and Slurm's grant of {facts.granted_devices}" * bool(facts.granted_devices)
    if not gpus:
        raise HostError("no GPU" + limit, "unset that variable, or train on CPUs with --device cpu")
    if not host.gpus.indices:
        gpus = [gpu for gpu in gpus if gpu not in _for_display(gpus)]
    if host.gpus.indices:
        by_index = {gpu.index for gpu in gpus}
        if absent := [str(index) for index in host.gpus.indices if index not in by_index]:
            raise HostError(
                f"no GPU {fold_numbers(absent)}{limit}",
                f"choose --gpus from {fold_numbers(map(str, by_index))}",
            )
        gpus = [gpu for index in host.gpus.indices for gpu in gpus if gpu.index == index]
        limit = " chosen by --gpus"
    elif host.gpus.free:
        gpus, limit = [gpu for gpu in gpus if not gpu.is_busy], " free" + limit
        if not gpus:
            raise HostError("every GPU is in use", "wait for one, or leave out --gpus free")
    ranks = host.ranks or host.gpus.number or len(gpus)
    available = min(len(gpus), host.gpus.number or len(gpus))
    if ranks > available:
        raise HostError(
            f"{count(ranks, 'rank')}, but only {count(available, 'GPU')}{limit}",
            f"each rank needs its own GPU: ask for {available}, or give no count",
        )
    return _free_first([*gpus], ranks)


def _free_first(slots: Slots, wanted: int) -> Slots:
    """Return `wanted` slots in their order, skipping busy GPUs where there is a choice."""
    busy = [bool(gpu and gpu.is_busy) for gpu in slots]
    return [slots[i] for i in sorted(sorted(range(len(slots)), key=busy.__getitem__)[:wanted])]

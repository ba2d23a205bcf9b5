"""Decide how many ranks each host runs, and on which GPUs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.facts import Gpu, HostFacts
from hvdlaunch.ranges import fold, fold_numbers
from hvdlaunch.spec.model import MAX_RANKS_PER_HOST, HostSpec, JobSpec
from hvdlaunch.text import count

Slots = list[Gpu | None]


class Devices(NamedTuple):
    kind: str
    slots: dict[str, Slots]
    """For each host that runs any rank, the GPU of each."""
    note: str | None = None


def stated_ranks(host: HostSpec) -> int | None:
    """The host's ranks, where they are known without asking it."""
    return host.ranks or host.gpus.number or len(host.gpus.indices or ()) or None


def hosts_needed(spec: JobSpec) -> tuple[HostSpec, ...]:
    """The hosts without those that --ranks is sure to leave idle, which need not be up."""
    total = 0
    for index, host in enumerate(spec.hosts):
        total += stated_ranks(host) or 0
        if spec.ranks and total >= spec.ranks:
            return spec.hosts[: index + 1]
    return spec.hosts


def choose_devices(spec: JobSpec, facts: Mapping[str, HostFacts] | None) -> Devices:
    hosts = [host for host in spec.hosts if facts is None or host.name in facts]
    if facts is None:
        return _offline(spec, hosts)
    wanted = spec.device == "gpu" or any(any(host.gpus) for host in hosts)
    found = any(
        host.slurm.gpus if host.slurm else facts[host.name].nvidia_hardware for host in hosts
    )
    if spec.device != "cpu" and (wanted or found):
        return Devices("gpu", _first(spec.ranks, _gpu_slots(hosts, facts)))
    note = "Slurm granted no GPU" if hosts[0].slurm else "no host has an NVIDIA GPU"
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
    """Hosts without a count follow Slurm's tasks, share what --ranks leaves, or run one rank."""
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


def _gpu_slots(hosts: Sequence[HostSpec], facts: Mapping[str, HostFacts]) -> dict[str, Slots]:
    slots: dict[str, Slots] = {}
    problems: dict[tuple[str, str | None], list[str]] = {}
    for host in hosts:
        try:
            slots[host.name] = _gpus_of(host, facts[host.name])
        except HostError as error:
            problems.setdefault((error.message, error.fix), []).append(host.name)
    if problems:
        raise HostError.combining(
            HostError(f"{fold(names)}: {message}", fix)
            for (message, fix), names in problems.items()
        )
    return slots


def visible_gpus(facts: HostFacts) -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, and never more than Slurm granted."""
    visible = _listed(facts, facts.visible_devices)
    return [gpu for gpu in visible if gpu in _listed(facts, facts.granted_devices)]


def _listed(facts: HostFacts, devices: str | None) -> list[Gpu]:
    """As in CUDA, a bad entry ends the list."""
    if devices is None:
        return list(facts.gpus)
    visible: list[Gpu] = []
    for entry in map(str.strip, devices.split(",")):
        named = [
            gpu
            for gpu in facts.gpus
            if entry == str(gpu.index) or (len(entry) > 4 and gpu.uuid.startswith(entry))
        ]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _gpus_of(host: HostSpec, facts: HostFacts) -> Slots:
    if host.slurm and not host.slurm.gpus:
        raise HostError("Slurm granted no GPU there", "ask for GPUs, as with --gpus-per-node")
    if not facts.gpus:
        raise HostError(
            "no working GPU: " + (facts.gpu_problem or "it has no NVIDIA hardware"),
            "leave the host out, mend its driver, or train on CPUs with --device cpu",
        )
    gpus = visible_gpus(facts)
    limit = ""
    if len(gpus) < len(facts.gpus):
        limit = f" within CUDA_VISIBLE_DEVICES={facts.visible_devices}"
        limit += f" and Slurm's grant of {facts.granted_devices}" if host.slurm else ""
    if not gpus:
        raise HostError("no GPU" + limit, "unset that variable, or train on CPUs with --device cpu")
    if host.gpus.indices:
        by_index = {gpu.index: gpu for gpu in gpus}
        if absent := [str(index) for index in host.gpus.indices if index not in by_index]:
            raise HostError(
                f"no GPU {fold_numbers(absent)}{limit}",
                f"choose --gpus from {fold_numbers(map(str, by_index))}",
            )
        gpus, limit = [by_index[index] for index in host.gpus.indices], " chosen by --gpus"
    elif host.gpus.free:
        gpus, limit = [gpu for gpu in gpus if not gpu.processes], " free" + limit
        if not gpus:
            raise HostError("every GPU is in use", "wait for one, or leave out --gpus free")
    ranks = stated_ranks(host) or len(gpus)
    available = min(len(gpus), host.gpus.number or len(gpus))
    if ranks > available:
        raise HostError(
            f"{count(ranks, 'rank')}, but only {count(available, 'GPU')}{limit}",
            f"each rank needs its own GPU: ask for {available}, or give no count",
        )
    return _free_first([*gpus], ranks)


def _free_first(slots: Slots, wanted: int) -> Slots:
    """That many of the slots, in their order, passing over busy GPUs where there is a choice."""
    busy = [bool(gpu and gpu.processes) for gpu in slots]
    return [slots[i] for i in sorted(sorted(range(len(slots)), key=busy.__getitem__)[:wanted])]

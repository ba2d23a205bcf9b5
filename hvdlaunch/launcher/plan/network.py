"""Choose the interface on which each host meets the others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from hvdlaunch.launcher.plan.model import Problem
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.shared.protocol.facts import HostFacts, Interface

Dials = Mapping[str, Mapping[str, Mapping[str, str]]]
"""By caller, callee and address: "ok", or why that connection failed."""

_PRIVATE_TO_A_HOST = re.compile(r"docker|virbr|br-|lxcbr|lxdbr|cni|podman|vmnet|vboxnet")
_PEERS_EACH = 32


def one_machine(facts: Mapping[str, HostFacts]) -> bool:
    return len({known.network_id for known in facts.values()}) == 1


def peers_of(names: Sequence[str], index: int) -> list[str]:
    """Return the hosts that a host calls: all, or in a large job the next ones around a ring."""
    return [
        names[(index + step) % len(names)] for step in range(1, min(len(names), _PEERS_EACH + 1))
    ]


def candidates(
    hosts: Sequence[HostSpec], facts: Mapping[str, HostFacts]
) -> dict[str, list[Interface]]:
    """Return each host's interfaces, the most promising first.

    A network that many hosts share comes first, then the faster link, then the lower network
    address, so that hosts with the same choice make the same choice.
    """
    local = one_machine(facts)
    own = {name: known.interfaces for name, known in facts.items()}
    networks = Counter(network for each in own.values() for network in {i.network for i in each})
    holders = Counter(i.address for each in own.values() for i in each)

    def preference(interface: Interface) -> tuple[bool, int, int, str]:
        private = holders[interface.address] > 1 or bool(_PRIVATE_TO_A_HOST.match(interface.name))
        return private, -networks[interface.network], -interface.speed, interface.network

    def usable(host: HostSpec, interface: Interface) -> bool:
        if host.interface:
            return interface.name in host.interface.split(",")
        return interface.address.startswith("127.") == local

    return {
        host.name: sorted((i for i in own[host.name] if usable(host, i)), key=preference)
        for host in hosts
    }


def without_interface(host: HostSpec, facts: HostFacts) -> Problem:
    has = ", ".join(f"{i.name} ({i.address})" for i in facts.interfaces) or "none"
    return Problem(
        host.name,
        "network",
        f"no interface {host.interface or 'to other hosts'} that is up and has an IPv4 "
        f"address; it has {has}",
        "correct `interface`, or leave it out to have one found",
    )


def choose(
    offered: Mapping[str, Sequence[Interface]], dials: Dials
) -> tuple[dict[str, str], list[Problem]]:
    """Choose for each host the first interface on which every caller reached that same host."""
    chosen = {}
    problems = []
    for name, interfaces in offered.items():
        calls = {caller: results[name] for caller, results in dials.items() if name in results}
        failures = {
            interface: {
                caller: results.get(interface.address, "no answer")
                for caller, results in calls.items()
                if results.get(interface.address) != "ok"
            }
            for interface in interfaces
        }
        best = min(interfaces, key=lambda interface: len(failures[interface]))
        chosen[name] = best.name
        if failures[best]:
            reasons = ", ".join(sorted(set(failures[best].values())))
            message = f"{fold(failures[best])} cannot connect to {name} at {best.address} "
            message += f"({best.name}): {reasons}"
            fix = "let its firewall accept TCP on all ports from the job's other hosts"
            problems.append(Problem(name, "network", message, fix))
    return chosen, problems

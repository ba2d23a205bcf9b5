"""What is learnt from the hosts before a plan: their facts, and how they reach one another."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from hvdlaunch.facts import HostFacts
from hvdlaunch.plan import network
from hvdlaunch.plan.commands import script_of, uses_job_interpreter
from hvdlaunch.spec.model import HostSpec, JobSpec
from hvdlaunch.supervisor.cluster import Cluster
from hvdlaunch.transport.bootstrap import workdir_of

_FACTS_SECONDS = 60
_DIAL_SECONDS = 4.0
_LINGER_SECONDS = 0.3


def gather_facts(
    cluster: Cluster, spec: JobSpec, hosts: Sequence[HostSpec]
) -> dict[str, HostFacts]:
    program = (
        None if uses_job_interpreter(spec.command) or "{" in spec.command[0] else spec.command[0]
    )
    question = {
        "type": "facts",
        "script": script_of(spec.command),
        "program": program,
        "files": [*spec.data.values(), *spec.eval_data.values()],
        "gpus": spec.device != "cpu",
        "mpi": spec.controller == "mpi",
    }
    answers = cluster.ask(
        {host.name: {**question, "workdir": workdir_of(host), "env": host.env} for host in hosts},
        _FACTS_SECONDS,
    )
    return {name: HostFacts.from_wire(fields) for name, fields in answers.items()}


def choose_interfaces(
    cluster: Cluster, hosts: Sequence[HostSpec], facts: Mapping[str, HostFacts]
) -> dict[str, str]:
    """Have the hosts call one another, unless they are all one machine."""
    offered = network.candidates(hosts, facts)
    if network.one_machine(facts):
        return network.choose(offered, {})
    names = list(offered)
    greetings = {name: os.urandom(16).hex() for name in names}
    ports = cluster.ask(
        {name: {"type": "greet", "greeting": greetings[name]} for name in names}, _FACTS_SECONDS
    )
    peers = {
        name: {
            "name": name,
            "port": ports[name],
            "greeting": greetings[name],
            "addresses": [interface.address for interface in offered[name]],
        }
        for name in names
    }

    def dial(linger: float) -> dict[str, str]:
        question = {"type": "dial", "timeout": _DIAL_SECONDS, "linger": linger}
        questions = {
            name: {**question, "peers": [peers[peer] for peer in network.peers_of(names, index)]}
            for index, name in enumerate(names)
        }
        return network.choose(offered, cluster.ask(questions, _FACTS_SECONDS))

    try:
        return dial(_LINGER_SECONDS)
    except network.Unconnected:
        return dial(_DIAL_SECONDS)  # The address that suits everyone may just be slow.
    finally:
        for name in names:
            cluster.send(name, {"type": "stop greeting"})

"""`hvdlaunch setup` on other hosts, with one build for all that are alike, and its final proof."""

from __future__ import annotations

import dataclasses
import json
import posixpath
from collections.abc import Sequence
from typing import Any

from hvdlaunch.errors import HostError
from hvdlaunch.host.install.install import SetupOptions
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from hvdlaunch.launcher.tools import requirements
from hvdlaunch.launcher.tools.internal_job import run_internal_job


def provision(spec: JobSpec, options: SetupOptions, console: Console) -> list[HostSpec]:
    """Set up the hosts, and return each with the interpreter that is now ready."""
    hosts = [
        dataclasses.replace(
            host,
            ranks=1,
            gpus=type(host.gpus)(),
            workdir="~",
            env={
                **host.env,
                "SETUP_IN_PLACE": "1" if _is_chosen(host) else "",
            },
        )
        for host in spec.hosts
    ]

    if options.requirements:
        options = options._replace(requirements=requirements.send(spec, options.requirements))

    def stage(name: str, where: Sequence[HostSpec]) -> dict[str, Any]:
        command = ("python", "-m", "hvdlaunch.host.install.onhost", name, json.dumps(options))
        job = JobSpec(
            tuple(where), command=command, device="cpu", connect_timeout=spec.connect_timeout
        )
        outcome, results = run_internal_job(job, console, together=False)
        if outcome.status:
            raise HostError("the set-up failed: " + outcome.report)
        return {host.name: results[rank][-1] for rank, host in enumerate(where)}

    found = stage("prepare", hosts)
    alike: dict[str, list[HostSpec]] = {}
    for host in hosts:
        alike.setdefault(found[host.name]["key"], []).append(host)
    incomplete = [
        similar
        for similar in alike.values()
        if not all(found[host.name]["installed"] for host in similar)
    ]
    builders = [
        similar[0]
        for similar in incomplete
        if not any(found[host.name]["wheel"] for host in similar)
    ]
    if builders:
        console.say(f"building Horovod on {fold(host.name for host in builders)}")
        found |= stage("build", builders)
    for similar in incomplete:
        _share_wheel(similar, found, spec.connect_timeout, console)
    stage("finish", hosts)
    return [dataclasses.replace(host, python=found[host.name]["python"]) for host in hosts]


def _is_chosen(host: HostSpec) -> bool:
    """Return whether `train` would use an interpreter there other than the one that we keep."""
    return bool(host.python or host.activate or host.wrapper or host.is_local)


def _share_wheel(
    similar: Sequence[HostSpec], found: dict[str, Any], seconds: float, console: Console
) -> None:
    source = next(host.name for host in similar if found[host.name]["wheel"])
    lacking = [host.name for host in similar if not found[host.name]["wheel"]]
    if lacking:
        console.say(f"copying the wheel from {source} to {fold(lacking)}")
        name = posixpath.basename(found[source]["wheel"])
        with Cluster() as cluster:
            cluster.connect(similar, seconds)
            wheel = b"".join(transfer.download(cluster, source, found[source]["wheel"]))
            folders = {host: found[host]["folder"] for host in lacking}
            transfer.upload(cluster, folders, [transfer.Upload(name, 0o644, lambda: wheel)])


def prove(hosts: Sequence[HostSpec], mpi: bool, console: Console) -> None:
    """Run a checked allreduce on at least two ranks."""
    controller = "mpi" if mpi else "gloo"
    each = 2 if len(hosts) == 1 else 1
    console.say(f"trying an allreduce on {each * len(hosts)} ranks, under {controller}")
    job = JobSpec(
        tuple(dataclasses.replace(host, ranks=each) for host in hosts),
        command=("python", "-m", "hvdlaunch.rank.tensorflow.proof"),
        device="cpu",
        controller=controller,
    )
    outcome, _ = run_internal_job(job, None)
    if outcome.status:
        raise HostError(
            "Horovod is installed, but does not work: " + outcome.report,
            outcome.fix or "fix the cause above, or run `hvdlaunch setup` in a new environment",
        )

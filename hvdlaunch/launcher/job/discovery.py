"""Run `--host-discovery-script`, which prints the hosts that the job may use now."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.launcher.spec import hosts
from hvdlaunch.launcher.spec.model import HOST_OPTIONS, HostSpec, JobSpec
from hvdlaunch.launcher.spec.options import read_layers
from hvdlaunch.launcher.transport.bootstrap import quoted_lines
from hvdlaunch.shared.text import ending

_SECONDS = 30


def discover(spec: JobSpec) -> list[HostSpec]:
    """A host that the spec file describes keeps its settings."""
    script = spec.host_discovery_script
    assert script
    described = {host.name.lower(): host for host in spec.hosts}
    found = []
    for entry in hosts.from_discovery(_output_of(script), script):
        known = described.get(entry.name.lower()) or spec.host_defaults or HostSpec(entry.name)
        ranks = entry.ranks or known.ranks or spec.slots_per_host
        own = read_layers(HOST_OPTIONS, entry.settings)
        found.append(dataclasses.replace(known, name=entry.name, ranks=ranks, **own))
    return found


def with_present_hosts(spec: JobSpec) -> JobSpec:
    """Return the job on the hosts that are listed at this moment, for a command that looks once."""
    if not spec.host_discovery_script:
        return spec
    found = tuple(discover(spec))
    if not found:
        raise HostError(f"{spec.host_discovery_script} lists no host", "try again when it does")
    return dataclasses.replace(spec, hosts=found, ranks=None)


def _output_of(script: str) -> str:
    """As in horovodrun, what is not a file is a line for the shell."""
    path = os.path.abspath(os.path.expanduser(script))
    if os.path.isfile(path) and not os.access(path, os.X_OK):
        raise UsageError(f"{script} is not executable", "run `chmod +x` on it")
    command = ["/bin/sh", "-c", '"$0"', path] if os.path.isfile(path) else ["/bin/sh", "-c", script]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8-sig",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise UsageError(f"{script} gave no answer within {_SECONDS} s", "run it") from None
    if process.returncode:
        raise UsageError(
            f"the discovery script {script} {ending(process.returncode)}{quoted_lines(errors)}",
            "it must print one host[:ranks] on each line, and exit with 0",
        )
    return output

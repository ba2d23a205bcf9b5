"""Combine flags, the spec file and defaults into one `JobSpec`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from hvdlaunch.errors import UsageError
from hvdlaunch.spec import hosts, values
from hvdlaunch.spec.model import (
    HOST_OPTIONS,
    JOB_OPTIONS,
    SOURCE_OPTIONS,
    SPEC_FORMAT,
    HostSpec,
    JobSpec,
    SlurmNode,
    Sources,
)
from hvdlaunch.spec.options import read_layers
from hvdlaunch.spec.values import Value

DEFAULT_SPEC = "hvdlaunch.yaml"
_KEYS = {"version", "defaults", "hosts", "hostfile", *HOST_OPTIONS, *JOB_OPTIONS}


def load_spec(
    flags: dict[str, Value],
    command: Sequence[str] = (),
    allocation: Callable[[list[str]], Mapping[str, SlurmNode]] = lambda named: {},
) -> JobSpec:
    """`flags` holds the options that were given, by spec key.

    `allocation` gives the nodes of the enclosing Slurm job, knowing which hosts the flags name.
    """
    sources = Sources(**read_layers(SOURCE_OPTIONS, flags))
    path = sources.config or (DEFAULT_SPEC if os.path.exists(DEFAULT_SPEC) else None)
    written = _read_file(path) if path else {}
    defaults = values.mapping(written["defaults"], HOST_OPTIONS) if "defaults" in written else {}

    in_file = _entries(Sources(**read_layers(SOURCE_OPTIONS, written)), os.path.dirname(path or ""))
    named = _entries(sources, "")
    nodes = allocation([entry.name for entry in named])
    allocated = [hosts.Entry(name, None, {}, Value(None, "Slurm")) for name in nodes]
    chosen = named or allocated or in_file
    described = {entry.name.lower(): entry for entry in in_file}
    for entry in in_file:
        read_layers(HOST_OPTIONS, entry.settings)  # A mistake shows even in a host left unused.

    def host(entry: hosts.Entry) -> HostSpec:
        """A host that is named by a flag keeps what the spec says about it."""
        known = described.get(entry.name.lower(), entry)
        own = {} if known is entry else entry.settings
        settings = read_layers(HOST_OPTIONS, written, defaults, known.settings, flags, own)
        node = nodes.get(entry.name)
        return HostSpec(
            entry.name, entry.ranks or (None if node else known.ranks), node, **settings
        )

    this_machine = hosts.Entry("localhost", None, {}, Value(None, "this machine"))
    settings = read_layers(JOB_OPTIONS, written, flags)
    if command:
        settings["command"] = tuple(command)
    spec = JobSpec(tuple(map(host, chosen or [this_machine])), frozenset(settings), **settings)
    _check_combinations(spec)
    return spec


def _read_file(path: str) -> dict[str, Value]:
    from hvdlaunch.spec.yamlfile import read_yaml

    root = read_yaml(path)
    if root.content is None:
        return {}
    if not isinstance(root.content, dict):
        raise root.error(
            "a spec is made of `key: value` lines",
            "put a space after each colon; for a plain list of hosts, use --hostfile",
        )
    version = root.content.get("version")
    if version and values.integer(1)(version) > SPEC_FORMAT:
        raise version.error(
            f"this spec is of version {version.content}, and this hvdlaunch reads {SPEC_FORMAT}",
            "upgrade hvdlaunch",
        )
    # Keys that start with x- hold anchors for use elsewhere.
    entries = {key: value for key, value in root.content.items() if not key.startswith("x-")}
    return values.mapping(Value(entries, root.origin), _KEYS)


def _entries(sources: Sources, folder: str) -> list[hosts.Entry]:
    if sources.hosts and sources.hostfile:
        raise sources.hosts.error("both hosts and a hostfile are given", "keep one of them")
    if sources.hostfile:
        return hosts.from_hostfile(os.path.join(folder, os.path.expanduser(sources.hostfile)))
    return hosts.listed(sources.hosts) if sources.hosts else []


def _check_combinations(spec: JobSpec) -> None:
    names = [name.upper() for name in (*spec.data, *spec.eval_data)]
    if doubled := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(
            f"two manifests are named `{doubled.lower()}`, whatever the case",
            "give each --data and --eval-data its own name",
        )
    if spec.detach and spec.hosts[0].slurm:
        raise UsageError(
            "a Slurm job would end as soon as its launcher had detached", "leave out --detach"
        )
    if spec.resume and spec.fresh:
        raise UsageError("--resume and --fresh contradict each other", "keep one of them")
    if spec.base_batch_size and not (spec.batch_size or spec.global_batch_size):
        raise UsageError(
            "--base-batch-size has no effective batch to be compared with",
            "add --batch-size or --global-batch-size",
        )

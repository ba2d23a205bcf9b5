"""The ways in which parameter-server scripts named their machines."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from hvdlaunch.launcher.spec import values
from hvdlaunch.launcher.spec.values import Value
from hvdlaunch.shared.text import count

NO_SERVERS = "no parameter server is needed, since the ranks exchange their gradients directly"


class Triple(NamedTuple):
    hosts: Value
    device: str
    note: str


def triple(value: Value) -> Triple:
    """Read `servers:workers:GPUs per worker`, which all run on this machine."""
    match = re.fullmatch(r"[0-9]{1,4}:([0-9]{1,4}):([0-9]{1,4})", values.text(value).strip())
    if not match or not int(match[1]):
        raise value.error(
            f"{values.text(value)[:100]!r} is not servers:workers:GPUs per worker",
            "write it as in 1:2:1, with at least one worker",
        )
    workers, gpus = int(match[1]), int(match[2])
    each = f"with {count(gpus, 'GPU')} each" if gpus else "without GPUs"
    ranks = workers * (gpus or 1)
    return Triple(
        Value(f"localhost:{ranks}", value.origin),
        "gpu" if gpus else "cpu",
        f"{count(workers, 'worker')} {each}: {count(ranks, 'rank')}; {NO_SERVERS}",
    )


def workers(value: Value) -> Value:
    """Return a list of hosts with one rank for each `host:port`. The ports are not needed."""
    listed = [each.strip() for item in values.items(value) for each in values.text(item).split(",")]
    names = Counter(re.sub(r":[0-9]+$", "", each) for each in listed if each)
    return Value(
        [Value(f"{name}:{ranks}", value.origin) for name, ranks in names.items()], value.origin
    )

"""The user's jobs in Slurm's queue, by which other shells know how a run's job is doing."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from hvdlaunch.launcher.schedulers.slurm import commands

_FIELDS = "JobID:|,JobArrayID:|,State:|,RestartCnt:|,Name:"


class Entry(NamedTuple):
    state: str
    restarts: int


def this_job(job: str) -> dict[str, Any]:
    """Describe the launcher's own job, as `look_up` takes it."""
    return {
        "task": commands.task_of(job),
        "name": os.environ.get("SLURM_JOB_NAME", ""),
        "restarts": int(os.environ.get("SLURM_RESTART_COUNT") or 0),
    }


def look_up(job: Mapping[str, Any]) -> Entry | None:
    """Return None if it has left the queue. Slurm gives numbers out again, so the name counts."""
    name, entry = _own_jobs(int(time.monotonic())).get(job["task"], ("", None))
    return entry if job["name"] in ("", name) else None


def cancel(job: Mapping[str, Any]) -> None:
    commands.run("scancel", job["task"])
    _own_jobs.cache_clear()


@functools.lru_cache(1)
def _own_jobs(second: int) -> dict[str, tuple[str, Entry]]:
    """The controller is shared by many, so it is asked at most once in a second."""
    options = ("--noheader", "--all", "--array", f"--user={os.getuid()}", f"--Format={_FIELDS}")
    # SQUEUE_STATES and its kin would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    found: dict[str, tuple[str, Entry]] = {}
    for line in commands.run("squeue", *options, env=env).splitlines():
        if len(fields := line.split("|", 4)) == 5:
            number, task, state, restarts, name = fields
            found[number] = found[task] = name, Entry(state, int(restarts))
    return found

"""Run Slurm's commands, without what an enclosing job or step would add to them."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping

from hvdlaunch.errors import HostError

_SECONDS = 30
# srun reads these as options, and they describe the job's tasks or an enclosing step, not ours.
_STEP_OPTIONS = re.compile(
    r"SRUN_|PMIX?_|SLURM_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|TASKS_PER|CPUS_PER|CPU_BIND|MEM_BIND"
    r"|MEM_PER|GPUS|GPU_BIND|GRES|TRES|DISTRIBUTION|EXPORT_ENV|STEP|HINT|MPI_TYPE|LABELIO|PTY_"
    r"|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE|HOSTFILE|EXCLUSIVE|EXACT|OVERCOMMIT|KILL_BAD_EXIT|PMIX)"
)


def step_environment() -> dict[str, str]:
    """Return srun's variables. The first node's CUDA_VISIBLE_DEVICES must not reach the others."""
    return {
        name: value
        for name, value in os.environ.items()
        if not _STEP_OPTIONS.match(name) and name != "CUDA_VISIBLE_DEVICES"
    }


def run(
    *command: str,
    feed: str = "",
    env: Mapping[str, str] | None = None,
    seconds: float | None = _SECONDS,
) -> str:
    """Return the command's output. Times in it are seconds since the epoch."""
    try:
        done = subprocess.run(
            command,
            input=feed,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=seconds,
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"} if env is None else env,
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        raise HostError(
            f"Slurm's `{command[0]}` is not on the PATH",
            "run this on the cluster, after `module load slurm` if it has such a module",
        ) from None
    except subprocess.TimeoutExpired:
        raise HostError(
            f"`{command[0]}` gave no answer within {_SECONDS} s", "try again later"
        ) from None
    if done.returncode:
        raise HostError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout or done.stderr


def task_of(job: str) -> str:
    """Return a name for just this job. One task of an array has the whole array's number."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array == job and task else job


def describe_job(job: str) -> str:
    return run("scontrol", "--details", "show", "job", task_of(job))


def fields(description: str) -> dict[str, str]:
    """Return the job's settings that have a value. Paths and commands may hold spaces."""
    found: dict[str, str] = {}
    for line in map(str.strip, description.splitlines()):
        name, _, rest = line.partition("=")
        if name in ("Command", "WorkDir", "StdOut", "StdErr", "Comment"):
            found.setdefault(name, rest)
            continue
        for name, value in re.findall(r"(?:^| )([\w:/]+)=((?<=JobName=).*|\S*)", line):
            found.setdefault(name, value)
    return {
        name: value for name, value in found.items() if value not in ("", "(null)", "None", "N/A")
    }

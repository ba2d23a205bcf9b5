"""What this host adds to the variables that the plan gives its ranks."""

import os
import sys
from typing import Dict

from hvdlaunch.host.system.children import BUNDLE
from hvdlaunch.shared.native import from_native
from hvdlaunch.shared.protocol.orders import HostLaunch

# A user who sets one of these manages the CPUs, so we do not.
_CPU_VARIABLES = (
    "OMP_NUM_THREADS TF_NUM_INTRAOP_THREADS OMP_PLACES KMP_AFFINITY HOROVOD_THREAD_AFFINITY".split()
)


def user_places_cpus(launch: HostLaunch) -> bool:
    return any(map(environment(launch.replace(defaults={})).get, _CPU_VARIABLES))


def environment(launch: HostLaunch) -> Dict[str, str]:
    """Return this host's variables without an enclosing job's, overridden by the plan's."""
    env: Dict[str, str] = dict(launch.defaults)
    for name, value in os.environ.items():
        if name not in launch.unset and not name.startswith("HVDLAUNCH_"):
            env[from_native(name)] = from_native(value)
    return with_job_programs({**env, **launch.env})


def with_job_programs(env: Dict[str, str]) -> Dict[str, str]:
    env["PWD"] = from_native(os.getcwd())
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [from_native(BUNDLE), env.get("PYTHONPATH")]))
    env["PATH"] = job_path(env.get("PATH", os.defpath))
    return env


def job_path(path: str) -> str:
    """Return a PATH on which `python` inside a shell script is the job's interpreter too."""
    programs = from_native(os.path.dirname(sys.executable))
    return path if programs in path.split(os.pathsep) else programs + os.pathsep + path

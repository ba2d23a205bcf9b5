"""Gather the fields of `HostFacts`. Nothing here imports TensorFlow."""

import hashlib
import os
import re
import shutil
import sys
from typing import Any, Dict, Optional

from hvdlaunch import packages
from hvdlaunch.agent.children import BUNDLE
from hvdlaunch.agent.gpus import find_gpus
from hvdlaunch.agent.interfaces import list_interfaces, network_id
from hvdlaunch.agent.mpifacts import find_mpi
from hvdlaunch.wire import Message, from_native, to_native

_SCRIPT_BYTES = 4 << 20


def gather(request: Message) -> Dict[str, Any]:
    """Enter the working directory, and describe the host as a rank would find it."""
    env = {**os.environ, **{name: to_native(value) for name, value in request["env"].items()}}
    problem = _enter(to_native(request["workdir"]))
    script = to_native(request["script"] or "")
    source = _read(script) if script else None
    files = {
        path: "present" if os.path.isfile(os.path.expanduser(to_native(path))) else None
        for path in request["files"]
    }
    if script:
        files[request["script"]] = None if source is None else hashlib.sha256(source).hexdigest()

    search = [os.path.abspath(os.path.dirname(script))] if script.endswith(".py") else []
    search += [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(":") if entry]
    python = packages.describe(search + sys.path)
    path = os.pathsep.join([env.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    program = request["program"]
    return {
        "workdir": from_native(os.getcwd()),
        "workdir_problem": problem,
        "home": from_native(os.path.expanduser("~")),
        "bundle": from_native(BUNDLE),
        "python": from_native(sys.executable),
        "python_version": python["version"],
        "packages": python["packages"],
        "network_id": network_id(),
        "interfaces": list_interfaces(),
        "program_found": not program or bool(shutil.which(to_native(program), path=path)),
        "files": files,
        "variables_mentioned": sorted(
            {name.decode() for name in re.findall(rb"HVDLAUNCH_([A-Z0-9_]*)", source or b"")}
        ),
        **(find_gpus(env) if request["gpus"] else {"gpus": []}),
        **(find_mpi(env, python["packages"].get("horovod")) if request["mpi"] else {}),
    }


def _enter(workdir: str) -> Optional[str]:
    """Why the directory could not be entered, in which case we are at home."""
    home = os.path.expanduser("~")
    try:
        os.chdir(os.path.join(home, os.path.expanduser(workdir)))
    except OSError as error:
        os.chdir(home if os.path.isdir(home) else "/")
        return error.strerror
    return None


def _read(path: str) -> Optional[bytes]:
    try:
        with open(path, "rb") as file:
            return file.read(_SCRIPT_BYTES)
    except OSError:
        return None

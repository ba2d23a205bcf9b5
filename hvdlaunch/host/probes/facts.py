"""Gather the fields of `HostFacts`. Nothing here imports TensorFlow."""

import os
import sys
from typing import Any, Dict, Optional

from hvdlaunch.host.probes import machine, packages, scripts
from hvdlaunch.host.probes.gpus import find_gpus
from hvdlaunch.host.probes.interfaces import list_interfaces, network_id
from hvdlaunch.host.probes.mpi import find_mpi
from hvdlaunch.host.system.children import BUNDLE, is_program
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.protocol.wire import Message, from_native, to_native


def gather(request: Message) -> Dict[str, Any]:
    """Enter the working directory, and describe the host as a rank would find it."""
    env = {**os.environ, **{name: to_native(value) for name, value in request["env"].items()}}
    facts: Dict[str, Any] = {"workdir_problem": _enter(to_native(request["workdir"]))}
    script, program = to_native(request["script"] or ""), to_native(request["program"] or "")
    facts.update(scripts.scan(script))
    facts["needs"] = sorted({*facts["needs"], *request["needs"]})

    search = [os.path.abspath(os.path.dirname(script))] if script.endswith(".py") else []
    search += [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(":") if entry]
    python = packages.describe(search + sys.path)
    tensorflow, horovod = map(python["packages"].get, ("tensorflow", "horovod"))
    if tensorflow and tensorflow["build"]["cuda"]:
        facts["cuda_libraries"] = machine.cuda_libraries(env, tensorflow["location"])
    if horovod and "+hvdlaunch" not in (horovod["version"] or ""):
        facts["own_address"] = machine.own_address()

    path = os.pathsep.join([env.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    return {
        **facts,
        "workdir": from_native(os.getcwd()),
        "home": from_native(os.path.expanduser("~")),
        "bundle": from_native(BUNDLE),
        "python": from_native(sys.executable),
        "python_version": python["version"],
        "packages": python["packages"],
        "network_id": network_id(),
        "interfaces": list_interfaces(),
        "program_found": not program or is_program(program, path),
        "script_checksum": (script and (checksum(script) or "")[:12]) or None,
        "file_sizes": {name: _size(to_native(name)) for name in request["files"]},
        **machine.limits(to_native(request["run_dir"])),
        **(find_gpus(env) if request["gpus"] else {"gpus": []}),
        **(find_mpi(env) if request["mpi"] else {}),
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


def _size(path: str) -> Optional[int]:
    path = os.path.expanduser(path)
    return os.path.getsize(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None

"""What this host has of MPI. Asked only for jobs that use it."""

import glob
import os
import re
from typing import Any, Dict, List, Optional

from hvdlaunch.agent.children import run

_HEADER_BYTES = 4 << 20  # The names of the libraries that a shared object needs are near its start.


def find_mpi(env: Dict[str, str], horovod: Optional[Dict[str, Any]]) -> Dict[str, Any]:
    """The MPI fields of `HostFacts`."""
    info = _output(["ompi_info", "--parsable"], env)
    plugins = _output(["srun", "--mpi=list"], env) if "SLURM_JOB_ID" in env else ""
    version = re.search(r"^ompi:version:full:(\S+)", info, re.MULTILINE)
    # From version 5 PMIx is always there. Before, it is a component: pmix3x, or ext3x if external.
    pmix = re.search(r"^mca:pmix:(pmix|ext)\d|^ompi:version:full:([5-9]|\d\d)", info, re.MULTILINE)
    return {
        "open_mpi": version and version[1],
        "mpi_has_pmix": bool(pmix),
        "slurm_has_pmix": "pmix" in plugins,
        "horovod_has_mpi": _links_mpi(horovod["location"]) if horovod else None,
    }


def _output(command: List[str], env: Dict[str, str]) -> str:
    try:
        return run(command, 20, env)[1]
    except OSError:
        return ""


def _links_mpi(package: str) -> bool:
    for path in glob.glob(os.path.join(glob.escape(package), "*", "mpi_lib*.so")):
        with open(path, "rb") as file:
            if re.search(rb"\0libmpi[\w-]*\.so", file.read(_HEADER_BYTES)):
                return True
    return False

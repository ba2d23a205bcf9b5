"""What this host has of MPI. Asked only for jobs that use it."""

import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from hvdlaunch.host.system.children import run


class MpiFacts(NamedTuple):
    version: Optional[str] = None
    has_pmix: bool = False
    slurm_has_pmix: bool = False
    settings: Sequence[str] = ()
    """Those of its TCP transport that a file or a variable has set."""


def find_mpi(env: Dict[str, str]) -> MpiFacts:
    info = _output(["ompi_info", "--parsable"], env)
    plugins = _output(["srun", "--mpi=list"], env) if "SLURM_JOB_ID" in env else ""
    version = re.search(r"^ompi:version:full:(\S+)", info, re.MULTILINE)
    # From version 5 PMIx is always there. Before, it is a component: pmix3x, or ext3x if external.
    pmix = re.search(r"^mca:pmix:(pmix|ext)\d|^ompi:version:full:([5-9]|\d\d)", info, re.MULTILINE)
    tcp = _output(["ompi_info", "--parsable", "--param", "btl", "tcp", "--level", "9"], env)
    settings = re.findall(r":param:(\w+):source:(?!default)", tcp)
    return MpiFacts(version[1] if version else None, bool(pmix), "pmix" in plugins, settings)


def _output(command: List[str], env: Dict[str, str]) -> str:
    try:
        return run(command, 20, env)[1]
    except OSError:
        return ""

"""Facts about the host itself: its limits, its CUDA libraries, and whether it is a container."""

import contextlib
import glob
import os
import re
import resource
import socket
import sys
from typing import Dict, List, Optional

_LIBRARY = re.compile(r"lib(?:cuda|cudart|cublas|cudnn)\.so\.\d[\d.]*")
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")


def descriptor_limit() -> Optional[int]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return hard if hard > 0 else None


def room_for(folder: str) -> Optional[int]:
    """Return the free bytes on the disk of a folder that may not exist yet."""
    existing = os.path.abspath(os.path.expanduser(folder))
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    return free_bytes(existing)


def in_container() -> bool:
    return "HVDLAUNCH_GPUS_OUTSIDE" in os.environ or any(map(os.path.exists, _CONTAINER_FILES))


def cores() -> List[List[int]]:
    """Return the CPUs that we may use, grouped by core."""
    found: Dict[int, List[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []:
        siblings = cpu_list(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        found.setdefault(min(siblings, default=cpu), []).append(cpu)
    return list(found.values())


def cpu_list(path: str) -> List[int]:
    """Read a list of CPUs, such as 0-3,8, from a file."""
    try:
        with open(path) as file:
            spans = re.findall(r"(\d+)(?:-(\d+))?", file.read())
    except OSError:
        return []
    return [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]


def free_bytes(path: str) -> Optional[int]:
    try:
        status = os.statvfs(path)
    except OSError:
        return None
    return status.f_bavail * status.f_frsize if status.f_blocks else None


def cuda_libraries(env: Dict[str, str], tensorflow: str) -> List[str]:
    """List the CUDA libraries that the loader or TensorFlow would find. Loading takes seconds."""
    folders = [*env.get("LD_LIBRARY_PATH", "").split(":"), os.path.join(sys.prefix, "lib")]
    folders += glob.glob(glob.escape(os.path.dirname(tensorflow)) + "/nvidia/*/lib")
    folders += [
        "/usr/lib64",
        "/usr/lib/wsl/lib",
        "/usr/local/cuda/lib64",
        *glob.glob("/usr/lib/*-linux-gnu"),
    ]
    names = []
    for folder in folders:
        with contextlib.suppress(OSError):
            names += [] if folder.rstrip("/").endswith("stubs") else os.listdir(folder)
    with contextlib.suppress(OSError), open("/etc/ld.so.cache", encoding="latin-1") as cache:
        names += _LIBRARY.findall(cache.read())
    return sorted(set(filter(_LIBRARY.fullmatch, names)))


def own_address() -> str:
    """Return what this host's name resolves to, or "" if it does not."""
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except (OSError, UnicodeError):
        return ""


def nccl_settings(env: Dict[str, str]) -> List[str]:
    """List what the site or the user has set in NCCL's files, which a variable would override."""
    names: List[str] = []
    for path in (env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError), open(path, encoding="latin-1") as file:
            names += re.findall(r"^(NCCL_\w+)=", file.read(), re.MULTILINE)
    return names

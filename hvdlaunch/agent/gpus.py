"""Ask nvidia-smi about this host's GPUs. It runs as a child, since a sick driver hangs callers."""

import contextlib
import glob
import os
import re
from typing import Any, Dict, List, Optional, Tuple

from hvdlaunch.agent.children import run

DEADLINE_SECONDS = 10
_NVIDIA = "0x10de"
_DISPLAY_CLASSES = ("0x0300", "0x0302")


def find_gpus(env: Dict[str, str]) -> Dict[str, Any]:
    """The GPU fields of `HostFacts`."""
    facts: Dict[str, Any] = {"gpus": [], "visible_devices": env.get("CUDA_VISIBLE_DEVICES")}
    facts["granted_devices"] = os.environ.get("HVDLAUNCH_GRANTED_GPUS")
    try:
        rows, problem = _query("gpu", "index,uuid,memory.total,name", env)
    except OSError:
        on_bus = _on_pci_bus()
        problem = "it has an NVIDIA card, but nvidia-smi is not on its PATH" if on_bus else None
        return {**facts, "nvidia_hardware": on_bus, "gpu_problem": problem}
    users = _query("compute-apps", "gpu_uuid,pid,used_memory,process_name", env)[0] if rows else []
    for index, uuid, memory, name in rows:
        if index.isdigit() and uuid.startswith("GPU-"):
            processes = [
                [int(pid), program, _number(used)]
                for gpu, pid, used, program in users
                if gpu == uuid and pid.isdigit()
            ]
            facts["gpus"].append(
                {
                    "index": int(index),
                    "uuid": uuid,
                    "name": name,
                    "memory_mib": _number(memory),
                    "processes": processes,
                }
            )
    # Images carry nvidia-smi onto machines that have no card, where it says one of these.
    no_card = re.search("No devices were found|couldn't communicate with", problem or "")
    hardware = bool(facts["gpus"]) or bool(problem and not no_card) or _on_pci_bus()
    return {**facts, "nvidia_hardware": hardware, "gpu_problem": problem}


def _query(kind: str, fields: str, env: Dict[str, str]) -> Tuple[List[List[str]], Optional[str]]:
    """The rows of a query, whose last field may hold commas, and any complaint."""
    command = ["nvidia-smi", f"--query-{kind}={fields}", "--format=csv,noheader,nounits"]
    status, output = run(command, DEADLINE_SECONDS, env)
    if status is None:
        return [], f"nvidia-smi did not answer within {DEADLINE_SECONDS} s"
    rows, other = [], []
    for line in filter(None, map(str.strip, output.splitlines())):
        cells = line.split(", ", fields.count(","))
        if len(cells) > fields.count(",") and re.match(r"\d+$|GPU-|MIG-", cells[0]):
            rows.append(cells)
        else:
            other.append(line)
    complaint = "nvidia-smi says: " + (" ".join(other)[:500] or f"status {status}")
    return rows, complaint if status or (other and not rows) else None


def _number(text: str) -> Optional[int]:
    return int(text) if text.isdigit() else None


def _on_pci_bus() -> bool:
    for device in glob.glob("/sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError), open(device + "/vendor") as vendor, open(
            device + "/class"
        ) as kind:
            if vendor.read().strip() == _NVIDIA and kind.read().startswith(_DISPLAY_CLASSES):
                return True
    return False

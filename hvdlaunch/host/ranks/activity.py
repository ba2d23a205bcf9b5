"""Tell the launcher now and then what each rank is doing: its CPU, its disk and its GPU."""

import contextlib
import os
import threading
import time
from typing import Callable, Dict, List, NamedTuple, Set

from hvdlaunch.host.probes import gpus
from hvdlaunch.host.system import processes
from hvdlaunch.shared.protocol.notices import Activity, Pulse
from hvdlaunch.shared.protocol.record import Message
from hvdlaunch.shared.protocol.wire import HOROVOD_THREAD

# These spin while they wait, so their work says nothing about the script's. The last polls
# the GPU for TensorFlow, which it would do for ever behind a collective that hangs.
_WAITING_THREADS = (HOROVOD_THREAD.encode(), b"NCCL", b"cuda", b"tf_Device_Event")
_HOOK_SECONDS = 3.0  # A forked rank has TensorFlow before its hook can report.
_GPU_PERIODS = 3  # nvidia-smi is slow, so it is asked less often.


class Usage(NamedTuple):
    cpu_seconds: float = 0.0
    io_bytes: int = 0
    frozen: bool = False


def _task(path: str) -> Usage:
    """Return the usage of a process with its reaped children, or of one thread."""
    with open(path + "/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    ticks = sum(map(int, fields[11:13] if "/task/" in path else fields[11:15]))
    moved = 0
    with contextlib.suppress(OSError), open(path + "/io", "rb") as file:
        moved = sum(
            int(line.split()[1])
            for line in file
            if line.startswith((b"rchar", b"wchar", b"read_bytes"))
        )
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), moved, fields[0] in (b"T", b"t"))


def usage_of(pids: List[int]) -> Usage:
    cpu, moved, frozen = 0.0, 0, False
    for pid in pids:
        with contextlib.suppress(OSError):
            whole = _task(f"/proc/{pid}")
            cpu, moved, frozen = (
                cpu + whole.cpu_seconds,
                moved + whole.io_bytes,
                frozen or whole.frozen,
            )
            for thread in set(os.listdir(f"/proc/{pid}/task")) - {str(pid)}:
                path = f"/proc/{pid}/task/{thread}"
                with contextlib.suppress(OSError), open(path + "/comm", "rb") as name:
                    if name.read().startswith(_WAITING_THREADS):
                        part = _task(path)
                        cpu, moved = cpu - part.cpu_seconds, moved - part.io_bytes
    return Usage(cpu, moved, frozen)


def _has_tensorflow(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
        return b"/_pywrap_tensorflow_internal" in file.read()
    return False


class PulseSender(threading.Thread):
    """The caller keeps `pids` up to date. `uuids` has the GPU of each rank that has one."""

    def __init__(
        self,
        seconds: float,
        uuids: Dict[int, str],
        env: Dict[str, str],
        send: Callable[[Message], None],
    ) -> None:
        super().__init__(daemon=True)
        self.pids: Dict[int, int] = {}
        self.without_hook: Set[int] = set()
        """The ranks from which no report has come."""
        self.over = threading.Event()
        self._seconds, self._uuids, self._env, self._send = seconds, uuids, env, send

    def run(self) -> None:
        before: Dict[int, Usage] = {}
        has_library_since: Dict[int, float] = {}
        use: Dict[str, str] = {}
        then, periods = time.monotonic(), 0
        while not self.over.wait(self._seconds):
            if self._uuids and periods % _GPU_PERIODS == 0:
                use = {
                    row[0]: row[1] for row in gpus.query("gpu", "uuid,utilization.gpu", self._env)
                }
            children, now = processes.children(), time.monotonic()
            ranks = []
            for rank, pid in list(self.pids.items()):
                family = [pid, *processes.descendants(pid, children)]
                usage, last = usage_of(family), before.get(rank, Usage())
                has_library = rank in self.without_hook and any(map(_has_tensorflow, family))
                before[rank] = usage
                unhooked = now - has_library_since.setdefault(rank, now) if has_library else 0
                percent = use.get(self._uuids.get(rank, ""), "")
                ranks.append(
                    Activity(
                        rank,
                        cores=max(0.0, usage.cpu_seconds - last.cpu_seconds) / (now - then),
                        io_per_second=max(0, usage.io_bytes - last.io_bytes) / (now - then),
                        frozen=usage.frozen,
                        gpu_percent=int(percent) if percent.isdigit() else None,
                        lacks_hook=unhooked >= _HOOK_SECONDS and rank in self.without_hook,
                    )
                )
            self._send(Pulse(ranks))
            then, periods = now, periods + 1

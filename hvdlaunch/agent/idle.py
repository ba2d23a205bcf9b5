"""Notice a rank that burns CPU while its GPU does nothing."""

import contextlib
import os
import threading
import time
from typing import Callable, Dict

from hvdlaunch.agent import gpus, processes
from hvdlaunch.wire import Message

_SAMPLES = 20  # in one period
_IDLE_PERCENT = 1
_BUSY_CORES = 0.5  # Horovod's own thread takes up to 0.4 while it waits.


class IdleWatch(threading.Thread):
    """`pids` is kept up to date by the caller. Each rank is reported at most once."""

    def __init__(
        self,
        uuids: Dict[int, str],
        pids: Dict[int, int],
        seconds: float,
        env: Dict[str, str],
        send: Callable[[Message], None],
    ) -> None:
        super().__init__(daemon=True)
        self.over = threading.Event()
        self._uuids, self._pids, self._seconds, self._env, self._send = (
            uuids,
            pids,
            seconds,
            env,
            send,
        )

    def run(self) -> None:
        since = dict.fromkeys(self._uuids, (time.monotonic(), 0.0))
        while since and not self.over.wait(self._seconds / _SAMPLES):
            use = {row[0]: row[1] for row in gpus.query("gpu", "uuid,utilization.gpu", self._env)}
            for rank, (start, cpu_at_start) in list(since.items()):
                now, cpu = time.monotonic(), self._cpu_seconds(rank)
                percent = use.get(self._uuids[rank], "")
                if not percent.isdigit() or int(percent) > _IDLE_PERCENT:
                    since[rank] = now, cpu
                elif now - start >= self._seconds:
                    since[rank] = now, cpu
                    cores = (cpu - cpu_at_start) / (now - start)
                    if cores >= _BUSY_CORES:
                        self._send({"type": "idle", "rank": rank, "cores": cores})
                        del since[rank]

    def _cpu_seconds(self, rank: int) -> float:
        ticks = 0
        root = self._pids.get(rank)
        for pid in [root, *processes.descendants(root)] if root else []:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
                ticks += sum(map(int, file.read().rpartition(b")")[2].split()[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")

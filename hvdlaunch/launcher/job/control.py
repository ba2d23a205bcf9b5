"""How other shells see and steer a live run: through files in its private `control` folder.

Files, and not a socket, because a Slurm job is watched from a login node that shares only a disk.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time

from hvdlaunch.launcher.attempt.attempt import Attempt
from hvdlaunch.launcher.attempt.monitor import describe_progress
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.runs.paths import Request, RunPaths
from hvdlaunch.launcher.runs.writer import save_json
from hvdlaunch.shared.protocol.orders import DumpStacks

STOP_CAUSE = "`hvdlaunch stop`"
LIVE_SECONDS = 2.0
_POLL_SECONDS = 0.5


class Control:
    def __init__(self, paths: RunPaths, cluster: Cluster, console: Console) -> None:
        self._paths, self._cluster, self._console = paths, cluster, console
        self._attempt: Attempt | None = None
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Control:
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._thread.is_alive():
            self._thread.join(2)
        self._console.show_status("")

    def open(self) -> None:
        shutil.rmtree(self._paths.control, ignore_errors=True)  # with any stale request
        with contextlib.suppress(OSError):
            os.mkdir(self._paths.control, 0o700)
        self._publish()
        self._thread.start()

    def follow(self, attempt: Attempt | None) -> None:
        self._attempt = attempt
        if attempt:
            attempt.on_stacks = self._publish_stacks

    def _publish_stacks(self, text: str) -> None:
        save_json(self._paths.stacks, {"time": time.time(), "text": text})

    def _serve(self) -> None:
        published = time.monotonic()
        while not self._over.wait(_POLL_SECONDS):
            if self._take("stop"):
                self._cluster.request_drain(STOP_CAUSE)
            if self._take("dump"):
                self._cluster.post(DumpStacks())
            if time.monotonic() - published >= LIVE_SECONDS:
                published = time.monotonic()
                self._publish()

    def _take(self, request: Request) -> bool:
        try:
            os.remove(self._paths.request(request))
        except OSError:
            return False
        return True

    def _publish(self) -> None:
        attempt = self._attempt
        phase, progress = (attempt.phase, attempt.progress) if attempt else ("starting", {})
        self._console.show_status(describe_progress(phase, progress))
        live = {
            "time": time.time(),
            "machine": os.uname().nodename,
            "phase": phase,
            "progress": progress,
        }
        save_json(self._paths.live, live)

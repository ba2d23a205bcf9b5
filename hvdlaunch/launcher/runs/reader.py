"""A run as another shell sees it: finding it, its state, its logs, and requests to its launcher."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import time
from collections.abc import Iterator
from typing import Any

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.launcher.runs.paths import RUNS, Request, RunPaths, registry
from hvdlaunch.launcher.runs.writer import read_record

_STALE_SECONDS = 90  # A network file system may show a file's old content for a minute.
_STACK_SECONDS = 20


def _read_json(path: str) -> Any:
    with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        return json.load(file)


def _is_run(folder: str) -> bool:
    paths = RunPaths(folder)
    return os.path.exists(paths.record) or os.path.exists(paths.head_pointer)


def _last_start(folder: str) -> float:
    """Return when a launcher last started. Each opens the lock for writing as it starts."""
    lock = RunPaths(folder).lock
    return os.path.getmtime(lock if os.path.exists(lock) else folder)


def find_folder(name: str | None) -> str:
    """Find a run by path or name, or else the latest. Look in this directory first."""
    if name and _is_run(name):
        return name
    for parent in (RUNS, registry()):
        folders = filter(_is_run, map(os.path.realpath, glob.glob(glob.escape(parent) + "/*")))
        if matches := [folder for folder in folders if name in (None, os.path.basename(folder))]:
            return max(matches, key=_last_start)
    if name and os.path.isdir(name) and not os.access(name, os.R_OK | os.X_OK):
        raise UsageError(f"{name} belongs to another user")
    raise UsageError(
        f"there is no run named {name}" if name else "there is no run yet",
        "give a run's name or its folder",
    )


class Run:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.paths = RunPaths(folder)

    def refresh(self, logs: bool = False) -> None:
        """The folder is the launcher's own, so there is nothing to bring up to date."""

    @property
    def record(self) -> dict[str, Any]:
        record = read_record(self.folder)
        if record is None:
            raise UsageError(f"{self.folder} holds no run any more")
        return record

    def plan(self, attempt: int) -> dict[str, Any]:
        return _read_json(self.paths.plan(attempt)) or {
            "ranks": [],
            "hosts": [],
        }

    def status(self) -> dict[str, Any]:
        live = _read_json(self.paths.live) or {}
        alive, record = self._has_launcher(live), self.record  # in this order, as it may end now
        state = "lost" if record["state"] == "running" and not alive else record["state"]
        attempt = len(record["attempts"]) - 1
        return {
            "format": 1,
            "name": record["name"],
            "run_dir": os.path.abspath(self.folder),
            "state": state,
            "status": record["status"],
            "attempt": attempt,
            "size": len(self.plan(attempt)["ranks"]),
            "report": record.get("report") if state != "running" else None,
            **(
                {"phase": live.get("phase"), **live.get("progress", {})}
                if state == "running"
                else {}
            ),
        }

    def _has_launcher(self, live: dict[str, Any]) -> bool:
        """Return whether the launcher is alive.

        The lock shows it at once, but only on its machine.
        """
        if live.get("machine", os.uname().nodename) == os.uname().nodename:
            with contextlib.suppress(OSError), open(self.paths.lock) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
                return False
        return bool(time.time() - live.get("time", 0) < _STALE_SECONDS)

    @property
    def running(self) -> bool:
        self.refresh()
        return bool(self.status()["state"] == "running")

    def request(self, what: Request) -> None:
        try:
            open(self.paths.request(what), "w").close()
        except OSError as error:
            raise HostError(f"cannot reach the run in {self.folder}: {error.strerror}") from None

    def stacks(self) -> str:
        path = self.paths.stacks
        old = _read_json(path)
        self.request("dump")
        deadline = time.monotonic() + _STACK_SECONDS
        while (dump := _read_json(path)) == old:
            if time.monotonic() > deadline:
                raise HostError(
                    f"the launcher sent no stacks within {_STACK_SECONDS} s", "try again"
                )
            time.sleep(0.1)
            self.refresh()
        return str(dump["text"])

    def output(self, only: int | None, follow: bool) -> Iterator[tuple[str, bytes]]:
        """Yield whole lines and their prefix, of the last attempt, and with `follow` later ones."""
        attempt = len(self.record["attempts"]) - 1
        if only is not None and only >= len(self.plan(attempt)["ranks"]):
            raise UsageError(f"the run has no rank {only}", "ranks count from 0")
        places: dict[str, int] = {}
        while True:
            more = follow and self.running
            self.refresh(logs=True)
            latest = len(self.record["attempts"]) - 1
            for rank in self.plan(attempt)["ranks"]:
                if only in (None, rank["rank"]):
                    path = self.paths.rank_log(attempt, rank["rank"])
                    for lines in _new_lines(path, places):
                        yield f"[{rank['host']}:{rank['rank']}] ", lines
            if attempt < latest:
                attempt += 1
            elif more:
                time.sleep(0.25)
            else:
                return


def _new_lines(path: str, places: dict[str, int]) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(places.get(path, 0))
        while (lines := b"".join(file.readlines(1 << 18))).endswith(b"\n"):
            places[path] = file.tell()
            yield lines

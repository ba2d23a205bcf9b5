"""A run whose launcher is on a head, seen through a copy of its folder that is kept up to date."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.job.control import control_path
from hvdlaunch.launcher.job.head import host_from
from hvdlaunch.launcher.runs.reader import Run, find_folder
from hvdlaunch.launcher.runs.writer import POINTER

_LOGIN_SECONDS = 12
_REPLACED = re.compile(r"control/(live|stacks)")
_APPENDED = re.compile(r"attempt-\d+/(plan\.json|events\.jsonl|rank-\d+\.log)")


@contextlib.contextmanager
def open_run(name: str | None) -> Iterator[Run]:
    folder = find_folder(name)
    if not os.path.exists(os.path.join(folder, POINTER)):
        yield Run(folder)
        return
    with open(os.path.join(folder, POINTER), encoding="utf-8") as file:
        pointer = json.load(file)
    with Cluster() as cluster:
        cluster.connect([host_from(pointer["login"])], _LOGIN_SECONDS)
        run = _Mirror(folder, cluster, pointer)
        run.refresh()
        yield run


class _Mirror(Run):
    def __init__(self, folder: str, cluster: Cluster, pointer: dict[str, Any]) -> None:
        super().__init__(folder)
        self._cluster = cluster
        self._head, self._remote = pointer["login"]["name"], pointer["folder"]

    def refresh(self, logs: bool = False) -> None:
        """The record is read first, so that the logs are never older than the state."""
        self._copy("run.json", replace=True)
        sizes = self._cluster.ask({self._head: {"type": "sizes", "folder": self._remote}})[
            self._head
        ]
        for name, size in sizes.items():
            path = os.path.join(self.folder, name)
            behind = not os.path.exists(path) or os.path.getsize(path) < size
            if _REPLACED.fullmatch(name):
                self._copy(name, replace=True)
            elif behind and _APPENDED.fullmatch(name) and (logs or not name.endswith(".log")):
                self._copy(name, replace=False)

    def request(self, what: str) -> None:
        empty = transfer.Upload(control_path("", what), 0o600, bytes)
        transfer.upload(self._cluster, {self._head: self._remote}, [empty])

    def _copy(self, name: str, replace: bool) -> None:
        """Through a file of this process's own, or in place, so that shells can watch together."""
        path = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        target = f"{path}.{os.getpid()}" if replace else path
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            start = file.seek(0, os.SEEK_END)
            file.writelines(
                transfer.download(self._cluster, self._head, f"{self._remote}/{name}", start)
            )
        os.replace(target, path)

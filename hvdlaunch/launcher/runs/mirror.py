"""A run whose launcher is on a head, seen through a copy of its folder that is kept up to date."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.runs.paths import Request, RunPaths
from hvdlaunch.launcher.runs.reader import Run, find_folder
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.shared.protocol.questions import ListSizes

_LOGIN_SECONDS = 12


@contextlib.contextmanager
def open_run(name: str | None) -> Iterator[Run]:
    folder = find_folder(name)
    if not os.path.exists(RunPaths(folder).head_pointer):
        yield Run(folder)
        return
    with open(RunPaths(folder).head_pointer, encoding="utf-8") as file:
        pointer = json.load(file)
    with Cluster() as cluster:
        cluster.connect([HostSpec.from_json(pointer["login"])], _LOGIN_SECONDS)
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
        self._copy(RunPaths().record, replace=True)
        sizes = self._cluster.ask({self._head: ListSizes(self._remote)})[self._head]
        for name, size in sizes.items():
            path = os.path.join(self.folder, name)
            behind = not os.path.exists(path) or os.path.getsize(path) < size
            if RunPaths.is_replaced(name):
                self._copy(name, replace=True)
            elif behind and RunPaths.only_grows(name, logs):
                self._copy(name, replace=False)

    def request(self, what: Request) -> None:
        empty = transfer.Upload(RunPaths().request(what), 0o600, bytes)
        transfer.upload(self._cluster, {self._head: self._remote}, [empty])

    def _copy(self, name: str, replace: bool) -> None:
        """Copy a file in place or through a private temporary file, so several shells can watch."""
        path = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        target = f"{path}.{os.getpid()}" if replace else path
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            start = file.seek(0, os.SEEK_END)
            file.writelines(
                transfer.download(self._cluster, self._head, f"{self._remote}/{name}", start)
            )
        os.replace(target, path)

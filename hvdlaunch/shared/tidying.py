"""Find and remove what a run has left in its folder, on the launcher's machine or on a host."""

import contextlib
import json
import os
import re
from typing import Iterator

from hvdlaunch.shared import owned
from hvdlaunch.shared.protocol.questions import TidyRun


def tidy(request: TidyRun, folder: str) -> int:
    """Return the size of the run's files. No link is followed."""
    if os.path.islink(folder) or _is_another_runs(folder, request.run):
        return 0
    size, parents = 0, set()
    for relative in list(_files_in(folder)):
        path = os.path.join(folder, relative)
        if re.fullmatch(request.files, relative, re.DOTALL):
            with contextlib.suppress(FileNotFoundError):
                size += os.lstat(path).st_size
            if request.removes:
                owned.remove_file(path, re.escape(relative))
            while os.path.dirname(relative):
                relative = os.path.dirname(relative)
                parents.add(relative)
    if request.removes and request.is_whole:
        owned.remove_folder(folder, r"\.hvdlaunch/runs/[^/]+")
    elif request.removes:
        for relative in sorted(parents, reverse=True):
            owned.remove_if_empty(os.path.join(folder, relative))
    return size


def _is_another_runs(folder: str, run: str) -> bool:
    try:
        with open(os.path.join(folder, "run.json"), encoding="utf-8") as file:
            return bool(run and json.load(file)["id"] != run)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _files_in(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in files + links)

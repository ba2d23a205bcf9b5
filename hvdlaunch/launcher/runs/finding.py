"""Find the run that a name means. This directory's runs come before those of other projects."""

from __future__ import annotations

import contextlib
import glob
import os

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.runs.paths import RUNS, registry
from hvdlaunch.launcher.runs.reader import Run


def _here() -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return "/(deleted)"


def _folders() -> list[str]:
    """Return the folder of every run that this user has started, whether or not it still exists."""
    parents = (os.path.join(_here(), RUNS), registry())
    entries = (entry for parent in parents for entry in glob.glob(glob.escape(parent) + "/*"))
    return list(dict.fromkeys(map(os.path.realpath, entries)))


def _is_in_this_project(folder: str) -> bool:
    return os.path.dirname(folder) == os.path.realpath(os.path.join(_here(), RUNS))


def _is_named(run: Run, name: str | None) -> bool:
    if name in (None, os.path.basename(run.folder)):
        return True
    with contextlib.suppress(UsageError):
        return not run.folder.endswith(f"{RUNS}/{os.path.basename(run.folder)}") and bool(
            run.record["name"] == name
        )
    return False


def known_runs(
    name: str | None = None, everywhere: bool = False, or_others: bool = True
) -> list[Run]:
    """Return this directory's runs, or all if it has none of that name. The latest is first."""
    named = [run for run in map(Run, _folders()) if _is_named(run, name)]
    starts = {run: run.last_start() for run in named if run.exists}
    own = [
        run
        for run, (_, directory) in starts.items()
        if _is_in_this_project(run.folder) or directory == _here()
    ]
    was_here = any(_is_in_this_project(run.folder) for run in named)
    chosen = starts if everywhere or (or_others and not (own or was_here)) else own
    return sorted(chosen, key=lambda run: starts[run][0], reverse=True)


def candidates(name: str | None) -> list[Run]:
    """Return the runs that the name or the path may mean, the likeliest first."""
    if name and (os.path.isabs(name) or os.path.isdir(_here())) and Run(name).exists:
        with contextlib.suppress(UsageError):  # A folder's own run.json must not hide a run.
            if Run(name).head_pointer or Run(name).record:
                return [Run(name)]
        return known_runs(name) or [Run(name)]
    if runs := known_runs(name):
        return runs
    if name and os.path.isdir(name) and not os.access(name, os.R_OK | os.X_OK):
        raise UsageError(f"{name} belongs to another user")
    raise UsageError(
        f"there is no run named {name}" if name else "there is no run yet",
        "give a run's name or its folder; `hvdlaunch runs --all` lists them",
    )

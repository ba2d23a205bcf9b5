"""When a run goes on on other hosts, bring its checkpoints and its folder along."""

from __future__ import annotations

import functools
import os
from typing import Any

from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.runs.reader import Run
from hvdlaunch.launcher.runs.writer import RunDirectory
from hvdlaunch.shared.checkpoint_names import name_of
from hvdlaunch.shared.protocol.questions import ExamineFiles, ListFiles
from hvdlaunch.shared.run_folders import holds_workdir
from hvdlaunch.shared.text import count, size_of


def bring_along(cluster: Cluster, plan: LaunchPlan, run: RunDirectory, console: Console) -> None:
    """Copy from the last first host to the new one. What is there already stays."""
    stored, new = Run(run.path), plan.hosts[0]
    if not plan.run.attempt or stored.record["id"] != plan.run.id or stored.record.get("slurm"):
        return
    last = stored.plan(plan.run.attempt - 1)["hosts"][:1]
    if not last or last[0]["name"] == new.name:
        return
    old = last[0]
    moved = functools.partial(_moved, old, new.facts.workdir, new.run_dir)
    saved = list(map(moved, plan.run.saved))
    found = cluster.ask({new.name: ExamineFiles(saved, reads=False)})[new.name]
    if saved and not any(each.problem for each in found.values()):
        return
    is_guest = not cluster.has(old["name"])
    login = next(login for login, _ in stored.hosts() if login.name == old["name"])
    if is_guest and (problems := cluster.try_to_connect([login], plan.spec.connect_timeout)):
        reason = problems[login.name][0]
        console.warn(f"the run's files on {login.name} cannot be brought along: {reason}")
    else:
        _copy(cluster, plan, run, old, console)
    cluster.release([login.name] if is_guest and cluster.has(login.name) else [])


def _moved(old: dict[str, Any], workdir: str, run_dir: str, path: str) -> str:
    for before, after in ((old["run_dir"], run_dir), (old["workdir"], workdir)):
        if path.startswith(before + "/"):
            return after + path.removeprefix(before)
    return path


def _copy(
    cluster: Cluster, plan: LaunchPlan, run: RunDirectory, old: dict[str, Any], console: Console
) -> None:
    source, new = old["name"], plan.hosts[0]
    is_shared = holds_workdir(old["run_dir"], old["workdir"])
    folders = [*map(os.path.dirname, plan.run.saved), *[old["run_dir"]] * (not is_shared)]

    def is_wanted(path: str) -> bool:
        if name := name_of(path):
            return name.run == plan.run.id
        inside = os.path.relpath(path, old["run_dir"])
        return not (is_shared or inside.startswith("../") or run.paths.is_own(inside))

    listed = cluster.ask({source: ListFiles(old["workdir"], folders)})[source]
    targets = {
        path: _moved(old, new.facts.workdir, new.run_dir, path)
        for path, problem in listed.items()
        if not problem and is_wanted(path)
    }
    here = cluster.ask({source: ExamineFiles(list(targets), reads=False)})[source]
    there = cluster.ask({new.name: ExamineFiles(list(targets.values()), reads=False)})[new.name]
    missing = [path for path in targets if there[targets[path]].is_gone and not here[path].problem]
    if missing:
        size = size_of(sum(here[path].size for path in missing))
        console.say(f"copying {count(len(missing), 'file')} ({size}) from {source} to {new.name}")

        def read(path: str) -> bytes:
            return b"".join(transfer.download(cluster, source, path))

        uploads = (transfer.Upload(targets[p], 0o600, functools.partial(read, p)) for p in missing)
        transfer.upload(cluster, {new.name: "/"}, uploads)

"""Copy a run's folder and checkpoints to this machine, from each host that has its own."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.launcher.runs.reader import Run
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.protocol.questions import ListFiles
from hvdlaunch.shared.text import count

_LOGIN_SECONDS = 12


def fetch(run: Run, paths: list[str], say: Callable[[str], None]) -> bool:
    """Copy the files to `hosts/HOST` in the run's folder. Return whether every host was reached."""
    record = run.record
    logins = {host["name"]: host for host in record.get("spec", {}).get("hosts", [])}
    plans = [run.plan(attempt) for attempt in range(len(record["attempts"]))]
    places = {host["name"]: host for plan in plans for host in plan["hosts"]}
    if record.get("slurm"):
        say("a Slurm job's nodes cannot be reached from outside it; look on their shared disk")
        return True
    hosts = [
        HostSpec(
            name,
            python=place["python"],
            **{key: logins.get(name, {}).get(key) for key in ("user", "port", "key", "wrapper")},
        )
        for name, place in places.items()
    ]
    asked, missing, paths = paths, set(paths), [*paths, *_saved_by(run)]
    seen: set[tuple[str, str | None]] = set()
    with Cluster() as cluster:
        absent = cluster.try_to_connect(hosts, _LOGIN_SECONDS)
        for name, place in places.items():
            if name in absent:
                say(f"{name} is left out: {absent[name][0]}")
                continue
            question = ListFiles(place["workdir"], [place["run_dir"], *paths])
            fetched = 0
            for path, digest in cluster.ask({name: question})[name].items():
                missing -= {each for each in missing if _lies_in(path, each, place["workdir"])}
                relative = _place_of(path, place)
                if relative is None:
                    continue
                target = os.path.join(run.paths.fetched_from(name), relative)
                # What a shared disk shows here already, or another host has given, is not copied.
                if (relative, digest) not in seen and digest not in map(checksum, (path, target)):
                    is_asked = any(_lies_in(path, each, place["workdir"]) for each in asked)
                    if _is_final(run, target) and not is_asked:
                        say(f"{name}: {path} has changed since the run ended, so {target} is kept")
                        continue
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    with open(target + ".partial", "wb") as file:
                        file.writelines(transfer.download(cluster, name, path))
                    os.replace(target + ".partial", target)
                    fetched += 1
                seen.add((relative, digest))
            where = f" to {run.paths.fetched_from(name)}" if fetched else ""
            say(f"{name}: fetched {count(fetched, 'file')}{where}")
    if missing and not absent:
        raise UsageError(f"no host has a file at {', '.join(sorted(missing))}", "check --path")
    if not (seen or os.path.exists(run.paths.fetched_from(""))):
        say("the run saved nothing that hvdlaunch knows of; name the results with --path")
    return not absent


def _is_final(run: Run, copy: str) -> bool:
    """Tell whether the copy was made after the run's end. A later run may use the same path."""
    has_ended = run.record["state"] != "running" and os.path.exists(copy)
    return has_ended and os.path.getmtime(copy) > os.path.getmtime(run.paths.record)


def _lies_in(path: str, asked: str, workdir: str) -> bool:
    if asked.startswith("~"):  # Only the host knows where that is.
        return asked[1:].rstrip("/") in path
    return PurePosixPath(path).is_relative_to(os.path.normpath(os.path.join(workdir, asked)))


def _place_of(path: str, host: dict[str, Any]) -> str | None:
    """Return where a host's file goes below its folder here, or None if it is hvdlaunch's own."""
    file = PurePosixPath(os.path.normpath("/" + path.lstrip("/")))
    if file.is_relative_to(host["run_dir"]):
        inside = file.relative_to(host["run_dir"])
        return None if RunPaths.is_own(str(inside)) else str(inside)
    return str(file.relative_to(host["workdir"] if file.is_relative_to(host["workdir"]) else "/"))


def _saved_by(run: Run) -> set[str]:
    """Return the folders of its checkpoints, and the models that its script saved."""
    paths = set()
    for attempt in range(len(run.record["attempts"])):
        log = run.paths.events(attempt)
        if os.path.exists(log):
            with open(log, encoding="utf-8") as file:
                for event in (json.loads(line) for line in file if line.endswith("\n")):
                    if event["kind"] == "checkpointed":
                        paths.add(os.path.dirname(event["detail"]["path"]))
                    elif event["kind"] == "saved":
                        paths.add(event["detail"]["path"])
    return paths

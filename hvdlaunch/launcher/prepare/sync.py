"""`--sync`: send the launcher's directory to the hosts that lack it. Nothing is ever lost."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.commands import script_of
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.ranges import fold
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from hvdlaunch.launcher.transport.bootstrap import workdir_of
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.protocol.questions import ReconcileFiles, SyncChanges
from hvdlaunch.shared.text import count

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILES = 50_000
_NEVER = (".git", ".hvdlaunch", "__pycache__")
_RECORD = ".hvdlaunch/synced.json"
Rules = list[tuple[Path, "GitIgnoreSpec"]]


def project_files(spec: JobSpec) -> dict[str, int]:
    """Return the size of each file to be sent, by its path."""
    root = Path.cwd()
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = [
        rule
        for folder in reversed(root.parents)
        if folder.is_relative_to(top)
        for rule in _rules_in(folder)
    ]
    files: dict[str, int] = {}
    total = 0
    for path in _walk(root, rules):
        total += files.setdefault(str(path.relative_to(root)), path.stat().st_size)
        if total > spec.sync_limit * 1e6 or len(files) > MAX_FILES:
            sizes: Counter[str] = Counter()
            for name, size in files.items():
                sizes[name.partition("/")[0]] += size
            largest = ", ".join(
                f"{name} ({size / 1e6:.0f} MB)" for name, size in sizes.most_common(3)
            )
            raise UsageError(
                f"--sync sends at most {spec.sync_limit:g} MB in {MAX_FILES:,} files, and this "
                f"directory has more, above all in {largest}",
                "list data and results in .gitignore, or raise --sync-limit",
            )
    return files


def _rules_in(folder: Path) -> Rules:
    from pathspec import GitIgnoreSpec

    path = folder / ".gitignore"
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
    return [(folder, GitIgnoreSpec.from_lines(lines))] if lines else []


def _walk(folder: Path, rules: Rules) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        slash = "/" if path.is_dir() else ""
        ignored = (
            own.check_file(f"{path.relative_to(base)}{slash}").include
            for base, own in reversed(rules)
        )
        if path.name in _NEVER or next((each for each in ignored if each is not None), False):
            continue
        if not os.access(path, os.R_OK):
            continue
        if path.is_file():
            yield path
        elif slash and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _walk(path, rules)


def skipped_inputs(spec: JobSpec, files: dict[str, int]) -> list[str]:
    """Return the local files that the command or the data options name, but --sync skips."""
    arguments = [argument.rpartition("=")[2] for argument in spec.command]
    named = [
        *spec.data.values(),
        *spec.eval_data.values(),
        *(part for argument in arguments for part in argument.split(",")),
    ]
    skipped = []
    for name in dict.fromkeys(named):
        if name and not os.path.isabs(name) and os.path.exists(name):
            path = os.path.normpath(name)
            if path != "." and not any(
                each == path or each.startswith(path + "/") for each in files
            ):
                skipped.append(name)
    return skipped


def sync(
    cluster: Cluster,
    spec: JobSpec,
    hosts: Sequence[HostSpec],
    files: dict[str, int],
    console: Console,
) -> None:
    if skipped := skipped_inputs(spec, files):
        console.warn(
            f"--sync skips {', '.join(skipped)} (ignored, a link, or outside this directory)\n"
            "  fix: make sure that the hosts have their own copies"
        )
    digests = {path: checksum(path) for path in files}
    folders = {host.name: workdir_of(host) for host in hosts}
    aside = f".hvdlaunch/replaced/{time.strftime('%Y%m%d-%H%M%S')}"
    answers = cluster.ask(
        {name: ReconcileFiles(folder, digests, _RECORD, aside) for name, folder in folders.items()}
    )
    record = json.dumps({"format": 1, "files": digests}).encode()

    def alike(
        paths_of: Callable[[SyncChanges], Sequence[str]],
    ) -> Iterable[tuple[tuple[str, ...], list[str]]]:
        hosts_by_paths: dict[tuple[str, ...], list[str]] = {}
        for name, answer in answers.items():
            if paths_of(answer):
                hosts_by_paths.setdefault(tuple(paths_of(answer)), []).append(name)
        return hosts_by_paths.items()

    for paths, names in alike(lambda changes: changes.kept):
        console.say(f"{fold(names)}: keeping {_some(paths)}, changed there and not here")
    for paths, names in alike(lambda changes: changes.set_aside):
        console.say(f"{fold(names)}: replacing {_some(paths)}; what was there is now in {aside}")
    for paths, names in alike(lambda changes: changes.send):
        size = sum(files[path] for path in paths)
        console.say(f"sending {count(len(paths), 'file')} ({size / 1e6:.1f} MB) to {fold(names)}")
        uploads = [
            transfer.Upload(path, os.stat(path).st_mode & 0o777, Path(path).read_bytes)
            for path in paths
        ]
        uploads.append(transfer.Upload(_RECORD, 0o600, lambda: record))
        transfer.upload(cluster, {name: folders[name] for name in names}, uploads)
    tops = {path.partition("/")[0] for path in files}
    unsent = [
        entry.name + "/"
        for entry in sorted(Path.cwd().iterdir())
        if entry.is_dir() and entry.name not in (*tops, *_NEVER) and entry.name[0] != "."
    ]
    if unsent and alike(lambda changes: changes.send):
        console.say(f"not sending {_some(unsent)}: ignored by git, a link or an environment")


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + f" and {len(paths) - 5:,} more" * (len(paths) > 5)


def stale_script(plan: LaunchPlan) -> str | None:
    """Return a warning if the hosts' script differs from the one of that name here."""
    if plan.spec.sync or any(host.spec.is_head for host in plan.hosts):
        return None
    script = script_of(plan.spec.command)
    ours = script and checksum(script)
    stale = [
        host.name
        for host in plan.hosts
        if ours and not host.spec.workdir and not ours.startswith(host.facts.script_checksum or "")
    ]
    if not stale:
        return None
    return (
        f"{script} on {fold(stale)} differs from the one here\n  fix: add --sync to send this one"
    )

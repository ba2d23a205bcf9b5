"""Copy a run's results to this machine, from each host that has its own. Each is verified first."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.runs import results
from hvdlaunch.launcher.runs.mirror import LOGIN_SECONDS
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.launcher.runs.reader import Run
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.shared import owned
from hvdlaunch.shared.checkpoint_names import name_of
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.protocol.questions import ExamineFiles, FileFacts, ListFiles
from hvdlaunch.shared.text import count
from hvdlaunch.shared.trees import place_under

_ROUNDS = 3
_CLOCK_SECONDS = 1.0  # between a launcher's signs of life
_NAMED = 10
_CHANGED = "it kept changing while it was copied"


def fetch(run: Run, paths: list[str], say: Callable[[str], None]) -> bool:
    """Copy the files to `hosts/HOST` in the run's folder. Return whether nothing was left out."""
    if run.record.get("slurm"):
        say(f"a Slurm job's nodes cannot be reached from outside it; look in {run.folder}")
        _name_copies_here(run, say)
        return True
    hosts = run.hosts()
    with Cluster() as cluster:
        absent = cluster.try_to_connect([login for login, _ in hosts], LOGIN_SECONDS)
        fetching = _Fetch(run, cluster, paths, say)
        for login, place in hosts:
            if login.name in absent:
                say(f"{login.name} is left out: {absent[login.name][0]}")
            else:
                fetching.from_host(place)
    if fetching.missing and not absent:
        missing = ", ".join(sorted(fetching.missing))
        raise UsageError(f"no host has a file at {missing}", "check --path")
    if not (_name_copies_here(run, say) or os.path.exists(run.paths.fetched)):
        say(
            f"what the run saved is on this machine already, as in {fetching.example}"
            if fetching.example
            else "the run saved nothing that hvdlaunch knows of; name the results with --path"
        )
    return not absent and fetching.is_complete


def _name_copies_here(run: Run, say: Callable[[str], None]) -> bool:
    folders = {
        Path(paths.kept(run.record["id"], login.name)).resolve()
        for login, place in run.hosts()
        for paths in (run.paths, RunPaths(place["run_dir"]))
    }
    copies = sorted(str(path) for each in folders for path in each.rglob("*") if path.is_file())
    if copies:
        shown = [*copies[:_NAMED], *[f"and {len(copies) - _NAMED:,} more"] * (len(copies) > _NAMED)]
        say("this machine has the run's own copies of what it wrote:\n  " + "\n  ".join(shown))
    return bool(copies)


class _Fetch:
    def __init__(
        self, run: Run, cluster: Cluster, asked: list[str], say: Callable[[str], None]
    ) -> None:
        self._run, self._cluster, self._asked, self._say = run, cluster, asked, say
        self._record = run.record
        self._is_live = run.may_be_live
        ends = (each.get("ended", 0) for each in self._record["attempts"])
        self._ended = max([time.time() - run.silence, *ends])
        self._results = None if self._is_live else results.read(run.paths, self._record["id"])
        self.missing, self.is_complete, self.example = set(asked), True, ""
        self.seen: set[tuple[str, str | None]] = set()

    def from_host(self, host: dict[str, Any]) -> None:
        """A live run removes and rewrites files, so look again for as long as that happens."""
        name, done, fetched = host["name"], set[str](), 0
        for _ in range(_ROUNDS):
            sources, problems = self._sources(host)
            sources = {place: path for place, path in sources.items() if place not in done}
            found = self._cluster.ask({name: ExamineFiles(list(sources.values()))})[name]
            for place, path in sources.items():
                target = os.path.join(self._run.paths.fetched_from(name), place)
                facts, is_new = found[path], False
                # What a shared disk shows here already, or another host has given, is not copied.
                is_here = facts.checksum and (
                    (place, facts.checksum) in self.seen
                    or facts.checksum in (checksum(path, facts.size), checksum(target))
                )
                if not is_here:
                    if why := self._why_not(host, path, facts, target):
                        problems[path] = why
                        continue
                    is_new = self._download(name, path, facts, target)
                if is_here or is_new:
                    done.add(place)
                    self.example = path
                    self.seen.add((place, facts.checksum))
                else:
                    problems[path] = _CHANGED
                if is_new and facts.is_open:
                    self._say(f"{name}: {path} is still being written, so {target} may be a part")
                fetched += is_new
            if _CHANGED not in problems.values():
                break
        for path, why in problems.items():
            self._say(f"{name}: {path} is left out: {why}")
        self.is_complete &= not problems
        where = f" to {self._run.paths.fetched_from(name)}" if fetched else ""
        if fetched or not HostSpec(name).is_local:
            self._say(f"{name}: fetched {count(fetched, 'file')}{where}")

    def _sources(self, host: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
        """Return the host's path for each place here, and the paths that cannot be had."""
        name, workdir, run_id = host["name"], host["workdir"], self._record["id"]
        kept = RunPaths(host["run_dir"]).kept(run_id, name)
        question = ListFiles(workdir, [host["run_dir"], *self._asked, *self._saved()])
        recorded = {path for own in (self._results or {}).values() for path in own}
        sources, copies, problems = {}, {}, {}
        listed = self._cluster.ask({name: question})[name]
        has_launcher = RunPaths(host["run_dir"]).record in listed
        for path, problem in listed.items():
            self.missing -= {each for each in self.missing if _lies_in(path, each, workdir)}
            checkpoint, is_inside = name_of(path), _lies_in(path, host["run_dir"], workdir)
            place = place_under(path, host["run_dir"] if is_inside else workdir)
            if _lies_in(path, kept, workdir) and not owned.is_partial(path):
                copies[place_under(path, kept)] = path
            elif (is_inside and self._run.paths.is_own(place, has_launcher)) or path in recorded:
                continue
            elif problem:
                problems[path] = problem
            elif not checkpoint or checkpoint.run == run_id or self._is_asked(path, workdir):
                sources[place] = path
        for path, result in (self._results or {}).get(name, {}).items():
            self.missing -= {each for each in self.missing if _lies_in(path, each, workdir)}
            if not (result.is_kept and place_under(path, workdir) in copies):
                copies[place_under(path, workdir)] = path
        return (copies | sources if self._is_live else sources | copies), problems

    def _saved(self) -> set[str]:
        """Return the folders of its checkpoints, and the models that no record lists yet."""
        paths = set()
        for attempt in range(len(self._record["attempts"])):
            for event in self._run.events(attempt):
                path = event["detail"].get("path")
                if event["kind"] == "checkpointed" and isinstance(path, str):
                    paths.add(os.path.dirname(path))
                elif event["kind"] == "saved" and isinstance(path, str) and self._results is None:
                    paths.add(path)
        return paths

    def _is_asked(self, path: str, workdir: str) -> bool:
        return any(_lies_in(path, each, workdir) for each in self._asked)

    def _why_not(
        self, host: dict[str, Any], path: str, facts: FileFacts, target: str
    ) -> str | None:
        has_copy = os.path.exists(target)
        result = (self._results or {}).get(host["name"], {}).get(path)
        if result and result.stamp != facts.stamp:
            return "it has changed since the run ended" + f", so {target} is kept" * has_copy
        if facts.problem:
            return _CHANGED if facts.is_gone else facts.problem
        is_own = _lies_in(path, host["run_dir"], host["workdir"])
        is_later = facts.modified > self._ended + _CLOCK_SECONDS
        if is_later and not (self._is_live or is_own or result):
            if has_copy:
                return f"it has changed since the run ended, so {target} is kept"
            if not self._is_asked(path, host["workdir"]):
                return "it has changed since the run ended; --path copies it all the same"
            self._say(f"{host['name']}: {path} was written after the run had ended")
        return None

    def _download(self, host: str, path: str, facts: FileFacts, target: str) -> bool:
        """A file that is open for writing replaces a copy only if it has just grown, as logs do."""
        with contextlib.suppress(owned.NotOurs):
            owned.make_folder(self._run.paths.fetched)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        partial, digest = owned.partial_name(target), hashlib.sha256()
        try:
            with open(partial, "xb") as file:
                for piece in transfer.download(self._cluster, host, path, size=facts.size):
                    digest.update(piece)
                    file.write(piece)
            old = checksum(target) if facts.is_open else None
            if old and old != checksum(partial, os.path.getsize(target)):
                return False
            if digest.hexdigest() == facts.checksum:
                owned.put_in_place(partial, target)
                return True
        except HostError:
            if not self._cluster.has(host):
                raise
        except OSError as error:
            raise OSError(error.errno, error.strerror, target) from None
        finally:
            owned.discard(partial)
        return False


def _lies_in(path: str, asked: str, workdir: str) -> bool:
    if asked.startswith("~"):  # Only the host knows where that is.
        return asked[1:].rstrip("/") in path
    return PurePosixPath(path).is_relative_to(os.path.normpath(os.path.join(workdir, asked)))

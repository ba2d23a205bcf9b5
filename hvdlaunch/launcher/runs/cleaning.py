"""Remove runs that have ended. In a folder that the user chose, only hvdlaunch's own files go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hvdlaunch.errors import HostError, LaunchError, UsageError
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.runs import holding
from hvdlaunch.launcher.runs.finding import candidates, known_runs
from hvdlaunch.launcher.runs.mirror import LOGIN_SECONDS, reaching
from hvdlaunch.launcher.runs.paths import is_in_runs
from hvdlaunch.launcher.runs.reader import ENDED_STATES, Run
from hvdlaunch.launcher.runs.stored import DamagedRecord, read_record
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.shared.protocol.questions import TidyRun
from hvdlaunch.shared.tidying import tidy

Say = Callable[[str], None]
_HERE = "add --here to remove only what is on this machine"


class Place(NamedTuple):
    login: HostSpec | None
    tidy: TidyRun
    size: int

    @property
    def host(self) -> str | None:
        return self.login.name if self.login else None


class Removal(NamedTuple):
    run: Run
    name: str
    state: str
    started: float
    places: list[Place]


def survey(names: Sequence[str], only_here: bool, say: Say) -> tuple[list[Removal], bool]:
    """Return what can be removed, and whether that is all that was asked for."""
    runs = [_only(name) for name in names] or known_runs(or_others=False)
    removals, is_complete = [], True
    with Cluster() as cluster:
        for run in {os.path.realpath(run.folder): run for run in runs}.values():
            try:
                removals.append(_removal(cluster, run, only_here))
            except (HostError, UsageError) as error:
                if names and isinstance(error, UsageError):
                    raise
                say(f"keeping {os.path.basename(run.folder)}: {error}")
                is_complete &= isinstance(error, UsageError)
    return removals, is_complete


def _only(name: str) -> Run:
    """A name never means another project's run here."""
    first, *others = runs = candidates(name)
    own = [run.folder for run in known_runs(name, or_others=False)]
    if others or not (first.folder == name or first.folder in own):
        folders = ", ".join(run.folder for run in runs)
        raise UsageError(f"{name} may mean {folders}", "give the run's folder")
    return first


def _removal(cluster: Cluster, run: Run, only_here: bool) -> Removal:
    if _is_damaged(run):
        whole = run.paths.removal(os.path.realpath(run.folder), [], [])
        place = Place(None, whole, tidy(whole, whole.folder) or 0)
        return Removal(run, os.path.basename(run.folder), "damaged", run.last_start()[0], [place])
    with reaching(run) if run.may_be_live else contextlib.nullcontext(run) as present:
        status, record = present.status(), present.record
    if status["state"] not in ENDED_STATES:
        raise UsageError(
            f"{status['name']} is {status['state']}", f"`hvdlaunch stop {status['name']}` ends it"
        )
    ids = {record["id"], *(each.get("run") for each in record["attempts"])}
    spec, paths = record.get("spec", {}), run.paths
    made = [paths.debug_log] * bool(spec.get("debug")) + [paths.head_pointer] * bool(
        run.head_pointer
    )
    made += [paths.launcher_log] * bool(spec.get("detach") or run.head_pointer)

    def request(folder: str) -> TidyRun:
        return paths.removal(folder, sorted(filter(None, ids)), made)

    here = os.path.realpath(run.folder)
    places = [Place(None, request(here), tidy(request(here), here) or 0)]
    folders = [] if only_here or run.record.get("slurm") else _folders_on_hosts(run)
    for login, folder in folders:
        if not (login.is_local and os.path.realpath(folder) == here):
            size = _ask(cluster, login, request(folder))
            is_shared = size == places[0].size and os.path.realpath(folder) == here
            if size is not None and not is_shared:
                places.append(Place(login, request(folder), size))
    return Removal(run, status["name"], status["state"], run.last_start()[0], places)


def _is_damaged(run: Run) -> bool:
    """Only a folder that hvdlaunch has chosen can be removed without its record."""
    try:
        read_record(run.paths)
    except DamagedRecord:
        return is_in_runs(os.path.realpath(run.folder))
    return False


def _folders_on_hosts(run: Run) -> list[tuple[HostSpec, str]]:
    folders = [(login, place["run_dir"]) for login, place in run.hosts()]
    if pointer := run.head_pointer:
        folders.append((HostSpec.from_json(pointer["login"]), pointer["folder"]))
    return folders


def _ask(cluster: Cluster, login: HostSpec, request: TidyRun) -> int | None:
    try:
        if not cluster.has(login.name):
            cluster.connect([login], LOGIN_SECONDS)
    except HostError as error:
        raise HostError(error.message, _HERE) from None
    return cluster.ask({login.name: request})[login.name]


def remove(removal: Removal, say: Say) -> bool:
    """The lock is held meanwhile, so that the run cannot start. The record goes last."""
    run, (here, *there) = removal.run, removal.places
    try:
        if run.last_start()[0] != removal.started:
            raise UsageError("it has been started again")
        hold = holding.Hold(run.paths, needs_room=False)
        try:
            with Cluster() as cluster:
                for place in there:
                    _ask(cluster, place.login or HostSpec(""), place.tidy.replace(removes=True))
            tidy(here.tidy.replace(removes=True), here.tidy.folder)
        finally:
            hold.release()
    except LaunchError as error:
        say(f"keeping {removal.name}: {error}")
        return False
    holding.unregister(run.folder)
    return True

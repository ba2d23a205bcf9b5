"""Have the hosts keep what a run writes, and warn of results that no copy protects."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Mapping, Sequence

from hvdlaunch.errors import LaunchError
from hvdlaunch.launcher.attempt.events import Event, messages_in
from hvdlaunch.launcher.cluster.cluster import Cluster, Interrupted
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job.restarts import FinishedAttempt
from hvdlaunch.launcher.masking import MASK, masked
from hvdlaunch.launcher.plan.commands import script_of
from hvdlaunch.launcher.plan.model import HostPlan, LaunchPlan
from hvdlaunch.launcher.runs import results
from hvdlaunch.launcher.runs.paths import RUNS, RunPaths
from hvdlaunch.launcher.runs.reader import Run
from hvdlaunch.launcher.runs.writer import RunDirectory
from hvdlaunch.shared.protocol import reports
from hvdlaunch.shared.protocol.orders import Keeping, KeepSaved
from hvdlaunch.shared.protocol.questions import ExamineFiles, KeepResults, Result
from hvdlaunch.shared.text import size_of, some
from hvdlaunch.shared.trees import place_under

_COPYING_SECONDS = 300
_RECENT_RUNS = 20
_ANY_RUN = RunPaths(os.path.join(RUNS, "*"))
_EVERYONES = ("/", "/tmp", "/var/tmp", "/dev/shm", "~")


def _keeping(plan: LaunchPlan, host: HostPlan, run: RunDirectory) -> Keeping:
    folder = RunPaths(host.run_dir).kept(plan.run.id, host.name)
    limit, own_files = plan.spec.keep_limit * 1e6, run.paths.own_files
    earlier = run.earlier_results and RunPaths(host.run_dir).kept(plan.run.id, run.earlier_results)
    earlier = earlier and os.path.join(earlier, host.name)
    workdir = host.facts.workdir
    return Keeping(plan.run.id, workdir, host.run_dir, own_files, folder, limit, earlier)


def _script(plan: LaunchPlan) -> str:
    return script_of(plan.spec.command) or " ".join(plan.spec.command[:1])


def on_event(cluster: Cluster, plan: LaunchPlan, run: RunDirectory, event: Event) -> None:
    if isinstance(event.what, reports.Wrote):
        host = next(host for host in plan.hosts if host.name == event.host)
        cluster.send(host.name, KeepSaved(_keeping(plan, host, run), event.what.stamps))
    else:
        run.log(event)


def keep_results(
    cluster: Cluster, run: RunDirectory, history: Sequence[FinishedAttempt], console: Console
) -> None:
    plan, events = history[-1].plan, [event for each in history for event in each.events]
    hosts = [host for host in plan.hosts if cluster.has(host.name)]
    if not (plan.spec.command and events and hosts):
        return
    saved = [each.path for each in messages_in(events, reports.Saved)]
    saved += [path for each in messages_in(events, reports.Wrote) for path in each.stamps]
    named = (argument.rpartition("=")[2] for argument in masked(plan.spec.command[1:]))
    paths = [*dict.fromkeys(saved), *(x for x in named if x[:1] != "-" and MASK not in x)]
    paths = [path for path in paths if os.path.normpath(path) not in _EVERYONES]
    found: dict[str, Mapping[str, Result]] = {}
    cluster.discard_messages()  # The signals that have ended the job may still be queued.
    try:
        for group in (hosts[:1], hosts[1:]):  # On a shared disk, the first host does it for all.
            known = {path: each.stamp for own in found.values() for path, each in own.items()}
            seconds = time.time() - events[0].time
            questions = {
                host.name: KeepResults(_keeping(plan, host, run), seconds, paths, known)
                for host in group
            }
            written = cluster.ask(questions, _COPYING_SECONDS)
            for host in group:
                found[host.name] = written[host.name].files
                if path := written[host.name].passed_over:
                    console.say(
                        f"{host.name} has too many files to look through: if the run wrote "
                        f"{place_under(path, host.facts.workdir)} or others as deep, they have no "
                        "copy. Files under {run_dir} need none"
                    )
    except LaunchError as error:
        if not (isinstance(error, Interrupted) and found):
            console.warn(f"what the run wrote has not been copied to its folder: {error.message}")
    if found:
        results.add(run.paths, plan.run.id, _script(plan), found)
    for host in (host for host in hosts if host.name in found):
        if unsafe := {path: each for path, each in found[host.name].items() if not each.is_kept}:
            console.warn(
                f"{_describe(unsafe, host)} is too large to keep a copy of, or could not be "
                f"copied, so another run can overwrite it\n  fix: {_fix(run.name, host)}"
            )


def warn_of_shared_results(
    cluster: Cluster, plan: LaunchPlan, run: RunDirectory, console: Console
) -> None:
    """Look at the files that other runs of this script have left, and that are still there."""
    _warn_of_unfinished_copies(plan, console)
    records = _recent(_ANY_RUN.results)
    own = results.read(run.paths, plan.run.id) or {}
    if run.earlier_results and any(own.values()):
        folder = RunPaths(plan.hosts[0].run_dir).kept(plan.run.id, run.earlier_results)
        console.say(
            f"{run.name} has results already; those that are written again move to {folder}"
        )
        own = {}
    for paths in (RunPaths(os.path.dirname(os.path.dirname(path))) for path in records):
        theirs, name = results.read(paths, script=_script(plan)), os.path.basename(paths.root)
        if not theirs or results.read(paths, plan.run.id):
            continue
        for host in (host for host in plan.hosts if host.name in theirs):
            files = theirs[host.name]
            unsafe = [p for p in files if not (files[p].is_kept or _is_fetched(paths, host, p))]
            if left := _still_there(cluster, host, {path: files[path] for path in unsafe}):
                console.warn(
                    f"{_describe(left, host)} is the run {name}'s only copy, and this run may "
                    f"overwrite it\n  fix: press Ctrl-C, and {_fix(name, host)}"
                )
            taken = files.keys() & own.get(host.name, {}).keys()
            if left := _still_there(cluster, host, {path: files[path] for path in sorted(taken)}):
                copies = RunPaths(host.run_dir).kept(plan.run.id, host.name)
                console.warn(
                    f"the run {name} has overwritten this run's {_describe(left, host)}"
                    f"\n  fix: if the script goes on from it, press Ctrl-C and copy it back from "
                    f"{copies}"
                )


def _recent(pattern: str) -> list[str]:
    paths = glob.glob(pattern)
    with contextlib.suppress(OSError):
        paths.sort(key=os.path.getmtime)
    return paths[-_RECENT_RUNS:]


def _warn_of_unfinished_copies(plan: LaunchPlan, console: Console) -> None:
    """A run that is live or lost has copies of its Keras models only."""
    script = script_of(plan.spec.command)
    if not script or any("{run_dir}" in word for word in plan.spec.command):
        return
    is_last = True
    for other in (Run(os.path.dirname(path)) for path in reversed(_recent(_ANY_RUN.record))):
        with contextlib.suppress(LaunchError):
            record = other.record
            command = record.get("spec", {}).get("command", ())
            if record["id"] == plan.run.id or script_of(command) != script:
                continue
            state = other.status()["state"] if record["state"] == "running" else None
            if state == "running" or (state == "lost" and is_last):
                console.warn(
                    f"the run {record['name']} of {script} is {state}, so only its Keras models "
                    "have copies. Other files that both runs write will be mixed up or replaced"
                    "\n  fix: have the script save under {run_dir}"
                )
                return
            is_last = False


def _still_there(cluster: Cluster, host: HostPlan, files: dict[str, Result]) -> dict[str, Result]:
    question = {host.name: ExamineFiles(list(files), reads=False)}
    now = cluster.ask(question)[host.name] if files else {}
    return {path: each for path, each in files.items() if now[path].stamp == each.stamp}


def _is_fetched(paths: RunPaths, host: HostPlan, path: str) -> bool:
    place = place_under(path, host.facts.workdir)
    return os.path.exists(os.path.join(paths.fetched_from(host.name), place))


def _describe(files: Mapping[str, Result], host: HostPlan) -> str:
    names = some([place_under(path, host.facts.workdir) for path in files])
    return f"{names} on {host.name} ({size_of(sum(each.size for each in files.values()))})"


def _fix(name: str, host: HostPlan) -> str:
    fetch = f"`hvdlaunch fetch {name}`, or " * (not (host.spec.is_local or host.spec.slurm))
    return f"{fetch}move it. In future, save under {{run_dir}}, or raise --keep-limit"

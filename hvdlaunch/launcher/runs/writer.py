"""A run's folder on the launcher's machine: its record, its lock, and each attempt's files."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import json
import os
import time
from typing import IO, Any

from hvdlaunch import __version__
from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.attempt.events import Event, Outcome
from hvdlaunch.launcher.debug import DebugLog
from hvdlaunch.launcher.masking import masked
from hvdlaunch.launcher.plan.describe import as_json
from hvdlaunch.launcher.plan.model import LaunchPlan, RunIdentity
from hvdlaunch.launcher.runs import history, naming
from hvdlaunch.launcher.runs.paths import RUNS, RunPaths, registry
from hvdlaunch.launcher.schedulers.slurm import batchjob
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol.reports import Checkpointed, RateSeen

RUN_FORMAT = 1
_KEPT_RATES = 32


def register(folder: str) -> None:
    """Register the run, so that `status` finds it from any directory."""
    folder = os.path.abspath(folder)
    with contextlib.suppress(OSError):
        os.makedirs(registry(), mode=0o700, exist_ok=True)
        os.symlink(
            folder, os.path.join(registry(), hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])
        )


def read_record(folder: str) -> dict[str, Any] | None:
    path = RunPaths(folder).record
    try:
        with open(path, encoding="utf-8") as file:
            record: dict[str, Any] = json.load(file)
        if record["format"] > RUN_FORMAT:
            raise UsageError(f"{path} was written by a newer hvdlaunch", "upgrade hvdlaunch")
        if isinstance(record["id"], str) and isinstance(record["attempts"], list):
            return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "choose another --name") from None
    except (ValueError, KeyError, TypeError):
        pass
    raise UsageError(
        f"{path} is damaged", "choose another --name, and add --resume to keep the checkpoints"
    )


class RunDirectory:
    """Nothing is written until `begin`, so a plan or a failed check leaves no trace."""

    def __init__(self, spec: JobSpec, debug_log: DebugLog | None = None) -> None:
        """`debug_log` moves into the folder as soon as that is claimed."""
        self._debug_log = debug_log
        new_id = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()
        # A requeued job runs the same command again, and must find the same folder.
        chain, prefix = naming.slurm_name(spec), naming.slurm_prefix(spec)
        batch = "SLURM_TASK_PID" in os.environ and not os.isatty(0)
        name = spec.name or (chain if batch else None)
        self.unfinished = None
        """The name of an earlier run of this --auto command, which this one does not go on with."""
        if spec.auto and not (name or spec.run_dir or spec.fresh):
            self.unfinished = naming.unfinished_with(spec)
        if spec.resume and self.unfinished:
            name, self.unfinished = self.unfinished, None
        self._given = spec.run_dir or os.path.join(RUNS, name or new_id)
        self.path = os.path.expanduser(self._given)
        self.paths = RunPaths(self.path)
        self._lock: IO[str] | None = None
        self._registered = False
        self._stored = read_record(self.path)
        self._record: dict[str, Any] = {"id": new_id, "attempts": [], **(self._stored or {})}
        old_chain = self._record.get("slurm") or ""
        is_same = chain == old_chain or self._record.get("typed") == naming.typed()
        requeued = prefix and old_chain.startswith(prefix) and is_same and batchjob.requeues()
        if self._record.get("command") != naming.command_of(spec):
            self._record["rates"] = []
        self._size = 0
        self._record.update(slurm=chain, typed=naming.typed(), command=naming.command_of(spec))
        if not requeued or "progressed_in" not in self._record:
            self._record["progressed_in"] = batchjob.requeues() - 1
        if spec.fresh and not requeued:  # A new identity makes the old checkpoints another run's.
            self._record.update(id=new_id, base_lr=None, base_batch_size=None, trainer=None)
            self._record.update(seed=None, split=1, rates=[])
        options = [spec.batch_size, spec.accumulate, spec.global_batch_size]
        if self._record.get("batch_options") != options:  # The user has taken it in hand.
            self._record.update(batch_options=options, split=1)
        self._seed = None
        if spec.auto and "seed" not in spec.given:
            # A run from before seeds were stored had the seed 0.
            self._seed = self._record.get("seed", 0 if self._stored else None)
            self._seed = int.from_bytes(os.urandom(3), "big") if self._seed is None else self._seed
        self._record["name"] = spec.name or os.path.basename(os.path.abspath(self.path))
        self.saves = history.Saves(self._record["id"])
        self.saves.read(self.paths, self._record["attempts"])
        self.saves.has_finished &= not requeued
        is_begun = self._stored and self._stored["id"] == self._record["id"]
        self.last_checksums: dict[str, str | None] = {}
        """Those of the manifests that the last attempt read."""
        for attempt in self._record["attempts"][-1:] if is_begun else ():
            self.last_checksums = attempt.get("data", {})

    @property
    def identity(self) -> RunIdentity:
        record = self._record
        attempt = len(record["attempts"])
        stored = record.get("base_lr"), record.get("base_batch_size")
        return RunIdentity(
            record["id"],
            self._given,
            attempt,
            *stored,
            trainer=record.get("trainer"),
            seed=self._seed,
            saved=self.saves.last,
            has_finished=self.saves.has_finished,
            between_failures=history.between_failures(record["attempts"]),
            rates=record.get("rates", ()),
            split=record.get("split", 1),
        )

    @property
    def requeues_without_progress(self) -> int:
        """Count the starts of the Slurm job, with this one, since the run last got further."""
        return batchjob.requeues() - int(self._record["progressed_in"])

    def note_progress(self) -> None:
        self._record["progressed_in"] = batchjob.requeues()

    def note_split(self, split: int) -> None:
        self._record["split"] = split
        self._save_record()

    @property
    def _attempt(self) -> int:
        return len(self._record["attempts"]) - 1

    def claim(self) -> None:
        """Create the folder, and hold it against other launchers until `close`."""
        if self._lock:
            return
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            self._lock = open(self.paths.lock, "w", opener=_privately)  # noqa: SIM115 - held open
        except OSError as error:
            raise UsageError(
                f"cannot use {self.path} as the run's folder: {error.strerror}",
                "give --run-dir a folder that you can write to",
            ) from None
        taken = False
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some cluster file systems have no locks at all.
            taken = error.errno in (errno.EAGAIN, errno.EACCES)
        if taken or read_record(self.path) != self._stored:
            self.close()
            raise UsageError(
                f"the run in {self.path} is already running",
                "wait for it, or choose another --name",
            )
        if self._debug_log:
            self._debug_log.keep_in(self.paths)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def begin(self, plan: LaunchPlan, checksums: dict[str, str | None]) -> None:
        self.claim()
        with contextlib.suppress(OSError):  # The run is no longer, or not yet, on a head.
            os.remove(self.paths.head_pointer)
        attempt: dict[str, Any] = {
            "started": time.time(),
            "hvdlaunch": __version__,
            "data": checksums,
        }
        attempt["versions"] = {
            host.name: {"python": host.facts.python_version}
            | {name: each.version for name, each in host.facts.packages.items()}
            for host in plan.hosts
        }
        if not self._registered:
            self._record["spec"] = masked(
                {**dataclasses.asdict(plan.spec), "given": sorted(plan.spec.given)}
            )
            self._registered = True
            register(self.path)
        self._record["attempts"] = [*self._record["attempts"], attempt]
        self.last_checksums, self._size = checksums, plan.size
        self._record.update(
            state="running",
            status=None,
            seed=plan.seed,
            base_lr=plan.base_lr,
            base_batch_size=plan.scaling.base_batch,
            trainer=plan.trainer and plan.trainer.memory,
        )
        with contextlib.suppress(OSError):
            os.makedirs(self.paths.attempt(self._attempt), mode=0o700, exist_ok=True)
        save_json(self.paths.plan(self._attempt), masked(as_json(plan)))
        self._save_record()

    def log(self, event: Event) -> None:
        if isinstance(event.what, Checkpointed):
            self.saves.add(event.what.path)
            if not self._record.get("saves"):
                self._record["saves"] = True
                self._save_record()
        elif isinstance(event.what, RateSeen):
            rates = [*self._record.get("rates", ()), [self._size, event.what.rate]]
            self._record["rates"] = rates[-_KEPT_RATES:]
        path = self.paths.events(self._attempt)
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(event.as_json()) + "\n")

    def end(self, outcome: Outcome) -> None:
        self._record["attempts"][-1].update(outcome._asdict(), ended=time.time())
        self._save_record()

    def finish(self, outcome: Outcome) -> None:
        self._record.update(state=outcome.state, status=outcome.status, report=outcome.report)
        self._save_record()

    def _save_record(self) -> None:
        save_json(self.paths.record, {**self._record, "format": RUN_FORMAT})


def _privately(path: str, flags: int) -> int:
    """Open with mode 600, since the user may have chosen a folder that others can enter."""
    return os.open(path, flags, 0o600)


def save_json(path: str, content: Any) -> None:
    """Write atomically. If the disk is full, the file stays out of date and training goes on."""
    with contextlib.suppress(OSError):
        with open(path + ".partial", "w", encoding="utf-8", opener=_privately) as file:
            json.dump(content, file, indent=1)
        os.replace(path + ".partial", path)

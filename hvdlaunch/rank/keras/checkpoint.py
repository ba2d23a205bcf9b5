"""Checkpoints across hosts: one copy on each disk, and a resume from the newest on any of them."""

import contextlib
import os
import socket
import time
from typing import List, Optional, Union

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.printing import warn
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras.compat import keras
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training import checkpoint_files as files
from hvdlaunch.rank.training.checkpoint_files import AUTO_CHECKPOINT_FORMAT, Name, Snapshot
from hvdlaunch.rank.training.errors import JobError, ScriptError
from hvdlaunch.shared.protocol import reports


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Save training into `directory`, and resume from it.

    It saves after each epoch, after `every` updates if that is given, at least every `minutes`,
    and when the job is drained. The last `keep` are kept.
    """

    def __init__(
        self,
        directory: Union[str, "os.PathLike[str]"],
        every: Optional[int] = None,
        keep: int = 3,
        minutes: float = 15,
    ) -> None:
        super().__init__()
        if keep < 1 or (every is not None and every < 1):
            raise ScriptError("a Checkpoint's `keep` and `every` must be 1 or more")
        self.directory = os.path.expanduser(os.fspath(directory))
        self.every, self.keep, self.minutes = every, keep, minutes
        self.last: Optional[str] = None
        """The path of the newest good checkpoint."""
        self._run: str = setting("run_id", "standalone")
        self.superseded = False
        """A later loop of the script has saved here, so this one was finished before."""
        self._stage = self._serial = 0
        self._writes = False
        self._saved_at = time.monotonic()

    def on_train_begin(self, logs: object = None) -> None:
        """Only Keras's own fit calls this. Ours takes the checkpoint out of the callbacks."""
        raise ScriptError(
            "hl.Checkpoint needs a distributed model", "call hl.distribute(model) first"
        )

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at > self.minutes * 60

    def open(self) -> Optional[Snapshot]:
        """Choose the writers, and return the snapshot to resume from, if any."""
        key = os.path.abspath(self.directory)
        self._stage = state.checkpoint_stages[key]
        state.checkpoint_stages[key] += 1
        self._elect_writers()
        own = files.listing(self.directory) if self._writes else []
        disks = [[Name(*name) for name in names] for names in collectives.gather(own)]
        found = sorted({name for names in disks for name in names}, reverse=True)
        self._serial = found[0].serial if found else 0
        self._saved_at = time.monotonic()
        eligible = self._eligible(found)
        self.superseded = any(name.stage > self._stage for name in eligible)
        for name in (name for name in eligible if name.stage == self._stage):
            data = self._fetch(name, [rank for rank, names in enumerate(disks) if name in names])
            if data:
                snapshot = Snapshot.decode(data)
                self.last = os.path.join(self.directory, str(name))
                if snapshot.state["format"] > AUTO_CHECKPOINT_FORMAT:
                    raise JobError(f"{self.last} is from a newer hvdlaunch", "upgrade hvdlaunch")
                return snapshot
        is_expected = os.path.normpath(self.directory) == os.path.normpath(
            setting("must_resume", "/")
        )
        only_earlier_loops_saved = eligible and all(name.stage < self._stage for name in eligible)
        if is_expected and not only_earlier_loops_saved:
            raise JobError(
                f"no checkpoint is in reach: the run has saved some in {self.directory}, but "
                "no host that is left has one",
                "bring the lost host back and resume, or start anew with --fresh",
            )
        return None

    def save(self, snapshot: Snapshot, step: int, drain: bool) -> None:
        job = init()
        self._serial += 1
        name = Name(self._serial, step, self._stage, self._run)
        result = None
        if self._writes:
            problem = files.write(self.directory, name, snapshot.encode(), job.rank)
            result = (problem and f"{socket.gethostname()}: {problem}") or ""
            if not problem:
                files.prune(self.directory, self._run, self.keep)
        results = collectives.gather(result)
        self._saved_at = time.monotonic()
        problems = (
            f"cannot write a checkpoint to {self.directory} ({', '.join(filter(None, results))})"
        )
        if "" not in results and drain:
            raise JobError(problems, "free some space there; a resume starts from the last one")
        if any(results):
            warn(problems)
        if "" in results:
            self.last = os.path.join(self.directory, str(name))
            if job.is_chief:
                channel.report(reports.Checkpointed(step=step, path=self.last, drain=drain))

    def _elect_writers(self) -> None:
        """Each rank leaves a mark. On each disk, the lowest rank with a mark there writes."""
        job = init()
        token = collectives.gather(os.urandom(8).hex())[0]
        marks = [os.path.join(self.directory, f".rank-{rank}-{token}") for rank in range(job.size)]
        problem = None
        try:
            os.makedirs(self.directory, exist_ok=True)
            open(marks[job.rank], "wb").close()
        except OSError as error:
            problem = f"{socket.gethostname()}: {error.strerror}"
        problems = collectives.gather(problem)
        self._writes = not any(map(os.path.exists, marks[: job.rank]))
        collectives.gather(None)
        with contextlib.suppress(OSError):
            os.remove(marks[job.rank])
        if any(problems):
            raise JobError(
                f"cannot write checkpoints to {self.directory} ({next(filter(None, problems))})",
                "choose a directory that every host can write to",
            )

    def _eligible(self, found: List[Name]) -> List[Name]:
        own = [name for name in found if name.run == self._run]
        choice = setting("checkpoints")
        if choice == "resume":
            return own + [name for name in found if name not in own]
        if own or not found or choice == "fresh":
            return own
        how = "--resume", "--fresh"
        if not setting("run_id"):
            how = "HVDLAUNCH_CHECKPOINTS=resume", "HVDLAUNCH_CHECKPOINTS=fresh"
        raise JobError(
            f"{self.directory} holds checkpoints of another run ({found[0].run}, up to step "
            f"{found[0].step:,})",
            "add {} to continue from them, or {} to start anew and leave them as they are".format(
                *how
            ),
        )

    def _fetch(self, name: Name, holders: List[int]) -> Optional[bytes]:
        """Return a valid copy from any disk, and write it to the disks that lack one."""
        job = init()
        data = files.read_valid(self.directory, name) if job.rank in holders else None
        valid = collectives.gather(data is not None)
        hosts = collectives.gather(socket.gethostname())
        for rank in holders:
            if not valid[rank]:
                warn(f"passing over {self.directory}/{name} on {hosts[rank]}: it is damaged")
        if not any(valid):
            return None
        data = collectives.broadcast_bytes(data or b"", valid.index(True))
        if self._writes and not valid[job.rank]:
            files.write(self.directory, name, data, job.rank)
        return data

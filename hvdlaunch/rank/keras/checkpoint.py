"""When a training loop saves, and which checkpoint it resumes from."""

import json
import os
from typing import Any, Dict, List, Optional, Union

from hvdlaunch.rank.hook.printing import warn, warn_once
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras.compat import keras
from hvdlaunch.rank.tensorflow.checkpoint_folder import Folder
from hvdlaunch.rank.training import checkpoint_files as files
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError, ScriptError
from hvdlaunch.shared.checkpoint_names import Name, name_of

_MOST_MINUTES = 15


def saved_before() -> Dict[str, Name]:
    """Return the last checkpoint that the launcher has heard of in each of the run's folders."""
    named = ((path, name_of(path)) for path in json.loads(setting("saved", "[]")))
    return {os.path.normpath(os.path.dirname(path)): name for path, name in named if name}


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Save training into `directory`, and resume from it.

    It saves after each epoch, when the job is drained, and at least every `minutes`. In between
    it saves after `every` updates, or if neither is given, as often as the cost of a save allows.
    The last `keep` are kept.
    """

    is_automatic = False
    """The script did not ask for it, so it must cost little and leave the script's course alone."""

    def __init__(
        self,
        directory: Union[str, "os.PathLike[str]"],
        every: Optional[int] = None,
        keep: int = 3,
        minutes: float = _MOST_MINUTES,
    ) -> None:
        super().__init__()
        if keep < 1 or (every is not None and every < 1):
            raise ScriptError("a Checkpoint's `keep` and `every` must be 1 or more")
        self.directory = os.path.expanduser(os.fspath(directory))
        self.every, self.keep, self.minutes = every, keep, minutes
        self.superseded = False
        """A later loop of the script has saved here, so this one was finished before."""
        self.folder: Any = None
        self._stage = 0

    def on_train_begin(self, logs: object = None) -> None:
        """Only Keras's own fit calls this. Ours takes the checkpoint out of the callbacks."""
        raise ScriptError(
            "hl.Checkpoint needs a distributed model", "call hl.distribute(model) first"
        )

    @property
    def last(self) -> Optional[str]:
        """Return the path of the newest good checkpoint."""
        name = self.folder and self.folder.last
        return os.path.join(self.directory, str(name)) if name else None

    @property
    def overdue(self) -> bool:
        cadence, is_chosen = self.folder.cadence, self.every or self.minutes != _MOST_MINUTES
        return bool(cadence.since > self.minutes * 60 or (cadence.is_due and not is_chosen))

    def open(self) -> Optional[Snapshot]:
        """Choose the writers, and return the snapshot to resume from, if any."""
        key = os.path.abspath(self.directory)
        self._stage = state.checkpoint_stages[key]
        state.checkpoint_stages[key] += 1
        if not self._stage:
            state.checkpoint_folders[key] = self.folder = Folder(self.directory)
            self._check_writable()
            self.folder.follow(self._run_to_follow(self.folder.found))
        folder = self.folder = state.checkpoint_folders[key]
        self.superseded = any(name.stage > self._stage for name in folder.chain)
        names = [name for name in reversed(folder.chain) if name.stage == self._stage]
        snapshot: Optional[Snapshot] = next(filter(None, map(folder.fetch, names)), None)
        self._account_for_losses(bool(names), bool(snapshot))
        return snapshot

    def save(self, snapshot: Snapshot, step: int, drain: bool) -> None:
        """Return as soon as the write has begun, or for a drain, once it is done."""
        folder = self.folder
        folder.settle()
        kept = self.directory, folder.run, self.keep, self.is_automatic
        folder.save(snapshot, step, self._stage, drain, lambda: files.prune(*kept))
        problem = drain and folder.settle()
        if problem:
            raise JobError(
                f"cannot write a checkpoint to {self.directory} ({problem})",
                "free some space there; a resume starts from the last one",
            )

    def _check_writable(self) -> None:
        if self.folder.unwritable:
            raise JobError(
                f"cannot write checkpoints to {self.directory} ({self.folder.unwritable})",
                "choose a directory that every host can write to",
            )

    def _run_to_follow(self, found: List[Name]) -> str:
        run: str = self.folder.run
        choice = setting("checkpoints")
        if not found or choice == "fresh" or any(name.run == run for name in found):
            return run
        if choice == "resume":
            return found[-1].run
        if self.is_automatic:  # The run was begun anew in this folder, with --fresh.
            return run
        how = "--resume", "--fresh"
        if not setting("run_id"):
            how = "HVDLAUNCH_CHECKPOINTS=resume", "HVDLAUNCH_CHECKPOINTS=fresh"
        raise JobError(
            f"{self.directory} holds checkpoints of another run ({found[-1].run}, up to step "
            f"{found[-1].step:,})",
            "add {} to continue from them, or {} to start anew and leave them as they are".format(
                *how
            ),
        )

    def _last_saved(self) -> Optional[Name]:
        return saved_before().get(os.path.normpath(self.directory))

    def _account_for_losses(self, had_some: bool, resumes: bool) -> None:
        """Say where training goes on from, if that is not where it got to. Raise if it is 0."""
        folder, expected = self.folder, self._last_saved()
        is_missing = expected and expected.stage == self._stage and expected not in folder.found
        if not self._stage and not (resumes or self.superseded) and (had_some or expected):
            self._refuse_to_start_over(had_some)
        elif expected and is_missing and resumes and folder.last.serial < expected.serial:
            warn(
                f"the run's last checkpoint, of step {expected.step:,}, is on no host that is "
                f"left, so it goes back to step {folder.last.step:,}"
            )
        elif not resumes and not self.superseded and (had_some or is_missing):
            warn(f"no checkpoint of fit {self._stage + 1} is left, so that fit starts again")
        elif not (folder.chain or self._stage) and len(state.checkpoint_folders) == 1:
            for other in list(saved_before())[-1:]:
                warn_once(
                    f"the run has saved in {other}, but the script now uses {self.directory}, "
                    "so training starts from the beginning"
                )

    def _refuse_to_start_over(self, had_some: bool) -> None:
        what = "all that are left are damaged" if had_some else "no host that is left has one"
        raise JobError(
            f"no checkpoint is in reach: the run has saved some in {self.directory}, but {what}",
            "bring back the host or the files and resume, or start anew with --fresh",
        )

"""Resume a script that has no checkpoints of its own, and stand back for one that has.

A resumed script runs from its first line. Each `fit` that had finished returns at once, with the
model, the History and the random generators as they were at its end.
"""

import os
from typing import Any, List, NamedTuple, Optional

import numpy as np

from hvdlaunch.rank.auto import world
from hvdlaunch.rank.auto.entry import Entry, are_alike, sample_of
from hvdlaunch.rank.auto.stepping import TrainStep, Validation
from hvdlaunch.rank.auto.updates import AutoTraining
from hvdlaunch.rank.hook.printing import say_once, warn_once
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.checkpoint import Checkpoint, saved_before
from hvdlaunch.rank.tensorflow import batches
from hvdlaunch.rank.training import data_changes
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError
from hvdlaunch.rank.training.loop import Loop
from hvdlaunch.shared.checkpoint_names import AUTO_FOLDER, Name


class _End(NamedTuple):
    stage: int
    entry: Entry
    is_finished: bool


def _entry_in(snapshot: Snapshot) -> Entry:
    return Entry(*snapshot.state["entry"])


def _is_told_to_resume() -> bool:
    return bool(setting("checkpoints") == "resume")


class AutoCheckpoint(Checkpoint):
    is_automatic = True

    def __init__(self, model: Any, entry: Entry) -> None:
        super().__init__(os.path.join(setting("run_dir"), AUTO_FOLDER), keep=2)
        self._model, self._entry, self._epoch_began = model, entry, entry.weights

    def open(self) -> Optional[Snapshot]:
        snapshot = super().open()
        if not (snapshot or self.folder.found) and _is_told_to_resume():
            warn_once(
                f"{self.directory} has no checkpoint to resume, so training starts from the "
                "beginning\n  fix: to go on with an earlier run, give its --name"
            )
        if not snapshot:
            return None
        if self._has_resumed_by_itself(_entry_in(snapshot)):
            snapshot = self._find_by_weights() or snapshot
        then = _entry_in(snapshot)
        if self._has_resumed_by_itself(then):
            say_once("the script resumes by itself, so training goes on from what it has loaded")
            snapshot = self._rest_of_the_epoch(snapshot)
        elif self._is_a_new_job(snapshot, then):
            say_once("the run had finished, and its script or data have changed, so it trains anew")
            snapshot = self._stand_back()
        elif not snapshot.state["finished"]:
            self._refuse_other_settings(then)
        elif self._is_another_fit(then):
            snapshot = self._find_own_fit(then)
        if snapshot:
            self._epoch_began = snapshot.state["epoch began"]
        return snapshot

    def save(self, snapshot: Snapshot, step: int, drain: bool) -> None:
        snapshot.state.update({"entry": self._entry, "epoch began": self._epoch_began})
        super().save(snapshot, step, drain)

    def note_epoch(self) -> None:
        self._epoch_began = sample_of(self._model)

    def _has_resumed_by_itself(self, then: Entry) -> bool:
        """Other weights may also come from another seed, or a file that a later fit rewrote."""
        now = self._entry
        if now.loads == then.loads and now.outline != then.outline:
            return False
        if now.weights and are_alike(now.weights, then.weights):
            return False
        if now.loads != then.loads or now.first_epoch != then.first_epoch:
            return True
        return bool(now.weights) and not self._stage and now.draws == then.draws

    def _rest_of_the_epoch(self, snapshot: Snapshot) -> Optional[Snapshot]:
        """If the script has loaded the beginning of the epoch that was broken off, go on in it."""
        stored = snapshot.state
        is_same = stored["position"]["epoch"] == self._entry.first_epoch > 0 and stored["in_epoch"]
        if (
            is_same
            and not self.superseded
            and are_alike(stored["epoch began"], self._entry.weights)
        ):
            stored.update(history={}, epochs=[])
            return snapshot
        return self._stand_back()

    def _stand_back(self) -> Optional[Snapshot]:
        self.folder.chain, self.folder.last, self.superseded = [], None, False
        return None

    def _is_a_new_job(self, snapshot: Snapshot, then: Entry) -> bool:
        """A finished run goes on only if it is asked for more epochs of the same."""
        now = self._entry
        if not setting("finished") or _is_told_to_resume():
            return False
        has_other_data = data_changes.has_changed(snapshot, now.data, batches.alike)
        wants_more = now.epochs > then.epochs and not snapshot.state["stopped"]
        is_edited = now.inputs != then.inputs and not wants_more
        return has_other_data or is_edited or not now.is_same_task(then)

    def _refuse_other_settings(self, then: Entry) -> None:
        """If nothing that the user gave has changed, this may be the next trial of a search."""
        now = self._entry
        is_all_else_alike = (now.inputs, now.outline) == (then.inputs, then.outline) and (
            now.data["parts"] == then.data["parts"] and now.has_same_data(then)
        )
        if is_all_else_alike and now.settings != then.settings and not _is_told_to_resume():
            raise JobError(
                f"{self.last} is of a fit whose optimizer or layers had other settings",
                "add --resume to go on from it with the new settings, or --fresh to start anew",
            )

    def _is_another_fit(self, then: Entry) -> bool:
        """The same script may skip what it has done, such as folds or the trials of a search."""
        now = self._entry
        if now.epochs > then.epochs and not self.superseded:
            return not (now.is_same_task(then) or (setting("finished") and _is_told_to_resume()))
        return not (now.is_same_task(then) and now.draws == then.draws)

    def _later_fits(self) -> List[_End]:
        ends = self.folder.ends(["entry", "finished"]).items()
        return [_End(n, Entry(*entry), done) for n, (entry, done) in ends if n > self._stage]

    def _find_by_weights(self) -> Optional[Snapshot]:
        """A script that has kept the result of its first fits loads that, and leaves them out."""
        now = self._entry
        for stage, then, _ in self._later_fits():
            is_same = now.is_same_task(then) and now.first_epoch == then.first_epoch
            if is_same and now.weights and are_alike(now.weights, then.weights):
                return self._move_to(stage)
        return None

    def _find_own_fit(self, instead_of: Entry) -> Optional[Snapshot]:
        """Move on to a later fit that is this one. Without one, this fit is trained."""
        now, later = self._entry, self._later_fits()
        same = [end for end in later if now.is_same_task(end.entry)]
        own = [end for end in same if end.entry.draws == now.draws]
        if not own and not now.is_same_task(instead_of):
            own = [end for end in same if not end.is_finished]
        if own:
            return self._move_to(own[0].stage)
        differs = f"fit {self._stage + 1} differs from the run's earlier one"
        if now.inputs != instead_of.inputs:
            warn_once(f"{differs}, so it and all later ones are trained anew")
            return self._stand_back()
        say_once(f"{differs}, so it is trained")
        if not all(end.is_finished for end in later):
            return None  # The unfinished one may yet come, so its checkpoints must stay.
        return self._move_to(max((end.stage for end in later), default=self._stage) + 1)

    def _move_to(self, stage: int) -> Optional[Snapshot]:
        state.checkpoint_stages[os.path.abspath(self.directory)], self.folder.last = stage, None
        return super().open()

    def _check_writable(self) -> None:
        if self.folder.unwritable:
            warn_once(
                f"cannot write checkpoints to {self.directory} ({self.folder.unwritable})\n"
                "  fix: give --run-dir a folder that every host can write to"
            )

    def _last_saved(self) -> Optional[Name]:
        """The run's folder may have moved, and is at another path on another host."""
        saved = saved_before().items()
        own = (name for folder, name in saved if os.path.basename(folder) == AUTO_FOLDER)
        return max(own, default=None)


class Course:
    """What a checkpoint of any kind needs under --auto, beyond the model and the place."""

    def __init__(
        self, training: AutoTraining, loop: Loop, step: TrainStep, validation: Optional[Validation]
    ) -> None:
        self._training, self._loop, self._step, self._validation = training, loop, step, validation
        self._journals = [step.journal, *([validation.journal] if validation else [])]
        self._trainable: List[bool] = []
        loop.extenders.append(self._remember)

    def begin(self, snapshot: Optional[Snapshot]) -> None:
        """Call this after on_train_begin, which may change the model."""
        self._trainable = [each.trainable for each in compat.all_layers(self._training.model)]
        if not snapshot:
            return
        self._training.restore_trainable(snapshot)
        self._step.trace()  # which creates the variables that are to be restored
        self._loop.resume(snapshot)
        if self._validation:
            self._validation.passes = snapshot.state.get("validations", 0)
        for journal in self._journals:
            journal.replay(snapshot)
        for stored in snapshot.arrays.get("world", []):
            generators = world.decode(stored.tobytes())
            world.restore(generators)
            if snapshot.state["in_epoch"]:  # Its on_epoch_begin comes again, and may draw.
                self._step.journal.resume_with = None if snapshot.state["trained"] else generators

    def _remember(self, snapshot: Snapshot, whole: bool) -> None:
        for journal in self._journals:
            journal.remember(snapshot)
        generators = self._step.journal.began or world.current()
        snapshot.arrays["world"] = [np.frombuffer(world.encode(generators), np.uint8)]
        snapshot.state["trainable at first"] = self._trainable
        snapshot.state["validations"] = self._validation.passes if self._validation else 0

"""Keras's BackupAndRestore, carried out by our checkpoints, which work across hosts."""

import math
import os
from typing import Any, List, Optional

from hvdlaunch.rank.hook.printing import warn
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.training import checkpoint_files as files
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.shared.checkpoint_names import Name


class Backup(Checkpoint):
    """As in Keras, any run resumes from the folder, and a finished `fit` empties it."""

    def __init__(self, callback: Any, batches_per_update: float) -> None:
        frequency = callback.save_freq
        every = math.ceil(frequency / batches_per_update) if type(frequency) is int else None
        super().__init__(callback.backup_dir, every, keep=2)
        self._deletes = callback.delete_checkpoint

    def open(self) -> Optional[Snapshot]:
        state.checkpoint_stages.pop(os.path.abspath(self.directory), None)
        snapshot = super().open()
        if snapshot:  # Keras's callbacks and History begin anew.
            snapshot.state.update(callbacks=[], attributes={}, history={}, epochs=[])
        elif self.folder.writes and {"latest.weights.h5", "chief"} & set(
            os.listdir(self.directory)
        ):
            warn(f"{self.directory} holds a backup from a run without hvdlaunch, which is not used")
        return snapshot

    def _run_to_follow(self, found: List[Name]) -> str:
        return found[-1].run if found else str(self.folder.run)

    def _refuse_to_start_over(self, had_some: bool) -> None:
        warn(f"{self.directory} holds no backup any more, so this fit starts from the beginning")

    def finish(self) -> None:
        if self._deletes and self.folder.writes:
            files.remove_all(self.directory)
        collectives.gather(None)

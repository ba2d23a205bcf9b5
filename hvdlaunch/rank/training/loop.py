"""The course of one training loop, the same under `fit` and in a script's own.

At each boundary between updates it checks the guards, saves what is due, and drains if asked.
"""

import signal
import threading
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, Optional

import numpy as np

from hvdlaunch.errors import EXIT_DRAINED
from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.printing import say
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import NotFinite
from hvdlaunch.rank.training.progress import Progress
from hvdlaunch.rank.training.step_status import StepStatus
from hvdlaunch.shared.protocol import reports

if TYPE_CHECKING:
    from hvdlaunch.rank.training.interfaces import Checkpoints, Feed, Trainee

CHECKSUM_EVERY = 100
_FIRST_CHECKSUM = 10


class Epoch:
    """Iterate over it for this rank's batches."""

    def __init__(self, number: int, first_batch: int, batches: Iterator[Any]) -> None:
        self.number = number
        self.first_batch = first_batch
        """Not 0 if the epoch was resumed part-way."""
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches


class Loop:
    def __init__(
        self, trainee: "Trainee", feed: "Feed", checkpoint: Optional["Checkpoints"]
    ) -> None:
        self._trainee, self._feed = trainee, feed
        self._checkpoint = None if setting("bench") else checkpoint
        self.loss: Any = None
        """A script's loop leaves each batch's loss here."""
        self.status: Optional[StepStatus] = None
        """`fit` syncs inside its step, where that overlaps the gradients, and leaves this here."""
        self.stopped = False
        self.extend_snapshot: Callable[[Snapshot], None] = lambda snapshot: None
        self.batch = 0
        """The number of the next batch, over the whole run."""
        self._signalled = False
        self._progress = Progress(feed.examples_per_step)
        self._handlers: Dict[int, Any] = {}

    def __enter__(self) -> "Loop":
        state.loops += 1
        if self._checkpoint:
            if threading.current_thread() is threading.main_thread():
                # A scheduler signals the ranks themselves, perhaps before the launcher.
                for number in (signal.SIGTERM, signal.SIGUSR1):
                    if signal.getsignal(number) == signal.SIG_DFL:
                        self._handlers[number] = signal.signal(number, self._on_signal)
            channel.report(reports.Checkpointing(able=True))
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        state.loops -= 1
        if self._checkpoint and kind in (None, GeneratorExit):
            channel.report(reports.Checkpointing(able=False))
        if kind is not SystemExit:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def resume(self) -> Optional[Snapshot]:
        """Start all ranks alike: from the newest checkpoint, else from the first rank's state."""
        trainee, checkpoint = self._trainee, self._checkpoint
        snapshot = checkpoint.open() if checkpoint else None
        if checkpoint and snapshot:
            trainee.restore(snapshot, checkpoint.last)
            self._feed.position = snapshot.state["position"]
            self.batch, self.stopped = snapshot.state["batch"], snapshot.state["stopped"]
            say(f"resuming from {checkpoint.last}, after step {trainee.step:,}")
        else:
            trainee.synchronise()
            self.batch = trainee.step * trainee.group
            self.stopped = bool(checkpoint and checkpoint.superseded)
        trainee.announce()
        return snapshot

    def epochs(self, first: int, end: int) -> Iterator[Epoch]:
        feed = self._feed
        feed.start(first)
        while feed.position["epoch"] < end and not self.stopped:
            number, done = feed.position["epoch"], feed.steps_done()
            left = feed.steps and (end - number) * feed.steps - done
            self._trainee.reseed(self.batch)
            yield Epoch(number, done, self._steps(left))
            feed.next_epoch()
            drain = self._trainee.on_any_rank(self._wants_drain()) and number + 1 < end
            self._boundary(save=True, drain=drain and not self.stopped)

    def requests(self) -> Any:
        """Return this rank's [drain, save], for the step's collective."""
        overdue = bool(self._checkpoint and self._checkpoint.overdue)
        return np.array([self._wants_drain(), overdue], np.float32)

    def check(self, status: StepStatus) -> None:
        self.status = status
        if status.not_finite:
            ranks = status.not_finite
            where = "rank " + ", ".join(map(str, ranks[:8]))
            where = "every rank" if 1 < len(ranks) == state.job.size else where
            raise self._not_finite(
                f"the loss is NaN or infinite on {where}", self._trainee.step + 1
            )

    def _wants_drain(self) -> bool:
        return bool(self._checkpoint) and (self._signalled or channel.drain_requested())

    def _steps(self, left: Optional[int]) -> Iterator[Any]:
        trainee = self._trainee
        every = self._checkpoint.every if self._checkpoint else None
        for number, (batch, ends_update) in enumerate(self._feed.batches(), 1):
            self.loss, self.status = 0.0, None
            yield batch
            status = self.status
            if status is None:
                status = trainee.sync_step(self.requests(), self.loss, self.batch + 1)
                self.check(status)
            self.batch += 1
            self._progress.batch_done(
                trainee.step, left and left - number, status.logs.get("loss"), status.waited
            )
            if ends_update:
                trainee.step += 1
                self._feed.count_update()
                save = status.save or bool(every and trainee.step % every == 0)
                periodic = trainee.step % CHECKSUM_EVERY == 0 or trainee.step == _FIRST_CHECKSUM
                if periodic:
                    trainee.average_statistics()
                if save or periodic or status.drain:
                    self._boundary(save, status.drain)
            if self.stopped:
                break
        trainee.average_statistics()

    def _boundary(self, save: bool, drain: bool) -> None:
        """Weights are checked before they are saved, so every checkpoint is a good one."""
        trainee = self._trainee
        if not trainee.check_weights():
            raise self._not_finite("the weights are NaN or infinite", trainee.step)
        if self._checkpoint and (save or drain):
            snapshot = trainee.snapshot(
                {"position": self._feed.position, "batch": self.batch, "stopped": self.stopped}
            )
            self.extend_snapshot(snapshot)
            self._checkpoint.save(snapshot, trainee.step, drain)
            if drain:
                say(f"saved {self._checkpoint.last}, and stopping")
                raise SystemExit(EXIT_DRAINED)

    def _not_finite(self, what: str, step: int) -> NotFinite:
        return self._trainee.not_finite(
            what, step, self._checkpoint.last if self._checkpoint else None
        )

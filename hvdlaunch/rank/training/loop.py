"""The course of one training loop, the same under `fit` and in a script's own.

At each boundary between updates it checks the guards, saves what is due, and drains if asked.
"""

import copy
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator, List, Mapping, NamedTuple, Optional

from hvdlaunch.errors import EXIT_DRAINED
from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.printing import say, warn_once
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import NotFinite
from hvdlaunch.rank.training.progress import Progress
from hvdlaunch.rank.training.step_status import Requests, StepStatus
from hvdlaunch.rank.training.stop_signals import StopSignals
from hvdlaunch.shared.protocol import reports

if TYPE_CHECKING:
    from hvdlaunch.rank.training.interfaces import Checkpoints, Feed, Trainee

CHECKSUM_EVERY = 100
_FIRST_CHECKSUM = 10
_WORTH_A_WAIT = 5  # A loop is saved at its end if it took this many times as long as a save.


class Execution(NamedTuple):
    """Steps that run without a return to the loop."""

    work: Any
    steps: int
    updates: int
    """How many updates they complete."""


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
        self.logs: Mapping[str, Any] = {}
        """`fit` leaves each epoch's metrics here."""
        self.stopped = False
        self.extenders: List[Callable[[Snapshot, bool], None]] = [feed.remember]
        """Each adds to a snapshot. The second argument tells whether this rank writes it."""
        self.batch = 0
        """The number of the next batch, over the whole run."""
        self.is_in_fit = False
        """`fit` calls `end_batches` itself, once it has the epoch's logs."""
        self._signals = StopSignals()
        self._progress = Progress(feed.examples_per_step)
        self._is_repeating = False  # It does again what later checkpoints are built on.
        self._owes_a_save = self._must_drain = False
        self._began = self._batches_ended = time.monotonic()
        self._epoch_end_seconds: Optional[float] = None

    def __enter__(self) -> "Loop":
        state.loops += 1
        state.is_loop_unfinished = True
        if self._checkpoint:
            self._signals.listen()
            channel.report(reports.Checkpointing(able=True))
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        state.loops -= 1
        state.is_loop_unfinished = bool(kind or state.loops)
        if self._checkpoint and kind in (None, GeneratorExit):
            channel.report(reports.Checkpointing(able=False))
        if kind is not SystemExit:
            self._signals.close()

    @property
    def is_superseded(self) -> bool:
        return bool(self._checkpoint and self._checkpoint.superseded)

    def open(self) -> Optional[Snapshot]:
        """Return the newest checkpoint of this loop, if it has one."""
        checkpoint = self._checkpoint
        snapshot = checkpoint.open() if checkpoint else None
        if checkpoint and checkpoint.superseded:
            self._is_repeating = not (snapshot and snapshot.state.get("finished", True))
            self.stopped = not (snapshot or checkpoint.is_automatic)
            if not snapshot:
                what = "skipped, so the script sees the model as it was before them"
                warn_once(
                    "some of the script's earlier fits have no checkpoint. They are "
                    + (what if self.stopped else "trained again, and the later ones resume")
                )
        return snapshot

    def resume(self, snapshot: Optional[Snapshot]) -> None:
        """Start all ranks alike: from the checkpoint, else from the first rank's state."""
        trainee, checkpoint = self._trainee, self._checkpoint
        if checkpoint and snapshot:
            trainee.restore(snapshot, checkpoint.last)
            if not checkpoint.superseded:
                say(f"resuming from {checkpoint.last}, after step {trainee.step:,}")
            self._feed.restore(snapshot)
            self.batch, self.stopped = snapshot.state["batch"], snapshot.state["stopped"]
        else:
            trainee.synchronise()
            self.batch = trainee.step * trainee.group
        trainee.announce()

    def epochs(self, first: int, end: int) -> Iterator[Epoch]:
        feed, checkpoint, has_trained = self._feed, self._checkpoint, False
        feed.start(first)
        while feed.position["epoch"] < end and not self.stopped:
            number, done, has_trained = feed.position["epoch"], feed.steps_done(), True
            left = feed.steps and (end - number) * feed.steps - done
            self._trainee.reseed(self.batch)
            yield Epoch(number, done, self._steps(left, first, end))
            if state.job.is_chief:
                trainee = self._trainee
                self._progress.end_epoch(trainee.step, number + 1, self.logs, trainee.learning_rate)
            self._epoch_end_seconds = time.monotonic() - self._batches_ended
            feed.next_epoch()
            self._end_epoch(is_last=number + 1 >= end or self.stopped)
        if checkpoint and not checkpoint.is_automatic:
            checkpoint.folder.settle()
        if checkpoint and checkpoint.last and not (has_trained or checkpoint.superseded):
            say("that fit had finished, so it is not trained again; --fresh starts anew")

    def requests(self, stop: bool = False) -> Requests:
        is_due = self._checkpoint and state.job.is_chief and self._checkpoint.overdue
        return Requests(self._wants_drain(), bool(is_due), bool(stop), self._progress.blocked)

    def check(self, status: StepStatus) -> None:
        self.status = status
        self.stopped |= status.stop
        if status.not_finite:
            good = min(status.not_finite.values())
            ranks = [rank for rank, steps in status.not_finite.items() if steps == good]
            where = "rank " + ", ".join(map(str, ranks[:8]))
            where = "every rank" if 1 < len(ranks) == state.job.size else where
            step = self._trainee.step + good // self._trainee.group + 1
            raise self._not_finite(f"the loss is NaN or infinite on {where}", step)

    def end_batches(self, may_take_long: bool = True) -> None:
        """Save if what follows the epoch's batches, such as validation, could outlast a drain."""
        if self._checkpoint and not self.stopped:
            took, grace = self._epoch_end_seconds, setting("grace", 120.0, float)
            is_long = may_take_long if took is None else took > grace / 4
            if self._trainee.on_any_rank(is_long) or self._must_drain:
                self._boundary(save=True, drain=self._must_drain)
        self._batches_ended = time.monotonic()

    def _wants_drain(self) -> bool:
        return bool(self._checkpoint) and self._signals.requested

    def _report(self, status: StepStatus, left: Optional[int], first: int, end: int) -> None:
        number, steps = self._feed.position["epoch"], self._feed.steps
        epochs_left = end - number if left is None or not steps else left / steps
        known = reports.Step(
            self._trainee.step,
            waiting=0.0,
            loss=status.logs.get("loss"),
            epoch=number + 1,
            epochs=end,
            done=1 - epochs_left / max(1, end - first),
            rate=self._trainee.learning_rate if state.job.is_chief else None,
        )
        self._progress.report(known, left)

    def _steps(self, left: Optional[int], first: int, end: int) -> Iterator[Any]:
        trainee, asked = self._trainee, time.monotonic()
        for work, steps, updates in self._feed.executions():
            self.loss, self.status, loaded = 0.0, None, time.monotonic()
            yield work
            status = self.status
            if status is None:
                status = trainee.sync_step(self.requests(), self.loss, self.batch + 1)
                self.check(status)
            self.batch, left = self.batch + steps, left and left - steps
            self._progress.add(steps, loaded - asked, time.monotonic() - asked, status)
            if self._progress.is_due:
                self._report(status, left, first, end)
            if updates:
                self._count(updates, status)
            if self.stopped:
                break
            asked = time.monotonic()
        trainee.average_statistics()
        trainee.report_noise()
        if not self.is_in_fit:
            self.end_batches()

    def _count(self, updates: int, status: StepStatus) -> None:
        trainee, feed, before = self._trainee, self._feed, self._trainee.step
        trainee.step += updates
        feed.count_updates(updates)

        def has_passed(period: Optional[int]) -> bool:
            return bool(period and trainee.step // period > before // period)

        self._owes_a_save |= status.save or has_passed(
            self._checkpoint.every if self._checkpoint else None
        )
        self._must_drain = status.drain
        period = CHECKSUM_EVERY * max(1, feed.per_execution // trainee.group)
        if has_passed(period) or before < _FIRST_CHECKSUM <= trainee.step:
            trainee.average_statistics()
            self._check_weights()
            trainee.report_noise()
        if not (feed.is_at_end or self.stopped):  # Else the epoch's end sees to it.
            self._boundary(self._owes_a_save, status.drain)

    def _end_epoch(self, is_last: bool) -> None:
        checkpoint = self._checkpoint
        drain = self._trainee.on_any_rank(self._wants_drain())
        save = bool(checkpoint)
        if checkpoint and checkpoint.is_automatic:
            cadence, lasted = checkpoint.folder.cadence, time.monotonic() - self._began
            is_worth_it = is_last and lasted > _WORTH_A_WAIT * (cadence.held + cadence.written)
            wanted = state.job.is_chief and (cadence.is_affordable or is_worth_it)
            save = self._trainee.on_any_rank(wanted) or self._owes_a_save or drain
        if not self._boundary(save, drain and not is_last, is_last):
            self._check_weights()

    def _boundary(self, save: bool, drain: bool, is_last: bool = False) -> bool:
        """Return whether it has saved. Weights are checked first, so every checkpoint is good.

        While the last write is still going on, a save is put off: waiting would stop training,
        and a second copy might not fit into memory.
        """
        trainee, checkpoint = self._trainee, self._checkpoint
        if not checkpoint or not (save or drain) or (self._is_repeating and not drain):
            return False
        if self._is_repeating:
            raise SystemExit(EXIT_DRAINED)
        self._owes_a_save = not (drain or is_last) and checkpoint.folder.is_busy()
        if self._owes_a_save:
            return False
        checkpoint.folder.settle()
        trainee.prepare_checks()
        began = time.monotonic()
        self._check_weights()
        own = {"batch": self.batch, "stopped": self.stopped, "finished": is_last}
        snapshot = trainee.snapshot(own, checkpoint.folder.writes)
        for extend in self.extenders:
            extend(snapshot, checkpoint.folder.writes)
        # The write comes later, when the lists and dicts of the script have moved on.
        checkpoint.save(snapshot._replace(state=copy.deepcopy(snapshot.state)), trainee.step, drain)
        checkpoint.folder.cadence.count_save(time.monotonic() - began)
        if drain:
            say(f"saved {checkpoint.last}, and stopping")
            raise SystemExit(EXIT_DRAINED)
        return True

    def _check_weights(self) -> None:
        if not self._trainee.check_weights():
            raise self._not_finite("the weights are NaN or infinite", self._trainee.step)

    def _not_finite(self, what: str, step: int) -> NotFinite:
        if self._checkpoint:
            self._checkpoint.folder.settle()
        return self._trainee.not_finite(
            what, step, self._checkpoint.last if self._checkpoint else None
        )

"""The course of one training loop, the same under `fit` and in a script's own.

At each boundary between updates it checks the guards, saves what is due, and drains if asked.
"""

import signal
import threading
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, Optional

import numpy as np
import tensorflow as tf

from hvdlaunch.errors import EXIT_DRAINED
from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.keras import guards
from hvdlaunch.rank.keras import step_sync as consensus
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.step_sync import Verdict
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init, say
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.progress import Pace

if TYPE_CHECKING:
    from hvdlaunch.rank.keras.training import Training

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
    active = False

    def __init__(
        self,
        training: "Training",
        data: Shard,
        checkpoint: Optional[Checkpoint],
        limit: Optional[int] = None,
    ) -> None:
        """`limit` caps the batches in an epoch."""
        self._training, self._data, self._limit = training, data, limit
        self._checkpoint = None if setting("bench") else checkpoint
        self.loss: Any = None
        """A script's loop leaves each batch's loss here."""
        self.verdict: Optional[Verdict] = None
        """`fit` votes inside its step, where that overlaps the gradients, and leaves this here."""
        self.stopped = False
        self.extend_snapshot: Callable[[Snapshot], None] = lambda snapshot: None
        self._position = {"epoch": 0, "pass": data.passes, "rows": 0}
        self._batch = 0  # the number of the next batch, over the whole run
        self._signalled = False
        self._pace = Pace(data.batch_size and data.batch_size * init().size)
        self._handlers: Dict[int, Any] = {}
        self._checksum: Optional[guards.Checksum] = None
        self._vote = tf.function(
            lambda wishes, loss, batch: self.vote({"loss": loss}, wishes, batch), autograph=False
        )
        data.check_for_training()
        self.steps = data.steps(training.group, 0, limit)
        for rate in training.rates:
            rate.pace(self.steps // training.group, data.batch_size)

    def __enter__(self) -> "Loop":
        Loop.active = True
        if self._checkpoint:
            if threading.current_thread() is threading.main_thread():
                # A scheduler signals the ranks themselves, perhaps before the launcher.
                for number in (signal.SIGTERM, signal.SIGUSR1):
                    if signal.getsignal(number) == signal.SIG_DFL:
                        self._handlers[number] = signal.signal(number, self._on_signal)
            channel.report("checkpointing", able=True)
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        Loop.active = False
        if self._checkpoint and kind in (None, GeneratorExit):
            channel.report("checkpointing", able=False)
        if kind is not SystemExit:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def resume(self) -> Optional[Snapshot]:
        """Start all ranks alike: from the newest checkpoint, else from the first rank's state."""
        training, checkpoint = self._training, self._checkpoint
        snapshot = checkpoint.open() if checkpoint else None
        if checkpoint and snapshot:
            training.restore(snapshot, checkpoint.last)
            self._position, self.stopped = snapshot.state["position"], snapshot.state["stopped"]
            self._batch, self._data.passes = snapshot.state["batch"], self._position["pass"]
            say(f"resuming from {checkpoint.last}, after step {training.step:,}")
        else:
            training.synchronise()
            self._batch = training.step * training.group
            self.stopped = bool(checkpoint and checkpoint.superseded)
        for rate in training.rates:
            rate.announce()
        return snapshot

    def epochs(self, first: int, end: int) -> Iterator[Epoch]:
        position, data, group = self._position, self._data, self._training.group
        position["epoch"] = max(position["epoch"], first)
        position["pass"] = max(position["pass"], position["epoch"])
        while position["epoch"] < end and not self.stopped:
            left = data.steps(group, position["rows"], self._limit)
            later = (end - position["epoch"] - 1) * self.steps
            data.passes = position["pass"] + 1
            consensus.reseed(self._training.model, tf.constant(self._batch, tf.int64))
            batches = data.batches(position["pass"], group, position["rows"], self._limit)
            yield Epoch(
                position["epoch"], max(0, self.steps - left), self._steps(batches, left + later)
            )
            position.update(
                {"epoch": position["epoch"] + 1, "pass": position["pass"] + 1, "rows": 0}
            )
            drain = any(collectives.gather(self._wants_drain())) and position["epoch"] < end
            self._boundary(save=True, drain=drain and not self.stopped)

    def ballot(self) -> Any:
        """The last two arguments of `vote`."""
        overdue = bool(self._checkpoint and self._checkpoint.overdue)
        return np.array([self._wants_drain(), overdue], np.float32), np.int64(self._batch + 1)

    def vote(self, logs: Dict[str, Any], wishes: Any, next_batch: Any) -> Any:
        consensus.reseed(self._training.model, next_batch)
        return consensus.vote(wishes, logs)

    def check(self, verdict: Verdict) -> None:
        if verdict.not_finite:
            ranks = verdict.not_finite
            where = "rank " + ", ".join(map(str, ranks[:8]))
            where = "every rank" if 1 < len(ranks) == init().size else where
            raise self._not_finite(
                f"the loss is NaN or infinite on {where}", self._training.step + 1
            )

    def _wants_drain(self) -> bool:
        return bool(self._checkpoint) and (self._signalled or channel.drain_requested())

    def _steps(self, batches: Iterator[Any], left: int) -> Iterator[Any]:
        training = self._training
        every = self._checkpoint.every if self._checkpoint else None
        for number, batch in enumerate(batches, 1):
            self.loss, self.verdict = 0.0, None
            yield batch
            verdict = self.verdict
            if verdict is None:
                wishes, next_batch = map(tf.constant, self.ballot())
                loss = tf.reduce_sum(tf.cast(self.loss, tf.float32))
                verdict = consensus.read(self._vote(wishes, loss, next_batch), ["loss"])
                self.check(verdict)
            self._batch += 1
            self._pace.batch_done(
                training.step, left - number, verdict.logs.get("loss"), verdict.waited
            )
            if number % training.group == 0:
                training.step += 1
                self._position["rows"] += (
                    (self._data.batch_size or 1) * training.group * init().size
                )
                save = verdict.save or bool(every and training.step % every == 0)
                periodic = training.step % CHECKSUM_EVERY == 0 or training.step == _FIRST_CHECKSUM
                if periodic:
                    training.average_statistics()
                if save or periodic or verdict.drain:
                    self._boundary(save, verdict.drain)
            if self.stopped:
                break
        training.average_statistics()

    def _boundary(self, save: bool, drain: bool) -> None:
        """Weights are checked before they are saved, so every checkpoint is a good one."""
        training = self._training
        self._checksum = self._checksum or guards.Checksum(training.model.trainable_weights)
        if not self._checksum.compare(training.step):
            raise self._not_finite("the weights are NaN or infinite", training.step)
        if self._checkpoint and (save or drain):
            snapshot = training.snapshot(
                {"position": self._position, "batch": self._batch, "stopped": self.stopped}
            )
            self.extend_snapshot(snapshot)
            self._checkpoint.save(snapshot, training.step, drain)
            if drain:
                say(f"saved {self._checkpoint.last}, and stopping")
                raise SystemExit(EXIT_DRAINED)

    def _not_finite(self, what: str, step: int) -> guards.NotFinite:
        rate = self._training.rates[0]
        kept = self._checkpoint.last if self._checkpoint else None
        return guards.not_finite(what, step, rate.current, rate.scaling.batch.effective, kept)

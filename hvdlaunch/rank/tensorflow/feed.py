"""Feed a `Shard` to the training loop."""

from typing import Any, Dict, Iterator, Optional, Tuple

from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.own_rows import OwnRows
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.tensorflow.sources import Arrays
from hvdlaunch.rank.training import data_changes
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.loop import Execution


class ShardFeed:
    def __init__(self, shard: Shard, group: int, limit: Optional[int] = None) -> None:
        """`group` batches make one update, and `limit` caps the batches in an epoch."""
        self._shard, self._group, self._limit = shard, group, limit
        shard.check_for_training()
        self.batch_size, self.is_own_part = shard.batch_size, shard.is_own_part
        self.position = {"epoch": 0, "pass": shard.passes, "rows": 0}
        self.steps: Optional[int] = shard.steps(group, 0, limit)
        self.examples_per_step = shard.batch_size and shard.batch_size * init().size
        self.per_execution = 1
        self._own_rows: Optional[OwnRows] = None
        if shard.is_own_part and isinstance(shard.source, Arrays) and shard.source.can_be_hashed:
            self._own_rows = OwnRows(shard.source)
        self._rest: Optional[Shard] = None
        """After a resize, the rows of each rank's own part that this epoch has not had."""
        self._rows_before_rest = 0

    @property
    def is_at_end(self) -> bool:
        return not self._steps_left()

    def remember(self, snapshot: Snapshot, whole: bool) -> None:
        position, number = self.position, self.position["pass"]
        snapshot.state.update(
            position=position, data=self._describe(), resized=self._rest is not None
        )
        if self._own_rows and position["rows"]:
            taken = (position["rows"] - self._rows_before_rest) // init().size
            seen = self._own_rows.seen(number, self._shard.seed_of(number), taken)
            snapshot.arrays["seen"] = [seen]

    def restore(self, snapshot: Snapshot) -> None:
        stored = snapshot.state
        first, position = self.position["pass"], stored["position"]
        self.position, number = position, position["pass"]
        self._shard.pass_over(number - first + stored.get("trained", 0), self._group, self._limit)
        has_changed = data_changes.has_changed(snapshot, self._describe())
        is_recut = self.is_own_part and (stored["size"] != init().size or stored.get("resized"))
        if not position["rows"] or not (has_changed or (is_recut and not stored.get("trained"))):
            return
        if self._own_rows and "seen" in snapshot.arrays and not has_changed:
            seed, (seen,) = self._shard.seed_of(number), snapshot.arrays["seen"]
            self._rest = self._shard.only(self._own_rows.resume(number, seed, seen))
            self._rows_before_rest = position["rows"]
        else:
            position["rows"] = 0
            data_changes.start_epoch_again(snapshot, position["epoch"])

    def _describe(self) -> Dict[str, Any]:
        """A dataset's first elements may be random, so only arrays are compared by value."""
        source, parts = self._shard.source, init().size if self.is_own_part else 1
        sample = source.fingerprint if isinstance(source, Arrays) else None
        unit = "rows" if self.batch_size else "batches"
        own = data_changes.describe(source.rows, unit, sample, parts)
        return dict(collectives.gather(own)[0])

    def start(self, first_epoch: int) -> None:
        position = self.position
        self._shard.passes = position["pass"]
        if position["epoch"] < first_epoch:
            self._begin_epoch(first_epoch, position["pass"])
        position["pass"] = max(position["pass"], position["epoch"])

    def steps_done(self) -> int:
        return max(bool(self.position["rows"]), (self.steps or 0) - self._steps_left())

    def executions(self) -> Iterator[Execution]:
        """Their work is a batch, or a `Run` if `per_execution` is above 1."""
        number, group = self.position["pass"], self._group
        self._shard.passes = number + 1
        shard, rows, limit = self._reading()
        if not self._steps_left():
            return
        if self.per_execution == 1:
            for step, batch in enumerate(shard.batches(number, group, rows, limit), 1):
                yield Execution(batch, 1, int(step % group == 0))
        else:
            for run in shard.in_runs(self.per_execution, number, group, rows, limit):
                yield Execution(run, len(run.rows), len(run.rows) // group)

    def count_updates(self, count: int) -> None:
        self.position["rows"] += count * (self.batch_size or 1) * self._group * init().size

    def next_epoch(self) -> None:
        self._shard.passes = self.position["pass"] + 1
        self._begin_epoch(self.position["epoch"] + 1, self._shard.passes)

    def _begin_epoch(self, epoch: int, number: int) -> None:
        self.position.update({"epoch": epoch, "pass": number, "rows": 0})
        self._rest, self._rows_before_rest = None, 0

    def _reading(self) -> Tuple[Shard, int, Optional[int]]:
        """Return what is being read, the rows of it that are done, and its limit."""
        before = self._rows_before_rest
        limit = self._limit and max(0, self._limit - before // (self.examples_per_step or 1))
        shard = self._shard if self._rest is None else self._rest
        return shard, self.position["rows"] - before, limit

    def _steps_left(self) -> int:
        shard, rows, limit = self._reading()
        return shard.steps(self._group, rows, limit)

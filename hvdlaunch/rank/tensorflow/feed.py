"""Feed a `Shard` to the training loop."""

from typing import Any, Iterator, Optional, Tuple

from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sharding import Shard


class ShardFeed:
    def __init__(self, shard: Shard, group: int, limit: Optional[int] = None) -> None:
        """`group` batches make one update, and `limit` caps the batches in an epoch."""
        self._shard, self._group, self._limit = shard, group, limit
        shard.check_for_training()
        self.batch_size, self.is_own_part = shard.batch_size, shard.is_own_part
        self.position = {"epoch": 0, "pass": shard.passes, "rows": 0}
        self.steps: Optional[int] = shard.steps(group, 0, limit)
        self.examples_per_step = shard.batch_size and shard.batch_size * init().size

    def start(self, first_epoch: int) -> None:
        position = self.position
        self._shard.passes = position["pass"]
        position["epoch"] = max(position["epoch"], first_epoch)
        position["pass"] = max(position["pass"], position["epoch"])

    def steps_done(self) -> int:
        left = self._shard.steps(self._group, self.position["rows"], self._limit)
        return max(0, (self.steps or 0) - left)

    def batches(self) -> Iterator[Tuple[Any, bool]]:
        number, rows = self.position["pass"], self.position["rows"]
        self._shard.passes = number + 1
        batches = self._shard.batches(number, self._group, rows, self._limit)
        return ((batch, step % self._group == 0) for step, batch in enumerate(batches, 1))

    def count_update(self) -> None:
        self.position["rows"] += (self.batch_size or 1) * self._group * init().size

    def next_epoch(self) -> None:
        epoch, number = self.position["epoch"], self.position["pass"]
        self._shard.passes = number + 1
        self.position.update({"epoch": epoch + 1, "pass": number + 1, "rows": 0})

"""Report a rank's steps to the launcher, about once a second."""

import time
from typing import Optional

from hvdlaunch.rank.hook import channel
from hvdlaunch.shared.protocol import reports

_SECONDS = 1.0


class Progress:
    def __init__(self, examples_per_batch: Optional[int]) -> None:
        """`examples_per_batch` counts all ranks."""
        self._examples = examples_per_batch
        self._first: Optional[float] = None  # The first batch is left out: it builds the graph.
        self._reported = self._waited = 0.0
        self._batches = 0

    def batch_done(
        self, step: int, batches_left: Optional[int], loss: Optional[float], waited: float
    ) -> None:
        """`waited` is how long this rank waited for the others to reach the same point."""
        now = time.monotonic()
        if self._first is None:
            self._first = self._reported = now
            return
        self._batches += 1
        self._waited += waited
        if now - self._reported >= _SECONDS:
            seconds_each = (now - self._first) / self._batches
            channel.report(
                reports.Step(
                    step=step,
                    loss=loss,
                    examples_per_second=self._examples and self._examples / seconds_each,
                    seconds_left=None if batches_left is None else batches_left * seconds_each,
                    waiting=self._waited / (now - self._reported),
                )
            )
            self._reported, self._waited = now, 0.0

"""Report a rank's steps, and where their time goes, to the launcher about once a second."""

import time
from typing import Optional

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.training.step_status import StepStatus
from hvdlaunch.shared.protocol import reports

_SECONDS = 1.0


class Progress:
    """The first execution is left out of all figures, since it builds the graph."""

    def __init__(self, examples_per_batch: Optional[int]) -> None:
        """`examples_per_batch` counts all ranks."""
        self.blocked = 0.0
        """For how long the last execution waited for collectives. The next one tells why."""
        self._examples = examples_per_batch
        self._first: Optional[float] = None
        self._reported, self._batches = 0.0, 0
        self._last = 0.0, 0.0
        self._seconds = [0.0] * 4  # since the last report: in all, loading, exchanging, waiting

    def add(self, steps: int, loading: float, seconds: float, status: StepStatus) -> None:
        if self._first is None:
            self._first = self._reported = time.monotonic()
            return
        self._batches += steps
        parts = (*self._last, status.least_blocked, max(0, self.blocked - status.least_blocked))
        self._seconds = [total + part for total, part in zip(self._seconds, parts)]
        self._last, self.blocked = (seconds, loading), min(status.blocked, seconds - loading)

    def report(self, step: int, batches_left: Optional[int], loss: Optional[float]) -> None:
        now, (seconds, loading, exchanging, waiting) = time.monotonic(), self._seconds
        if now - self._reported < _SECONDS or not self._batches or self._first is None:
            return
        seconds_each = (now - self._first) / self._batches
        channel.report(
            reports.Step(
                step=step,
                loss=loss,
                examples_per_second=self._examples and self._examples / seconds_each,
                seconds_left=None if batches_left is None else batches_left * seconds_each,
                seconds=seconds,
                loading=seconds and loading / seconds,
                exchanging=seconds and exchanging / seconds,
                waiting=seconds and waiting / seconds,
            )
        )
        self._reported, self._seconds = now, [0.0] * 4

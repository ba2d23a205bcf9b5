"""What the loop needs from the model, the data and the checkpoints. Only mypy imports this."""

from typing import Any, Dict, Iterator, Optional, Protocol

from hvdlaunch.rank.training.cadence import Cadence
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import NotFinite
from hvdlaunch.rank.training.loop import Execution
from hvdlaunch.rank.training.step_status import Requests, StepStatus


class Trainee(Protocol):
    """A model with its optimizers. Every rank calls each method at the same point."""

    step: int
    group: int

    @property
    def learning_rate(self) -> float: ...

    def synchronise(self) -> None: ...

    def restore(self, snapshot: Snapshot, path: Optional[str]) -> None: ...

    def snapshot(self, state: Dict[str, Any], whole: bool) -> Snapshot: ...

    def announce(self) -> None: ...

    def reseed(self, batch: int) -> None: ...

    def sync_step(self, requests: Requests, loss: Any, next_batch: Any) -> StepStatus: ...

    def on_any_rank(self, condition: bool) -> bool: ...

    def average_statistics(self) -> None: ...

    def report_noise(self) -> None: ...

    def prepare_checks(self) -> None: ...

    def check_weights(self) -> bool: ...

    def not_finite(self, what: str, step: int, kept: Optional[str]) -> NotFinite: ...


class Feed(Protocol):
    """This rank's batches, epoch after epoch."""

    position: Dict[str, int]
    """The `epoch`, and whatever else the feed needs to go on. Checkpoints store it."""
    examples_per_step: Optional[int]
    per_execution: int
    """The steps of a full execution."""

    @property
    def steps(self) -> Optional[int]:
        """Return the steps in a whole epoch, if that is known."""

    @property
    def is_at_end(self) -> bool:
        """Tell whether the update that was just counted is the epoch's last."""

    def remember(self, snapshot: Snapshot, whole: bool) -> None: ...

    def restore(self, snapshot: Snapshot) -> None: ...

    def start(self, first_epoch: int) -> None: ...

    def steps_done(self) -> int:
        """Count the steps of this epoch that came before a resume."""

    def executions(self) -> Iterator[Execution]:
        """Yield what is left of this epoch."""

    def count_updates(self, count: int) -> None: ...

    def next_epoch(self) -> None: ...


class CheckpointFolder(Protocol):
    writes: bool
    cadence: Cadence

    def is_busy(self) -> bool: ...

    def settle(self) -> Optional[str]: ...


class Checkpoints(Protocol):
    every: Optional[int]
    superseded: bool
    is_automatic: bool
    folder: CheckpointFolder

    @property
    def last(self) -> Optional[str]: ...

    @property
    def overdue(self) -> bool: ...

    def open(self) -> Optional[Snapshot]: ...

    def save(self, snapshot: Snapshot, step: int, drain: bool) -> None: ...

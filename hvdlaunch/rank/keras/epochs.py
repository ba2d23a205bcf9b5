"""What `fit` does around its steps, under the library and under `--auto`.

Keras's own loop cannot be used: it can neither start in the middle of an epoch, nor let the ranks
agree before callbacks see a metric.
"""

from numbers import Real
from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence, Tuple

import tensorflow as tf

from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.keras import compat, variables
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.metrics import Logs
from hvdlaunch.rank.keras.resuming import plain
from hvdlaunch.rank.keras.resuming.callback_memory import CallbackMemory, is_from_keras
from hvdlaunch.rank.keras.training import Training
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import ScriptError
from hvdlaunch.rank.training.loop import Epoch, Loop

KERAS_BATCH_SIZE = 32


class FitArguments(NamedTuple):
    """The last three are Keras 2's."""

    x: Any = None
    y: Any = None
    batch_size: Optional[int] = None
    epochs: int = 1
    verbose: Any = "auto"
    callbacks: Any = None
    validation_split: float = 0.0
    validation_data: Any = None
    shuffle: bool = True
    class_weight: Optional[Dict[int, float]] = None
    sample_weight: Any = None
    initial_epoch: int = 0
    steps_per_epoch: Optional[int] = None
    validation_steps: Optional[int] = None
    validation_batch_size: Optional[int] = None
    validation_freq: Any = 1
    max_queue_size: int = 10
    workers: int = 1
    use_multiprocessing: bool = False

    def data(self) -> Tuple[Any, Any]:
        """Return the training data and the validation data, each as one object."""
        rows, held_out = _packed(self.x, self.y, self.sample_weight), self.validation_data
        if self.validation_split and held_out is None:
            return _split(rows, self.validation_split)
        return rows, _packed(*held_out) if isinstance(held_out, (tuple, list)) else held_out


def run_epochs(
    training: Training,
    loop: Loop,
    arguments: FitArguments,
    given: Sequence[Any],
    listeners: Any,
    train: Callable[[Epoch], Logs],
    validate: Optional[Callable[[], Logs]],
    snapshot: Optional[Snapshot],
    resume_late: Callable[[], None] = lambda: None,
) -> Logs:
    """Return the last epoch's logs. `given` are all callbacks, and `listeners` this rank's.

    `resume_late` runs after on_train_begin.
    """
    model, stored = training.model, snapshot.state if snapshot else {}
    model.stop_training, loop.is_in_fit = False, True
    memory = CallbackMemory(model, given, snapshot)
    with _keeping_rates(training.optimizers if snapshot else ()):
        memory.begin(listeners, loop.is_superseded)
    resume_late()
    memory.recall()
    logs: Logs = plain.decode(stored.get("logs", {"dict": []}), ())
    has_begun = stored.get("in_epoch", False)  # The first epoch had begun before the resume.
    is_trained = stored.get("trained", False)  # And all of its batches were done.
    may_take_long = bool(validate) or not all(
        isinstance(each, Checkpoint) or (is_from_keras(each) and not vars(each).get("on_epoch_end"))
        for each in given
    )

    def extend(snapshot: Snapshot, whole: bool) -> None:
        memory.remember(snapshot, whole)
        numbers = {name: float(each) for name, each in logs.items() if isinstance(each, Real)}
        snapshot.state.update(
            logs=plain.Encoder([])(numbers), in_epoch=has_begun, trained=is_trained
        )

    loop.extenders.append(extend)
    for epoch in loop.epochs(arguments.initial_epoch, arguments.epochs):
        if not epoch.first_batch:
            model.reset_metrics()
        with _keeping_rates(training.optimizers if has_begun else ()):
            listeners.on_epoch_begin(epoch.number)
        if has_begun:  # What on_epoch_begin does must count only once.
            memory.recall()
        memory.forget()
        has_begun = True
        if not is_trained:
            logs, is_trained = train(epoch), True
            loop.end_batches(may_take_long)
        if validate and _is_due(epoch.number + 1, arguments.validation_freq):
            logs.update({"val_" + name: value for name, value in validate().items()})
        lengths = {name: len(values) for name, values in _history_of(model).items()}
        listeners.on_epoch_end(epoch.number, logs)
        history = _history_of(model).items()  # which has what callbacks add too, such as a WER
        added = {name: values[-1] for name, values in history if len(values) > lengths.get(name, 0)}
        loop.logs = {**logs, **added}
        agree_on_stopping(model, loop)
        has_begun = is_trained = False
    if setting("bench"):  # What follows would save a model that was not meant to be trained.
        raise SystemExit(0)
    inner = compat.innermost(model.optimizer)
    if arguments.epochs > 0 and getattr(inner, "use_ema", False):
        inner.finalize_variable_values(model.trainable_weights)
    return logs


def _history_of(model: Any) -> Dict[str, Any]:
    return getattr(getattr(model, "history", None), "history", {})


def _keeping_rates(optimizers: Sequence[Any]) -> Any:
    rates = (compat.raw(compat.written_rate(compat.innermost(each))) for each in optimizers)
    return variables.preserved(each for each in rates if isinstance(each, tf.Variable))


def agree_on_stopping(model: Any, loop: Loop) -> None:
    loop.stopped = model.stop_training = any(collectives.gather(bool(model.stop_training)))


def _packed(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    if isinstance(x, (Shard, tf.data.Dataset)):
        if y is not None or sample_weight is not None:
            raise ScriptError(
                "a dataset must hold its own targets and weights", "leave out y and sample_weight"
            )
        return x
    if y is None and sample_weight is not None:
        raise ScriptError(
            "sample_weight needs y", "pass hl.shard((x, y, sample_weight), batch_size)"
        )
    if y is None and not isinstance(x, (tuple, list)):
        return x  # as Keras hands it to train_step
    return tuple(part for part in (x, y, sample_weight) if part is not None)


def _split(rows: Any, share: float) -> Tuple[Any, Any]:
    if not all(hasattr(each, "shape") for each in tf.nest.flatten(rows)):
        raise ScriptError("validation_split works on arrays only", "pass validation_data instead")
    cut = int(tf.nest.flatten(rows)[0].shape[0] * (1 - share))
    return (
        tf.nest.map_structure(lambda column: column[:cut], rows),
        tf.nest.map_structure(lambda column: column[cut:], rows),
    )


def _is_due(epoch: int, frequency: Any) -> bool:
    return bool(epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency)

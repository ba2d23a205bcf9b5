"""`fit` and `evaluate` for a distributed model.

They drive the model's own train_step and test_step. Keras's loop cannot be used: it can neither
start in the middle of an epoch, nor let the ranks agree before callbacks see a metric.
"""

from typing import Any, Callable, Dict, Optional, Sequence

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.hook.printing import say
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.keras import callbacks as adapt
from hvdlaunch.rank.keras import compat, step_sync
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.compat import innermost
from hvdlaunch.rank.keras.metrics import Totals, examples_in
from hvdlaunch.rank.keras.training import Training
from hvdlaunch.rank.tensorflow import collectives, sources
from hvdlaunch.rank.tensorflow.feed import ShardFeed
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sharding import Shard, shard
from hvdlaunch.rank.training.errors import ScriptError
from hvdlaunch.rank.training.loop import Epoch, Loop

_KERAS_BATCH_SIZE = 32


def fit(
    training: Training,
    x: Any = None,
    y: Any = None,
    batch_size: Optional[int] = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Optional[Dict[int, float]] = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: Optional[int] = None,
    validation_steps: Optional[int] = None,
    validation_batch_size: Optional[int] = None,
    validation_freq: Any = 1,
    max_queue_size: Any = None,
    workers: Any = None,
    use_multiprocessing: Any = None,
) -> Any:
    """The last three are Keras 2's, for generators, and have no effect."""
    model = training.model
    if setting("auto") and not init().data:  # The script counted them for all of the data.
        steps_per_epoch, validation_steps = (
            steps and -(-steps // init().size) for steps in (steps_per_epoch, validation_steps)
        )
    rows = _packed(x, y, sample_weight)
    if validation_split and validation_data is None:
        rows, validation_data = _split(rows, validation_split)
    data = _as_shard(rows, batch_size, shuffle, False, steps_per_epoch)
    data.passes = data.passes if data is rows else training.passes
    validate = None
    if validation_data is not None:
        held_out = (
            _packed(*validation_data)
            if isinstance(validation_data, (tuple, list))
            else validation_data
        )
        size = validation_batch_size or data.batch_size
        validate = Evaluation(
            model, _as_shard(held_out, size, False, True, validation_steps), validation_steps
        )
    given = adapt.flattened(callbacks)
    checkpoint = next((each for each in given if isinstance(each, Checkpoint)), None)

    feed = ShardFeed(data, training.group, steps_per_epoch)
    with training.loop_over(feed, checkpoint) as loop, adapt.scaled_schedules(
        given, training.rates[0], epochs
    ):
        step = _TrainStep(training, loop, data, class_weight, adapt.may_stop_mid_epoch(given))
        if setting("auto"):
            say(f"--auto: each rank takes {feed.steps:,} batches in an epoch")
        snapshot = loop.resume()
        listeners = adapt.for_this_rank(
            model, given, verbose, add_history=True, epochs=epochs, steps=feed.steps
        )
        model.stop_training = False
        listeners.on_train_begin()
        if snapshot:
            adapt.recall(model, given, snapshot)
        loop.extend_snapshot = lambda snapshot: adapt.remember(model, given, snapshot)
        logs: Dict[str, Any] = {}
        for epoch in loop.epochs(initial_epoch, epochs):
            if not epoch.first_batch:
                model.reset_metrics()
            listeners.on_epoch_begin(epoch.number)
            logs = step.through(epoch, listeners)
            if validate and _is_due(epoch.number + 1, validation_freq):
                logs.update({"val_" + name: value for name, value in validate(listeners).items()})
            listeners.on_epoch_end(epoch.number, logs)
            loop.stopped = model.stop_training = any(collectives.gather(bool(model.stop_training)))
    if setting("bench"):  # What follows would save a model that was not meant to be trained.
        raise SystemExit(0)
    training.passes = data.passes
    inner = innermost(model.optimizer)
    if epochs > 0 and getattr(inner, "use_ema", False):
        inner.finalize_variable_values(model.trainable_weights)
    listeners.on_train_end(logs=logs)
    return model.history


def evaluate(
    model: Any,
    x: Shard,
    verbose: Any = "auto",
    steps: Optional[int] = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Any:
    listeners = adapt.for_this_rank(
        model, adapt.flattened(callbacks), verbose, epochs=1, steps=steps or x.evaluation_steps()
    )
    logs = Evaluation(model, x, steps)(listeners)
    values = list(logs.values())
    return logs if return_dict else values[0] if len(values) == 1 else values


def _compiled(model: Any, step: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
    """Tracing creates the variables of the model, its optimizer and its metrics, and runs nothing.

    It is never XLA, whatever the model's jit_compile, since Horovod's operations cannot be.
    """
    if model.run_eagerly:
        return step
    function = tf.function(step, input_signature=list(signature))
    function.get_concrete_function()
    return function  # type: ignore[no-any-return]


class _TrainStep:
    def __init__(
        self,
        training: Training,
        loop: Loop,
        data: Shard,
        class_weight: Optional[Dict[int, float]],
        may_stop: bool,
    ) -> None:
        model = training.model
        self._model, self._loop, self._may_stop = model, loop, may_stop
        self._names: Sequence[str] = ()
        counter = compat.train_counter(model)

        def step(batch: Any, requests: Any, next_batch: Any) -> Any:
            logs = model.train_step(_weighted(batch, class_weight) if class_weight else batch)
            if counter is not None:
                counter.assign_add(1)
            self._names = list(step_sync.scalars(logs))
            training.reseed(next_batch)
            return step_sync.sync_step(requests, logs)

        signature = [data.element_spec(), tf.TensorSpec([2]), tf.TensorSpec([], tf.int64)]
        self._step = _compiled(model, step, signature)
        if model.run_eagerly and not model.built:
            model(tf.keras.utils.unpack_x_y_sample_weight(next(data.batches(0, 1, limit=1)))[0])
        if not model.run_eagerly:
            model.train_tf_function = self._step

    def through(self, epoch: Epoch, listeners: Any) -> Dict[str, Any]:
        loop, totals = self._loop, Totals(self._model)
        for number, batch in enumerate(epoch, epoch.first_batch):
            listeners.on_train_batch_begin(number)
            result = self._step(batch, loop.requests(), np.int64(loop.batch + 1))
            status = step_sync.read(result, self._names)
            loop.check(status)
            totals.add(status.logs, examples_in(batch))
            listeners.on_train_batch_end(number, dict(status.logs))
            if self._may_stop:
                loop.stopped = any(collectives.gather(bool(self._model.stop_training)))
                self._model.stop_training = loop.stopped
        return totals.over_all_ranks()


class Evaluation:
    """No collective runs until the end, so the ranks may take different numbers of steps."""

    def __init__(self, model: Any, data: Shard, steps: Optional[int]) -> None:
        self._model = model
        self._batches = data.evaluation_batches().take(-1 if steps is None else steps)
        self._step: Optional[Callable[..., Any]] = None

    def __call__(self, listeners: Any) -> Dict[str, Any]:
        model = self._model
        self._step = self._step or _compiled(
            model,
            lambda batch: step_sync.scalars(model.test_step(batch)),
            [self._batches.element_spec],
        )
        totals = Totals(model)
        listeners.on_test_begin()
        model.reset_metrics()
        for number, batch in enumerate(self._batches):
            listeners.on_test_batch_begin(number)
            logs = {name: float(value) for name, value in self._step(batch).items()}
            totals.add(logs, examples_in(batch))
            listeners.on_test_batch_end(number, logs)
        logs = totals.over_all_ranks()
        listeners.on_test_end(logs)
        return logs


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


def _as_shard(
    rows: Any, batch_size: Optional[int], shuffle: bool, evaluation: bool, steps: Optional[int]
) -> Shard:
    """What the script has not sharded itself is sharded here, or all ranks would train on it."""
    if isinstance(rows, Shard):
        return rows
    if isinstance(rows, tf.data.Dataset):
        if evaluation and steps:
            rows = rows.take(steps * init().size)
        elif steps and any(collectives.gather(int(rows.cardinality()) > steps * init().size)):
            rows = rows.repeat()  # Each short epoch goes on where the last one ended.
        return Shard(
            sources.Stream(rows, count=evaluation or not steps),
            None,
            shuffle=False,
            evaluation=evaluation,
        )
    size = batch_size or init().batch_size or _KERAS_BATCH_SIZE
    return shard(rows, size, shuffle=bool(shuffle), evaluation=evaluation)


def _split(rows: Any, share: float) -> Any:
    if isinstance(rows, (Shard, tf.data.Dataset)):
        raise ScriptError("validation_split works on arrays only", "pass validation_data instead")
    cut = int(len(tf.nest.flatten(rows)[0]) * (1 - share))
    return (
        tf.nest.map_structure(lambda column: column[:cut], rows),
        tf.nest.map_structure(lambda column: column[cut:], rows),
    )


def _weighted(batch: Any, class_weight: Dict[int, float]) -> Any:
    x, y, weight = tf.keras.utils.unpack_x_y_sample_weight(batch)
    one_hot = y.shape.rank > 1 and y.shape[-1] != 1
    classes = (
        tf.argmax(y, -1) if one_hot else tf.cast(y[..., 0] if y.shape.rank > 1 else y, tf.int64)
    )
    table = [float(class_weight.get(index, 1.0)) for index in range(int(max(class_weight)) + 2)]
    by_class = tf.gather(table, tf.minimum(classes, len(table) - 1))
    return x, y, by_class if weight is None else by_class * tf.cast(weight, tf.float32)


def _is_due(epoch: int, frequency: Any) -> bool:
    return bool(epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency)

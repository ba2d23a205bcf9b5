"""The library's `fit` and `evaluate`, which drive the model's own train_step and test_step."""

from typing import Any, Dict, Optional, Sequence

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.keras import callbacks as adapt
from hvdlaunch.rank.keras import compat, proof, step_sync, steps
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.epochs import (
    KERAS_BATCH_SIZE,
    FitArguments,
    agree_on_stopping,
    run_epochs,
)
from hvdlaunch.rank.keras.metrics import Logs, Totals
from hvdlaunch.rank.keras.training import Training, report_batch
from hvdlaunch.rank.tensorflow import batches, collectives, sources
from hvdlaunch.rank.tensorflow.feed import ShardFeed
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sharding import Shard, shard
from hvdlaunch.rank.training.loop import Epoch, Loop


def fit(training: Training, *positional: Any, **keywords: Any) -> Any:
    model, arguments = training.model, FitArguments(*positional, **keywords)
    rows, held_out = arguments.data()
    data = _as_shard(
        rows, arguments.batch_size, arguments.shuffle, False, arguments.steps_per_epoch
    )
    data.passes = data.passes if data is rows else training.passes
    evaluation = None
    if held_out is not None:
        size, limit = arguments.validation_batch_size or data.batch_size, arguments.validation_steps
        evaluation = Evaluation(model, _as_shard(held_out, size, False, True, limit), limit)
    given = adapt.flattened(arguments.callbacks)
    checkpoint = next((each for each in given if isinstance(each, Checkpoint)), None)

    feed = ShardFeed(data, training.group, arguments.steps_per_epoch)
    report_batch(data.batch_size, model)
    with training.loop_over(feed, checkpoint) as loop, adapt.scaled_schedules(
        given, training.rates[0], arguments.epochs
    ):
        step = _TrainStep(
            training, loop, data, arguments.class_weight, adapt.may_stop_mid_epoch(given)
        )
        snapshot = loop.open()
        loop.resume(snapshot)
        listeners = adapt.for_this_rank(
            model,
            given,
            arguments.verbose,
            add_history=True,
            epochs=arguments.epochs,
            steps=feed.steps,
        )
        with compat.showing_graph(model, step.step.function):
            logs = run_epochs(
                training,
                loop,
                arguments,
                given,
                listeners,
                lambda epoch: step.through(epoch, listeners),
                (lambda: evaluation(listeners)) if evaluation else None,
                snapshot,
            )
    training.passes = data.passes
    training.forget_graphs()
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
        self._proven = False
        self._names: Sequence[str] = ()
        counter = compat.train_counter(model)

        def step(batch: Any, requests: Any, next_batch: Any) -> Any:
            train_step = steps.python_of(model.train_step)
            logs = steps.flat_logs(train_step(steps.with_class_weights(batch, class_weight)))
            if counter is not None:
                counter.assign_add(1)
            self._names = list(step_sync.scalars(logs))
            training.reseed(next_batch)
            return step_sync.sync_step(requests, logs), logs

        more = [tf.TensorSpec([2]), tf.TensorSpec([], tf.int64)]
        self.step = steps.Step(model, step, data.element_spec(), more, training.step)
        if model.run_eagerly and not model.built:
            steps.build_by_calling(model, next(data.batches(0, 1, limit=1)))

    def through(self, epoch: Epoch, listeners: Any) -> Logs:
        loop, totals = self._loop, Totals(self._model, self.step.merger)
        for number, batch in enumerate(epoch, epoch.first_batch):
            if not self._proven:
                self._proven = True
                proof.prove_one_model(self._model, batch)
            listeners.on_train_batch_begin(number)
            result, own = self.step(batch, loop.requests(), np.int64(loop.batch + 1))
            status = step_sync.read(result, self._names)
            loop.check(status)
            totals.add(status.logs, batches.rows_in(batch), own)
            listeners.on_train_batch_end(number, dict(status.logs))
            if self._may_stop:
                agree_on_stopping(self._model, loop)
        return totals.over_all_ranks()


class Evaluation:
    """No collective runs until the end, so the ranks may take different numbers of steps."""

    def __init__(self, model: Any, data: Shard, limit: Optional[int]) -> None:
        self._model = model
        self._batches = data.evaluation_batches().take(-1 if limit is None else limit)
        self._step: Any = None

    def __call__(self, listeners: Any) -> Logs:
        model = self._model
        self._step = self._step or steps.test_step(model, self._batches.element_spec)
        totals = Totals(model, self._step.merger)
        listeners.on_test_begin()
        model.reset_metrics()
        for number, batch in enumerate(self._batches):
            listeners.on_test_batch_begin(number)
            own = self._step(batch)
            logs = {name: float(value) for name, value in step_sync.scalars(own).items()}
            totals.add(logs, batches.rows_in(batch), own)
            listeners.on_test_batch_end(number, logs)
        logs = totals.over_all_ranks()
        listeners.on_test_end(logs)
        return logs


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
    size = batch_size or init().batch_size or KERAS_BATCH_SIZE
    return shard(rows, size, shuffle=bool(shuffle), evaluation=evaluation)

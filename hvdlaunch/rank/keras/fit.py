"""The library's `fit` and `evaluate`, which drive the model's own train_step and test_step."""

import functools
from typing import Any, Dict, Optional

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
from hvdlaunch.rank.keras.executions import Executor, steps_in_one
from hvdlaunch.rank.keras.metrics import Logs, Totals
from hvdlaunch.rank.keras.training import Training
from hvdlaunch.rank.tensorflow import batches, collectives, runs, sources
from hvdlaunch.rank.tensorflow.feed import ShardFeed
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.runs import Run
from hvdlaunch.rank.tensorflow.sharding import Shard, shard
from hvdlaunch.rank.training.loop import Epoch, Loop
from hvdlaunch.rank.training.step_status import StepStatus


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
    feed.per_execution = steps_in_one(model, training.group, data.sample)
    training.report_batch(data.batch_size)
    with training.loop_over(feed, checkpoint, arguments.epochs) as loop, adapt.scaled_schedules(
        given, training.rates[0], arguments.epochs
    ):
        may_stop = adapt.may_stop_mid_epoch(given)
        trace = functools.partial(
            _TrainStep, training, loop, data, arguments.class_weight, may_stop, feed.per_execution
        )
        step, traced_for = trace(), training.scaling
        snapshot = loop.open()
        loop.resume(snapshot)
        if traced_for.rule == "auto" and training.scaling != traced_for:
            step = trace()  # The checkpoint has brought another base batch.
        listeners = adapt.for_this_rank(
            model,
            given,
            arguments.verbose,
            add_history=True,
            epochs=arguments.epochs,
            steps=feed.steps,
        )
        with compat.showing_graph(model, step.executor.step.function):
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
    return logs if return_dict else compat.as_evaluate_returns(model, logs)


class _TrainStep:
    def __init__(
        self,
        training: Training,
        loop: Loop,
        data: Shard,
        class_weight: Optional[Dict[int, float]],
        may_stop: bool,
        per_execution: int,
    ) -> None:
        model = training.model
        self._model, self._loop, self._may_stop = model, loop, may_stop
        self._spec, self._is_single, self._proven = data.element_spec(), per_execution == 1, False
        self._controls = np.zeros((per_execution, 0), np.float32)
        counter = compat.train_counter(model)

        def train(batch: Any, _: Any) -> Any:
            train_step = steps.python_of(model.train_step)
            logs = steps.flat_logs(train_step(steps.with_class_weights(batch, class_weight)))
            if counter is not None:
                counter.assign_add(1)
            return logs, None

        self.executor = Executor(
            training, train, self._spec, (0, 0), self._is_single, training.step
        )
        if model.run_eagerly and not model.built:
            steps.build_by_calling(model, data.sample())

    def through(self, epoch: Epoch, listeners: Any) -> Logs:
        model, loop, number = self._model, self._loop, epoch.first_batch
        totals = Totals(model, self.executor.step.merger)
        for work in epoch:
            run = Run([batches.rows_in(work)], [work]) if self._is_single else work
            if not self._proven:
                self._proven = True
                first = (
                    run.batches[0] if run.batches else runs.batch_at(run.lists or (), 0, self._spec)
                )
                proof.prove_one_model(model, first)
            listeners.on_train_batch_begin(number)
            status = self._execute(run, totals)
            loop.check(status)
            number += len(run.rows)
            listeners.on_train_batch_end(number - 1, dict(status.logs))
            if self._may_stop:
                agree_on_stopping(model, loop)
        model.stop_training = model.stop_training or loop.stopped
        return totals.over_all_ranks()

    def _execute(self, run: Run, totals: Totals) -> StepStatus:
        executor, loop, rows = self.executor, self._loop, sum(run.rows)
        requests = loop.requests(self._model.stop_training)
        if self._is_single:
            status, own = executor.single(run.batches[0], self._controls[0], loop.batch, requests)
            totals.add(status.logs, rows, own)
            return status
        values, own = executor.several(run, self._controls, loop.batch)
        totals.add(dict(zip(executor.names, np.dot(run.rows, values) / rows)), rows, own)
        return executor.sync(values, 1, requests)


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
            for part in batches.fitting(batch):
                own = self._step(part)
                logs = {name: float(value) for name, value in step_sync.scalars(own).items()}
                totals.add(logs, batches.rows_in(part), own)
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

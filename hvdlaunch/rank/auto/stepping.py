"""Run the steps of an epoch, and let the callbacks see every batch that they would see alone."""

import contextlib
import functools
import itertools
from typing import Any, Callable, Dict, Iterator, Optional, cast

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.auto import counters, randomness, updates, world
from hvdlaunch.rank.auto.data.dealer import Dealer, Work
from hvdlaunch.rank.auto.data.journal import Journal
from hvdlaunch.rank.auto.data.sources import Source, Span
from hvdlaunch.rank.auto.files import lockstep
from hvdlaunch.rank.auto.updates import AutoTraining
from hvdlaunch.rank.hook.printing import warn
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat, proof, step_sync, steps, variables
from hvdlaunch.rank.keras.epochs import agree_on_stopping
from hvdlaunch.rank.keras.executions import Executor
from hvdlaunch.rank.keras.metrics import Logs, Totals
from hvdlaunch.rank.tensorflow import batches, collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.runs import Run
from hvdlaunch.rank.tensorflow.sources import Turn
from hvdlaunch.rank.training.loop import Epoch, Loop
from hvdlaunch.rank.training.step_status import Requests, StepStatus


@contextlib.contextmanager
def _in_batches(source: Source, journal: Journal, salt: object) -> Iterator[None]:
    with journal.epoch():
        lockstep.enter_collective()
        before, state.auto.in_batches = state.auto.in_batches, True
        try:
            with randomness.own((salt, init().rank), not source.needs_shared_randomness):
                yield
        finally:
            state.auto.in_batches = before


def _tell(callback: Callable[..., Any], *arguments: Any) -> None:
    """Every rank makes the same calls to the callbacks, although it has batches of its own."""
    before, state.auto.in_callbacks = state.auto.in_callbacks, True
    try:
        callback(*arguments)
    finally:
        state.auto.in_callbacks = before


class _Traced(Executor):
    def __init__(
        self,
        training: AutoTraining,
        source: Source,
        dealer: Dealer,
        class_weight: Optional[Dict[int, float]],
        salt: object,
    ) -> None:
        model = training.model
        self.takes_one_row: Optional[bool] = None
        counter = compat.train_counter(model)

        def train(batch: Any, controls: Any) -> Any:
            updates.controls().assign(controls)
            values = tf.unstack(controls)
            begun = values[updates.BATCHES] * values[updates.ENDS_UPDATE]
            with training.in_step():
                train_step = steps.python_of(model.train_step)
                logs = steps.flat_logs(train_step(steps.with_class_weights(batch, class_weight)))
                counters.catch_up(begun, training.operations)
            if counter is not None:
                counter.assign_add(tf.cast(begun, counter.dtype))
            return logs, values[updates.LOG_WEIGHT]

        steps.build_by_calling(model, batches.fitting(source.sample)[0])
        sizes = updates.CONTROLS, 2 * dealer.hand_size
        super().__init__(training, train, source.spec, sizes, dealer.per_execution == 1, salt)


class TrainStep:
    def __init__(
        self,
        training: AutoTraining,
        loop: Loop,
        source: Source,
        dealer: Dealer,
        class_weight: Optional[Dict[int, float]],
        salt: object,
    ) -> None:
        self._training, self._loop, self._source, self._dealer = training, loop, source, dealer
        self._class_weight, self._salt = class_weight, salt
        self._traced: _Traced = cast(_Traced, None)
        self._train_function: Any = None
        self._has_begun = False
        self.journal = Journal(source, "training journal")

    def trace(self) -> None:
        dealer, weights = self._dealer, self._class_weight
        pace = dealer.batches_per_step, dealer.per_execution, self._training.scaling
        options = self._source.spec, dict(weights or {}), pace
        make = functools.partial(_Traced, self._training, self._source, dealer, weights, self._salt)
        self._traced = self._training.traced("train", options, make)
        self._train_function = self._training.model.train_function
        self._training.written = self._traced.step.written

    def _trace_and_share(self) -> None:
        self.trace()
        self._training.synchronise()
        self._training.reseed(self._loop.batch)
        self._training.announce()

    def _begin(self) -> None:
        """As in Keras, the step is traced after the first callbacks, which may change the model."""
        training = self._training
        if not self._traced:
            self._trace_and_share()
        with world.preserved():
            proof.prove_one_model(training.model, batches.fitting(self._source.sample)[0])
        self._has_begun = True

    def through(self, epoch: Epoch, listeners: Any, may_stop: bool) -> Logs:
        """Callbacks hear of an execution's first batch before it, and of the others after it.

        With steps_per_execution they hear of that many at a time, as they do alone.
        """
        model, loop = self._training.model, self._loop
        if not self._has_begun:
            self._begin()
        totals, logs = Totals(model, self._traced.step.merger), {}
        number, stride = self._dealer.position["done"], compat.steps_per_execution(model)
        end = None if compat.KERAS_3 else self._dealer.batches_per_epoch
        with _in_batches(
            self._source, self.journal, (self._salt, epoch.number)
        ), contextlib.closing(iter(epoch)) as works:  # type: ignore[type-var]
            for work in works:
                firsts = range(number + -number % stride, number + work.batches, stride)
                if firsts:
                    _tell(listeners.on_train_batch_begin, firsts[0])
                if model.train_function is not self._train_function:  # A callback has remade it.
                    self._trace_and_share()
                    totals = Totals(model, self._traced.step.merger)
                logs = self._run(work, totals)
                for first in firsts:
                    if first > firsts[0]:
                        if model.stop_training:
                            break
                        _tell(listeners.on_train_batch_begin, first)
                    last = min(first + stride, end or first + stride) - 1
                    _tell(listeners.on_train_batch_end, last, dict(logs))
                number += work.batches
                if may_stop:
                    agree_on_stopping(model, loop)
        model.stop_training = model.stop_training or loop.stopped
        if self._dealer.is_exhausted:
            warn("the training data has run out, so training ends here")
            model.stop_training = True
        return totals.as_keras_logs_them(logs)

    def _run(self, work: Work, totals: Totals) -> Dict[str, float]:
        requests = self._loop.requests(self._training.model.stop_training)
        execute = self._single if self._dealer.per_execution == 1 else self._several
        status = execute(work, requests, totals)
        self._loop.check(status)
        if self._training.model.run_eagerly and not self._dealer.position["done"]:
            # Only now is it known which optimizers it uses.
            self._training.announce()
        if work.updates:
            self._dealer.totals = status.sums
            for rate in self._training.rates:
                rate.count_updates(work.updates)
        return status.logs

    def _single(self, work: Work, requests: Requests, totals: Totals) -> StepStatus:
        more = work.controls[0], self._loop.batch, requests, work.upcoming
        if any(work.run.rows):
            status, own = self._traced.single(work.run.batches[0], *more)
            totals.add({}, work.run.rows[0], own)
        else:
            with self._without_rows():
                status, _ = self._traced.single(self._filler(), *more)
        return status

    def _several(self, work: Work, requests: Requests, totals: Totals) -> StepStatus:
        run, controls, traced, values = work.run, work.controls, self._traced, []
        rows, step = [*run.rows, *[0] * (len(controls) - len(run.rows))], 0
        for has_rows, same in itertools.groupby(rows, bool):
            part = slice(step, step + len(list(same)))
            step, more = part.stop, (controls[part], self._loop.batch + part.start)
            if has_rows:
                found, own = traced.several(Run(rows[part], run.batches[part], run.lists), *more)
                totals.add({}, sum(rows[part]) - rows[step - 1], own)
                totals.add({}, rows[step - 1], own)
            else:
                fillers = Run(rows[part], [self._filler()] * len(rows[part]))
                with self._without_rows():
                    found = np.zeros_like(traced.several(fillers, *more)[0])
            values.append(found)
        weight = controls[-1][updates.LOG_WEIGHT]
        return traced.sync(np.concatenate(values), weight, requests, work.upcoming)

    def _without_rows(self) -> Any:
        """The rank must take part in the update, but its metrics and statistics must not move."""
        states = self._traced.step.merger.states
        return variables.preserved([*states, *variables.statistics(self._training.model)])

    def _filler(self) -> Any:
        """Return one row, unless the script's code may need a whole batch."""
        traced, sample, spec = self._traced, self._source.sample, self._source.spec
        row = batches.cut(sample, 0, 1) if batches.can_be_cut(sample) else None
        if row is None or batches.widened(spec, row) != spec:
            return sample
        if traced.takes_one_row is None and not self._dealer.has_short_batches:
            traced.takes_one_row = not self._training.model.run_eagerly and traced.step.can_take(
                row
            )
        return row if self._dealer.has_short_batches or traced.takes_one_row else sample


class Validation:
    """No collective runs until the end, so the ranks may take different numbers of steps."""

    def __init__(
        self, training: AutoTraining, source: Source, turn: Turn, limit: Optional[int], seed: int
    ) -> None:
        self._training, self._source, self._turn, self._limit = training, source, turn, limit
        self._seed, self.passes = seed, 0
        self.journal = Journal(source, "validation journal")

    def __call__(self, listeners: Any) -> Logs:
        model, turn, spec = self._training.model, self._turn, self._source.spec
        step = self._training.traced("test", spec, lambda: steps.test_step(model, spec))
        totals, logs = Totals(model, step.merger), {}
        self.passes += 1
        listeners.on_test_begin()
        model.reset_metrics()
        seen = 0

        with _in_batches(self._source, self.journal, ("validation", self._seed, self.passes)):
            span = Span(self._seed, self.passes, 0, self._limit, turn, self._source.parts)
            for batch in self._source.read(span):
                _tell(listeners.on_test_batch_begin, seen)
                for part in batches.fitting(batch):
                    own = step(part)
                    logs = {name: float(value) for name, value in step_sync.scalars(own).items()}
                    totals.add({}, batches.rows_in(part), own)
                _tell(listeners.on_test_batch_end, seen, logs)
                seen += 1
            counts = collectives.gather(seen)
            for other in range(seen, sum(counts) if turn.of > 1 else max(counts)):
                _tell(listeners.on_test_batch_begin, other)  # Other ranks have run these.
                _tell(listeners.on_test_batch_end, other, logs)
        logs = totals.as_keras_logs_them()
        listeners.on_test_end(logs)
        return logs

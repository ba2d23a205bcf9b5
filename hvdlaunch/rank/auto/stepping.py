"""Run the steps of an epoch, and let the callbacks see every batch that they would see alone."""

import contextlib
import functools
from typing import Any, Callable, Dict, Iterator, Optional, Sequence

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
from hvdlaunch.rank.keras.metrics import Logs, Totals
from hvdlaunch.rank.tensorflow import batches, collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sources import Turn
from hvdlaunch.rank.training.loop import Epoch, Loop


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


class _Traced:
    def __init__(
        self,
        training: AutoTraining,
        source: Source,
        class_weight: Optional[Dict[int, float]],
        salt: object,
    ) -> None:
        model = training.model
        self.names: Sequence[str] = ()
        self.takes_one_row: Optional[bool] = None
        counter = compat.train_counter(model)

        def step(batch: Any, controls: Any, requests: Any, next_batch: Any) -> Any:
            updates.controls().assign(controls)
            begun = controls[updates.BATCHES] * controls[updates.ENDS_UPDATE]
            with training.in_step():
                train_step = steps.python_of(model.train_step)
                logs = steps.flat_logs(train_step(steps.with_class_weights(batch, class_weight)))
                counters.catch_up(begun, training.operations)
            if counter is not None:
                counter.assign_add(tf.cast(begun, counter.dtype))
            self.names = list(step_sync.scalars(logs))
            training.reseed(next_batch)
            return step_sync.sync_step(requests, logs, controls[updates.LOG_WEIGHT]), logs

        sizes = [updates.CONTROLS], [2 + 2 * training.group]
        more = [*map(tf.TensorSpec, sizes), tf.TensorSpec([], tf.int64)]
        steps.build_by_calling(model, source.sample)
        self.step = steps.Step(model, step, source.spec, more, salt)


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
        self._traced: Any = None
        self._train_function: Any = None
        self._has_begun = False
        self.journal = Journal(source, "training journal")

    def trace(self) -> None:
        options = self._source.spec, dict(self._class_weight or {}), self._dealer.batches_per_step
        make = functools.partial(
            _Traced, self._training, self._source, self._class_weight, self._salt
        )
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
            proof.prove_one_model(training.model, self._source.sample)
        self._has_begun = True

    def through(self, epoch: Epoch, listeners: Any, may_stop: bool) -> Logs:
        """A step's first batch begins before it. The others begin and end after it."""
        model, loop = self._training.model, self._loop
        if not self._has_begun:
            self._begin()
        totals, logs = Totals(model, self._traced.step.merger), {}
        number = self._dealer.position["done"]
        with _in_batches(
            self._source, self.journal, (self._salt, epoch.number)
        ), contextlib.closing(iter(epoch)) as works:  # type: ignore[type-var]
            for work in works:
                if work.batches:
                    _tell(listeners.on_train_batch_begin, number)
                if model.train_function is not self._train_function:  # A callback has remade it.
                    self._trace_and_share()
                    totals = Totals(model, self._traced.step.merger)
                logs = self._run(work, totals)
                for later in range(work.batches):
                    if later and model.stop_training:
                        break
                    if later:
                        _tell(listeners.on_train_batch_begin, number + later)
                    _tell(listeners.on_train_batch_end, number + later, dict(logs))
                number += work.batches
                if may_stop:
                    agree_on_stopping(model, loop)
        if self._dealer.is_exhausted:
            warn("the training data has run out, so training ends here")
            model.stop_training = True
        return totals.as_keras_logs_them(logs)

    def _run(self, work: Work, totals: Totals) -> Dict[str, float]:
        loop = self._loop
        requests = np.concatenate([loop.requests(), work.upcoming])
        more = work.controls, requests, np.int64(loop.batch + 1)
        if work.piece.rows:
            result, own = self._traced.step(work.piece.data, *more)
            totals.add({}, work.piece.rows, own)
        else:
            result = self._run_without_rows(more)
        status = step_sync.read(result, self._traced.names, len(work.upcoming))
        loop.check(status)
        if self._training.model.run_eagerly and not self._dealer.position["done"]:
            # Only now is it known which optimizers it uses.
            self._training.announce()
        if work.controls[updates.ENDS_UPDATE]:
            self._dealer.totals = np.array(status.sums)
            for rate in self._training.rates:
                rate.count_update()
        return status.logs

    def _run_without_rows(self, more: Any) -> Any:
        """The rank must take part in the update, but its metrics and statistics must not move."""
        step = self._traced.step
        with variables.preserved(
            [*step.merger.states, *variables.statistics(self._training.model)]
        ):
            return step(self._filler(), *more)[0]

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
            for batch in self._source.read(Span(self._seed, self.passes, 0, self._limit, turn)):
                _tell(listeners.on_test_batch_begin, seen)
                own = step(batch)
                logs = {name: float(value) for name, value in step_sync.scalars(own).items()}
                totals.add({}, batches.rows_in(batch), own)
                _tell(listeners.on_test_batch_end, seen, logs)
                seen += 1
            counts = collectives.gather(seen)
            for other in range(seen, sum(counts) if turn.of > 1 else max(counts)):
                _tell(listeners.on_test_batch_begin, other)  # Other ranks have run these.
                _tell(listeners.on_test_batch_end, other, logs)
        logs = totals.as_keras_logs_them()
        listeners.on_test_end(logs)
        return logs

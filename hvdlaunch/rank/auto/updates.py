"""Take over every optimizer that a model's train_step uses, for as long as `fit` runs."""

import collections
import contextlib
import functools
from typing import Any, Callable, Counter, Dict, Iterator, List, Optional, Sequence, Set, Tuple

import tensorflow as tf

from hvdlaunch.rank.auto.rate import Pace, ScriptRate, gain_for
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat, step_sync, variables
from hvdlaunch.rank.keras.gradients import Reducer, all_parts
from hvdlaunch.rank.keras.resuming import model_state
from hvdlaunch.rank.keras.scaling import settings
from hvdlaunch.rank.keras.scaling.announcing import warn_of_few_updates
from hvdlaunch.rank.keras.training import Choices, Training, accumulation_of
from hvdlaunch.rank.tensorflow.compression import exchange_for
from hvdlaunch.rank.tensorflow.exchange import Exchange
from hvdlaunch.rank.tensorflow.own_variables import OWN_NAME, own_variable
from hvdlaunch.rank.training.checkpoint_files import Snapshot

# The places in the variable through which the dealer steers a step.
GRADIENT_WEIGHT, LOG_WEIGHT, ENDS_UPDATE, BATCHES, PRESENCE, UPDATES_BEFORE = range(6)
CONTROLS = 6


def controls() -> Any:
    if state.auto.controls is None:
        with tf.init_scope():
            state.auto.controls = own_variable(tf.ones([CONTROLS]))
    return state.auto.controls


class _WeightedReducer(Reducer):
    def __init__(
        self, optimizer: Any, accumulate: int, exchange: Exchange, rates: List[ScriptRate]
    ) -> None:
        super().__init__(optimizer, accumulate, exchange, self._share_state, rates=rates)
        self.calls: Counter[Any] = collections.Counter()

    def _share_state(self) -> None:
        """A step that runs eagerly may have built weights and slots just now."""
        if state.auto.training.model.run_eagerly:
            state.auto.training.synchronise()

    def _key(self, weights: Sequence[Any]) -> Tuple[int, ...]:
        """A step may use an optimizer several times. Each use accumulates by itself."""
        key = super()._key(weights)
        self.calls[key] += self._accumulate > 1
        return (*key, self.calls[key])

    def _weight(self) -> Any:
        return controls()[GRADIENT_WEIGHT]

    def _weighted(self, gradients: List[Any]) -> List[Any]:
        weight = self._weight()

        def times(gradient: Any) -> Any:
            if isinstance(gradient, tf.IndexedSlices):
                return tf.IndexedSlices(
                    times(gradient.values), gradient.indices, gradient.dense_shape
                )
            return tf.math.multiply_no_nan(gradient, tf.cast(weight, gradient.dtype))

        return [None if each is None else times(each) for each in gradients]

    def _presence(self) -> Any:
        return controls()[PRESENCE]

    def _is_due(self, group: Any) -> Any:
        return controls()[ENDS_UPDATE] > 0

    def _apply_reduced(self, gradients: List[Any], weights: List[Any]) -> None:
        values = tf.unstack(controls())
        with contextlib.ExitStack() as stack:
            for rate in self.rates:
                stack.enter_context(rate.applied(values[BATCHES], values[UPDATES_BEFORE]))
            super()._apply_reduced(gradients, weights)


class AutoTraining(Training):
    def __init__(self, model: Any) -> None:
        super().__init__(model, Choices())
        self.operations: Set[Any] = set()
        """What the optimizers have added to the graph of the step that is being traced."""
        self.written: List[Any] = []
        """The variables that the train step changes."""
        self._steps: Dict[str, Tuple[Any, Any]] = {}
        self._pace = Pace()

    @property
    def rates(self) -> List[Any]:
        return super().rates

    def prepare(self, optimizers: Sequence[Any], callbacks: Sequence[Any], epochs: int) -> None:
        """--lr replaces the rate of the script's first optimizer. Others keep their ratio to it."""
        self.group = min(map(accumulation_of, optimizers))
        first = all_parts(optimizers[0], self.model)[0]
        state.auto.gain = state.auto.gain or gain_for(first, callbacks, epochs)
        listed, self.optimizers = self.optimizers, []
        if listed and listed[0] is optimizers[0]:  # It keeps those that its step turned out to use.
            optimizers = variables.distinct([*optimizers, *listed])
        for optimizer in optimizers:
            self._take_over(optimizer)
        self.forget_graphs()
        controls()
        self.synchronise()

    def traced(self, kind: str, options: Any, trace: Callable[[], Any]) -> Any:
        """Return the train or the test step. As in Keras, it lasts until the next compile()."""
        getattr(self.model, f"make_{kind}_function")()  # which traces nothing
        key = getattr(self.model, f"{kind}_function"), options
        if kind not in self._steps or self._steps[kind][0] != key:
            self._steps[kind] = key, trace()
        return self._steps[kind][1]

    def set_pace(self, pace: Pace) -> None:
        self._pace = pace
        for rate in self.rates:
            rate.begin_fit(pace)
        if pace.scaling.rule == "auto":
            settings.follow_batch_norm()
        warn_of_few_updates(pace.scaling, pace.updates_per_epoch)

    def learn_epoch(self, updates: int) -> None:
        """Some data shows its length only when it ends."""
        if updates and not self._pace.updates_per_epoch:
            self.set_pace(self._pace._replace(updates_per_epoch=updates))

    def _take_over(self, optimizer: Any) -> None:
        if not compat.attached(optimizer):
            accumulate = accumulation_of(optimizer)
            exchange = exchange_for(self.compression, compat.scale_of_gradients(optimizer))
            parts = all_parts(optimizer, self.model)
            rates = [ScriptRate(each, state.auto.gain or 1) for each in parts]
            compat.attach(optimizer, _WeightedReducer(optimizer, accumulate, exchange, rates))
        self.optimizers.append(optimizer)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        for optimizer in self.optimizers:
            compat.attached(optimizer).calls.clear()
        state.auto.training = self
        try:
            yield
        finally:
            state.auto.training = None
            self.operations.clear()

    def apply(self, original: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for the optimizer's own method, inside train_step."""
        if all(each is not optimizer for each in self.optimizers):
            with tf.init_scope():  # It is a global, or in a list, where we could not look.
                self._take_over(optimizer)
                for rate in compat.attached(optimizer).rates:
                    rate.begin_fit(self._pace)
        reducer = compat.attached(optimizer)
        reducer.original = functools.partial(original, optimizer)
        if tf.executing_eagerly():
            return reducer.apply(*arguments, **keywords)
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        result = reducer.apply(*arguments, **keywords)
        self.operations.update(graph.get_operations()[before:])
        return result

    def announce(self) -> None:
        """A GAN's compile() leaves an optimizer that it never uses."""
        reducers = list(map(compat.attached, self.optimizers))
        for rate in [rate for each in reducers if each.is_used for rate in each.rates]:
            rate.announce(self.model)

    def reseed(self, batch: Any) -> None:
        """`randomness.own` gives each generator its key."""
        step_sync.set_counters(self.model, tf.cast(batch, tf.int64))

    def snapshot(self, state: Dict[str, Any], whole: bool = True) -> Snapshot:
        snapshot = super().snapshot(state, whole)
        snapshot.state["trainable"] = [each.trainable for each in compat.all_layers(self.model)]
        snapshot.arrays["loose"] = variables.read(self._loose_variables() if whole else [])
        return snapshot

    def restore_trainable(self, snapshot: Snapshot) -> None:
        """A callback may have thawed layers. A layer passes its setting on to those inside it."""
        layers, stored = compat.all_layers(self.model), snapshot.state.get("trainable", [])
        at_first = snapshot.state.get("trainable at first")
        if at_first == [each.trainable for each in layers] and len(stored) == len(layers):
            for layer, trainable in zip(layers, stored):
                if layer.trainable != trainable:
                    layer.trainable = trainable

    def restore(self, snapshot: Snapshot, path: Optional[str]) -> None:
        super().restore(snapshot, path)
        if "trainable" in snapshot.state:
            loose, stored = self._loose_variables(), snapshot.arrays.pop("loose", [])
            model_state.compare_shapes("train_step", path, stored, loose)
            variables.write(loose, stored)

    def _loose_variables(self) -> List[Any]:
        """Return what the step changes outside the model, such as a counter or an average."""
        known = [
            *variables.weights(self.model),
            *model_state.of_optimizers(self.optimizers),
            *variables.of_metrics(self.model),
            *(each for metric in state.auto.metrics.values() for each in metric.variables),
            *(each.state for each in state.auto.generators.values()),
        ]
        handles = {id(compat.raw(each).handle) for each in known}
        return [e for e in self.written if id(e.handle) not in handles and OWN_NAME not in e.name]

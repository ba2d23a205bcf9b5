"""Make an optimizer average its gradients over all ranks before it does anything else with them.

The hook sits on the outermost optimizer's entry point. Clipping then sees the averaged gradient,
and under loss scaling an overflow on one rank reaches all of them, so all skip that update. It is
set on the instance and not the class, so a saved model names a plain Keras optimizer.
"""

import contextlib
import functools
import itertools
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import tensorflow as tf

from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.compat import APPLY, KERAS_3, innermost, keras, raw
from hvdlaunch.rank.keras.scaling import settings
from hvdlaunch.rank.keras.scaling.noise import NoiseMeter
from hvdlaunch.rank.tensorflow import collectives, stopwatch
from hvdlaunch.rank.tensorflow.exchange import Exchange
from hvdlaunch.rank.tensorflow.own_variables import own_variable
from hvdlaunch.rank.training.errors import ScriptError


class _Group:
    """The variables of one call to the optimizer, and what has accumulated for them."""

    def __init__(
        self, name: str, gradients: Sequence[Any], weights: Sequence[Any], steps: int, among: Any
    ) -> None:
        self.name = name
        # A gradient that is missing on this rank must still travel in the form that others send.
        forms = collectives.gather(
            [None if g is None else isinstance(g, tf.IndexedSlices) for g in gradients], among
        )
        self.sparse = [True in each and False not in each for each in zip(*forms)]
        self.meter: Optional[NoiseMeter] = None
        self.present = own_variable(tf.zeros([len(weights)]))
        self.steps = own_variable(0, tf.int64)
        self.sums = [own_variable(tf.zeros_like(raw(w))) for w in weights if steps > 1]
        # TensorFlow would run a collective on constants while it optimises the graph, when the
        # other ranks are not there to meet it. So zeros are made from a variable.
        self._zero = own_variable(0.0)

    def conform(self, gradient: Any, weight: Any, sparse: bool) -> Any:
        """Return the gradient in the form that all ranks use, or zeros for a missing one."""
        if gradient is None:
            shape = [1, *weight.shape[1:]] if sparse else weight.shape
            gradient = tf.fill(shape, tf.cast(self._zero, weight.dtype))
        if not sparse:
            return tf.convert_to_tensor(gradient)
        if isinstance(gradient, tf.IndexedSlices):
            values, indices = gradient.values, tf.cast(gradient.indices, tf.int32)
        else:
            values, indices = gradient, tf.range(tf.shape(gradient)[0])
        indices += tf.cast(self._zero, tf.int32)
        return tf.IndexedSlices(values, indices, tf.constant(weight.shape.as_list()))


class Reducer:
    def __init__(
        self,
        optimizer: Any,
        accumulate: int,
        exchange: Exchange,
        before_first: Callable[[], None] = lambda: None,
        after_update: Callable[[], None] = lambda: None,
        after_pass: Callable[[], None] = lambda: None,
        rates: Sequence[Any] = (),
    ) -> None:
        """`after_pass` runs in place of an update while gradients accumulate.

        `rates` scale the optimizer's parts. A plain Horovod script has none, and no noise meter.
        """
        self.rates, parts = rates, exchange.size * accumulate
        self.meter: Optional[NoiseMeter] = None
        if rates and parts > 1 and exchange.is_exact:
            is_adaptive = settings.rule_of(compat.parts_of(optimizer)[0]).is_adaptive
            self.meter = NoiseMeter(parts, is_adaptive, compat.scale_of_gradients(optimizer))
        self._optimizer = optimizer
        self._accumulate = accumulate
        self._exchange = exchange
        self._after_pass = after_pass
        self._before_first = before_first
        self._after_update = after_update
        self._groups: Dict[Tuple[int, ...], _Group] = {}
        self.original = getattr(optimizer, APPLY)
        self.apply = self._apply if KERAS_3 else self._apply_gradients

    def install(self) -> None:
        hook = tf.autograph.experimental.do_not_convert(self.apply)
        object.__setattr__(self._optimizer, APPLY, hook)

    @property
    def is_used(self) -> bool:
        return bool(self._groups)

    def _apply(
        self, grads: Sequence[Any], trainable_variables: Optional[Sequence[Any]] = None
    ) -> None:
        if trainable_variables is None and not self._optimizer.built:
            self.original(grads)  # which explains what is wrong
        weights = (
            compat.built_for(self._optimizer)
            if trainable_variables is None
            else trainable_variables
        )
        self._step(list(grads), list(weights))

    def _apply_gradients(self, grads_and_vars: Any, *_: Any, **__: Any) -> Any:
        pairs = list(grads_and_vars)
        self._step([gradient for gradient, _ in pairs], [weight for _, weight in pairs])
        return self._optimizer.iterations

    def _step(self, gradients: List[Any], weights: List[Any]) -> None:
        if state.applying:
            self._hand_over(gradients, weights)
        elif gradients:
            state.applying = True
            try:
                self._take(gradients, weights)
            finally:
                state.applying = False

    def _hand_over(self, gradients: List[Any], weights: List[Any]) -> None:
        if KERAS_3:
            self.original(gradients, weights)
        else:
            self.original(list(zip(gradients, weights)))

    def _take(self, gradients: List[Any], weights: List[Any]) -> None:
        group = self._group(gradients, weights)
        missing = [gradient is None for gradient in gradients]
        if self._exchange.size * self._accumulate == 1:
            self._apply_reduced(gradients, weights)
            self._after_update()
            return
        group.present.assign_add(
            tf.constant([float(not absent) for absent in missing]) * self._presence()
        )
        if group.meter:
            group.meter.note_part(gradients, self._weight())
        gradients = self._weighted(gradients)
        if self._accumulate == 1:
            filled = map(group.conform, gradients, map(raw, weights), group.sparse)
            self._update(group, list(filled), weights, missing)
            return
        for total, gradient in zip(group.sums, gradients):
            if isinstance(gradient, tf.IndexedSlices):
                total.scatter_add(gradient)
            elif gradient is not None:
                total.assign_add(gradient)

        def update() -> None:
            self._update(
                group, [total / self._accumulate for total in group.sums], weights, missing
            )
            for total in group.sums:
                total.assign(tf.zeros_like(total))

        _cond(self._is_due(group), update, self._after_pass)

    # `--auto` overrides the next six, since its updates differ in their rows and their steps.

    def _key(self, weights: Sequence[Any]) -> Tuple[int, ...]:
        return tuple(map(id, weights))

    def _weight(self) -> Any:
        return 1.0

    def _weighted(self, gradients: List[Any]) -> List[Any]:
        return gradients

    def _presence(self) -> Any:
        return 1.0

    def _is_due(self, group: _Group) -> Any:
        return group.steps.assign_add(1) % self._accumulate == 0

    def _apply_reduced(self, gradients: List[Any], weights: List[Any]) -> None:
        with contextlib.ExitStack() as stack:
            for part, rate in zip(compat.parts_of(self._optimizer), self.rates):
                stack.enter_context(settings.in_update(part, rate.scaling))
            self._hand_over(gradients, weights)

    def _group(self, gradients: Sequence[Any], weights: Sequence[Any]) -> _Group:
        key = self._key(weights)
        if key not in self._groups:
            with tf.init_scope():
                build(self._optimizer, weights)
                if not self._groups:
                    self._before_first()
                # Numbered by use, since some ranks may make optimizers that others do not.
                place = self._exchange.among.process_set_id or 0
                name = f"optimizer{place}_{state.gradient_groups[place]}"
                state.gradient_groups[place] += 1
                self._groups[key] = _Group(
                    name, gradients, weights, self._accumulate, self._exchange.among
                )
                if self.meter and len(self._groups) == 1:
                    self._groups[key].meter = self.meter
                    self.meter.watch(weights, self._groups[key].sparse)
        return self._groups[key]

    def _update(
        self, group: _Group, gradients: List[Any], weights: List[Any], missing: List[bool]
    ) -> None:
        is_shared = self._exchange.size > 1
        began = stopwatch.when_ready(gradients) if is_shared and state.job else None
        reduced = self._exchange.reduce(gradients, weights, f"{group.name}_gradient")
        if began is not None:
            stopwatch.add_since(began, reduced)
        if group.meter:
            group.meter.note_mean(reduced)
        # Ready with the last gradient, it travels with that and needs no round of its own.
        last = gradients[0].values if isinstance(gradients[0], tf.IndexedSlices) else gradients[0]
        with tf.control_dependencies([last]):
            present = tf.identity(group.present) / self._accumulate
        share = collectives.mean(present, f"{group.name}_present", self._exchange.among)
        # This rank may need neither of these. Unless they are used, its graph would leave them out.
        needed = [
            g.values if isinstance(g, tf.IndexedSlices) else g
            for g in itertools.compress(reduced, missing)
        ]
        with tf.control_dependencies([share, *needed]):
            group.present.assign(tf.zeros_like(share))

        apply = functools.partial(self._apply_reduced, weights=weights)
        if any(missing) and not all(missing):
            # What all ranks lack stays missing, as in one process. If they differ, all use zeros.
            alike = tf.reduce_all((share == 0) | (share > 1 - 1e-6))
            without = [None if absent else gradient for gradient, absent in zip(reduced, missing)]
            _cond(alike, lambda: apply(without), lambda: apply(reduced))
        else:
            if all(missing):
                with collectives.own_scope():  # XLA would leave it out.
                    tf.debugging.assert_positive(
                        tf.reduce_max(share), "No gradients provided for any variable"
                    )
            apply(reduced)
        self._after_update()


def build(optimizer: Any, weights: Sequence[Any]) -> None:
    """Create the optimizer's state, which Keras leaves until the first update."""
    if KERAS_3 and not optimizer.built:
        with keras.name_scope(optimizer.name):
            optimizer.build(list(weights))
    elif not KERAS_3:
        inner = innermost(optimizer)
        if not compat.is_built(inner):
            inner.build(list(weights))


def all_parts(optimizer: Any, model: Any) -> List[Any]:
    """A MultiOptimizer that is given a function knows its parts only once it has been built."""
    if not compat.parts_of(optimizer):
        if not model.built:
            raise ScriptError(
                "the parts of a MultiOptimizer are not known while the model has no weights",
                "build the model first, or use an OptimizerMap",
            )
        build(optimizer, model.trainable_weights)
    return compat.parts_of(optimizer)


def _cond(condition: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    def branch(action: Callable[[], None]) -> Callable[[], Any]:
        return lambda: (action(), tf.constant(0))[1]  # type: ignore[func-returns-value]

    tf.cond(condition, branch(then), branch(otherwise))

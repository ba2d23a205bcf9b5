"""Scale the rate inside the update, so that the script only ever sees its own.

The optimizer's `learning_rate` and `iterations` hold what they would alone. While an update is
traced, two variables of ours stand in for them: the scaled rate, and the count of updates that
Adam's bias correction needs.
"""

import contextlib
from typing import Any, Dict, Iterator, NamedTuple, Optional, Sequence

import tensorflow as tf

from hvdlaunch.rank.hook.printing import say
from hvdlaunch.rank.hook.settings import given, setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.compat import keras, raw
from hvdlaunch.rank.keras.learning_rate import Schedule, peak, tidy
from hvdlaunch.rank.keras.scaling import settings, warmup
from hvdlaunch.rank.keras.scaling.announcing import announce
from hvdlaunch.rank.tensorflow.own_variables import own_variable
from hvdlaunch.rank.training.errors import ScriptError
from hvdlaunch.shared.rates import Batch, Scaling


class Pace(NamedTuple):
    """What a `fit` tells its optimizers."""

    scaling: Scaling = Scaling(Batch(1))
    batches_per_update: float = 1.0
    updates_per_epoch: int = 0
    epochs: int = 1


class ScriptRate:
    def __init__(self, optimizer: Any, gain: float) -> None:
        """`gain` turns the script's rate into --lr."""
        self._optimizer, self.gain = optimizer, gain
        self.scaling = Scaling(Batch(1))
        self._warmup_epochs: float = setting("warmup_epochs", 0.0, float)
        self._warmed = 0.0 if self._warmup_epochs else 1.0
        self._warmup_updates, self._batches_per_update = 1, 1.0
        self._announced: Any = None
        self._base: Optional[float] = None  # Finding a schedule's peak takes longer than a save.
        counter = raw(compat.iterations(optimizer))
        self._multiplier, self._scaled = (own_variable(0.0) for _ in range(2))
        self._ramp = own_variable([0.0, 0.0])
        """What an update of the warm-up adds to the multiplier, and how many of those are left."""
        self._updates = own_variable(0, counter.dtype)
        self._counted = own_variable(0, counter.dtype)
        """What we last left in `iterations`. Any other value was restored by the script."""
        self._published: Any = None
        written = compat.written_rate(self._optimizer)
        self.first = None if callable(written) else tidy(raw(written))
        """The rate with which the script made the optimizer, if that is a number."""

    @property
    def _is_automatic(self) -> bool:
        return warmup.is_automatic(self.scaling, self._warmup_epochs, "warmup_epochs" in given())

    def begin_fit(self, pace: Pace) -> None:
        before, self.scaling = self.scaling, settings.suited_to(self._optimizer, pace.scaling)
        self._base, self._batches_per_update = None, pace.batches_per_update
        self._warmup_updates = warmup.length(
            self._warmup_epochs, pace.updates_per_epoch, pace.epochs
        )
        if self._is_automatic:
            self._warmed = warmup.carried_over(self._warmed, before.factor, self.scaling.factor)
        self._publish()

    def count_updates(self, count: int) -> None:
        self._warmed = min(1.0, self._warmed + count / self._warmup_updates)
        self._publish()

    def _publish(self) -> None:
        rise, updates = self.gain * (self.scaling.factor - 1), self._warmup_updates
        values = self.gain + rise * self._warmed, rise / updates, (1 - self._warmed) * updates
        if values != self._published:
            self._published = values
            self._multiplier.assign(values[0])
            self._ramp.assign(values[1:])

    @property
    def current(self) -> float:
        """Return the scaled rate of the next update."""
        return tidy(script_rate(self._optimizer) * self._multiplier)

    @contextlib.contextmanager
    def applied(self, batches: Any, earlier: Any = None) -> Iterator[None]:
        """Wrap one update, which stands for this many of the script's batches.

        `earlier` updates have been made since the last were counted. Without it, none is scaled.
        """
        counter = raw(compat.iterations(self._optimizer))
        count, rate = tf.identity(counter), script_rate(self._optimizer)
        guess = tf.math.ceil(tf.cast(count, tf.float64) / self._batches_per_update)
        before = tf.where(count == self._counted, self._updates, tf.cast(guess, count.dtype))
        self._updates.assign(before)
        multiplier = 1.0 if earlier is None else self._multiplier
        if earlier is not None and (self._warmup_epochs or self._is_automatic):
            multiplier = multiplier + self._ramp[0] * tf.minimum(earlier, self._ramp[1])
        self._scaled.assign(rate * multiplier)
        state.auto.updates = self._updates
        with compat.standing_in(self._optimizer, self._scaled, self._updates):
            yield
        compat.show_scheduled_rate(self._optimizer, rate)
        # After an overflow, loss scaling skips the update, and then nothing is counted.
        made = self._updates - before
        self._counted.assign(counter.assign_add(made * tf.cast(batches, count.dtype)))

    def state(self) -> Dict[str, Any]:
        self._base = self._base or own_rate(self._optimizer) * self.gain
        return {
            "base": self._base,
            "first": self.first,
            "warmup_epochs": self._warmup_epochs,
            "base_batch": self.scaling.base_batch,
            "level": float(script_rate(self._optimizer)) * self.gain,
            "warmed": self._warmed,
            "warmup_updates": self._warmup_updates,
            "factor": self.scaling.factor,
            "gain": self.gain,
            "updates": int(self._updates),
            "counted": int(self._counted),
        }

    def restore(self, stored: Dict[str, Any]) -> None:
        """The optimizer's own variables have been restored already."""
        if "updates" not in stored:
            stored = self._from_version_1(stored)
        self.gain = self.gain if "lr" in given() else stored["gain"]
        automatic = self.scaling.factor if self._is_automatic else None
        self._warmed = warmup.on_resume(stored, self._warmup_epochs, automatic)
        if automatic and automatic == stored.get("factor"):  # It may have seen an epoch's length.
            self._warmup_updates = stored["warmup_updates"]
        written = raw(compat.written_rate(self._optimizer))
        if not callable(written):  # Keras 2 does not list it among the optimizer's variables.
            written.assign(stored["level"] / stored["gain"])
        if self.first and stored.get("first") not in (None, 0, self.first):
            say(f"the script's rate has changed from {stored['first']:g} to {self.first:g}")
            written.assign(written * (self.first / stored["first"]))
        self._updates.assign(stored["updates"])
        self._counted.assign(stored["counted"])
        self._publish()

    def _from_version_1(self, stored: Dict[str, Any]) -> Dict[str, Any]:
        """Its optimizer held the scaled rate, and counted updates."""
        counter = raw(compat.iterations(self._optimizer))
        updates = int(counter)
        counter.assign(round(updates * self._batches_per_update))
        return {**stored, "gain": self.gain, "updates": updates, "counted": int(counter)}

    def announce(self, model: Any) -> None:
        base = own_rate(self._optimizer) * self.gain
        if (self.scaling, base) != self._announced:
            self._announced = self.scaling, base
            ramp = round((1 - self._warmed) * self._warmup_updates)
            announce(self._optimizer, model, self.scaling, base, self._warmup_epochs, ramp)


def script_rate(optimizer: Any) -> Any:
    written = compat.written_rate(optimizer)
    if isinstance(written, Schedule):
        written = written(compat.iterations(optimizer))
    return tf.cast(raw(written() if callable(written) else written), tf.float32)


def own_rate(optimizer: Any) -> float:
    written = compat.written_rate(optimizer)
    return peak(written) if isinstance(written, Schedule) else tidy(script_rate(optimizer))


def gain_for(optimizer: Any, callbacks: Sequence[Any], epochs: int) -> float:
    """Return the factor by which the highest rate that the script plans becomes --lr."""
    wanted: Optional[float] = setting("base_lr", None, float)
    if not wanted:
        return 1.0
    own = own_rate(optimizer)
    for each in callbacks:
        if isinstance(each, keras.callbacks.LearningRateScheduler):
            plans = [
                [_scheduled(each, epoch, at) for epoch in range(epochs)] for at in (own, own / 2)
            ]
            if any(plans[0]) and plans[0] == plans[1]:  # It does not depend on the current rate.
                own = max(plans[0])
    if not own > 0:
        raise ScriptError(
            "the optimizer's learning rate is 0, so --lr cannot replace it", "leave out --lr"
        )
    return wanted / own


def _scheduled(callback: Any, epoch: int, rate: float) -> float:
    try:
        return float(callback.schedule(epoch, rate))
    except TypeError:  # Keras also takes functions of the epoch alone.
        return float(callback.schedule(epoch))


@contextlib.contextmanager
def outside_fit(optimizer: Any) -> Iterator[None]:
    """An optimizer that has been through `fit` goes on counting its updates."""
    reducer = compat.attached(optimizer)
    with contextlib.ExitStack() as stack:
        for rate in reducer.rates if reducer else ():
            stack.enter_context(rate.applied(1))
        state.applying = True
        try:
            yield
        finally:
            state.applying = False

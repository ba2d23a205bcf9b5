"""Run an optimizer at the scaled rate, with warm-up.

The rate is always derived: level x factor x ramp. The level is the base rate after any cuts that
callbacks have made. Only the level is ever stored, so nothing can be scaled twice.
"""

import contextlib
import math
from typing import Any, Callable, Dict, Iterator, Optional

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.hook.printing import say
from hvdlaunch.rank.hook.settings import given, setting
from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.compat import keras, raw
from hvdlaunch.rank.keras.scaling import settings, warmup
from hvdlaunch.rank.keras.scaling.announcing import announce, warn_of_few_updates
from hvdlaunch.rank.tensorflow.job import batch_share, init
from hvdlaunch.rank.training.errors import ScriptError
from hvdlaunch.shared.rates import SCALINGS, Batch, Scaling, refuse_scaling_twice

Schedule = keras.optimizers.schedules.LearningRateSchedule


class _Scaled(Schedule):  # type: ignore[misc,valid-type]
    """A schedule times a variable. To Keras's serialiser it is the schedule itself."""

    def __init__(self, schedule: Any, gain: Any) -> None:
        self._schedule = schedule
        self._gain = gain

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._schedule)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_schedule"), name)

    def __call__(self, step: Any) -> Any:
        rate = tf.convert_to_tensor(self._schedule(step), dtype_hint=tf.float32)
        return rate * tf.cast(self._gain, rate.dtype)

    def get_config(self) -> Any:
        return self._schedule.get_config()


def peak(schedule: Callable[[Any], Any]) -> float:
    """A schedule's rate is its highest, wherever its own warm-up puts that."""
    low, high = 0, 10**7
    for spacing in (np.geomspace, np.linspace, np.linspace, np.linspace):
        steps = np.unique(np.round(spacing(low + 1, high + 1, 24)).astype(np.int64) - 1)
        rates = [float(schedule(tf.constant(step))) for step in steps]
        best = int(np.argmax(np.nan_to_num(rates, nan=0.0, posinf=0.0)))
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
    return tidy(rates[best])


def tidy(rate: Any) -> float:
    """Return the decimal that a float32 was written as."""
    return float(str(np.float32(rate)))


class Rate:
    def __init__(
        self, optimizer: Any, scaling: Optional[str], warmup_epochs: float, first: Optional["Rate"]
    ) -> None:
        """--lr replaces the rate of a model's `first` optimizer. Others keep their ratio to it."""
        job = init()
        self._optimizer = optimizer
        self._level, self._multiplier, self._progress, self._increment, self._gain = (
            tf.Variable(0.0, dtype=tf.float64, trainable=False) for _ in range(5)
        )
        self._calls = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._factor = tf.Variable(1.0, dtype=tf.float64, trainable=False)
        self._variable = None
        self._is_unscaled = False
        self.own = self._take_over()
        self.base: float = (
            self.own * first.base / first.own if first else setting("base_lr", self.own, float)
        )
        if not first:
            refuse_scaling_twice(self.own, job.lr, job.size)
        if scaling not in (None, *SCALINGS):
            raise ScriptError(f"unknown scaling {scaling!r}", "use one of: " + ", ".join(SCALINGS))
        planned = (job.lr and scaling != "auto") or "lr_scaling" in given()
        rule = scaling if scaling and not planned else setting("lr_scaling", "linear")
        self.warmup_epochs = (
            setting("warmup_epochs", 0.0, float) if "warmup_epochs" in given() else warmup_epochs
        )
        batch = Batch(job.size, job.batch_size, job.accumulate)
        base_batch = setting("base_batch_size", job.batch_size, int)
        self.scaling = settings.suited_to(
            optimizer, Scaling(batch, rule, base_batch, share=float(batch_share()))
        )
        self._is_automatic = warmup.is_automatic(
            self.scaling, self.warmup_epochs, "warmup_epochs" in given()
        )
        self.knows_epoch = False
        self._announced: Any = None
        self._level.assign(self.base)
        self._progress.assign(0.0 if self.warmup_epochs else 1.0)
        self._increment.assign(1 / warmup.length(0, 0, None))
        self._derive()

    def _take_over(self) -> float:
        """Return the rate that the script gave the optimizer."""
        written = compat.written_rate(self._optimizer)
        if isinstance(written, Schedule):
            own = peak(written)
            compat.set_schedule(self._optimizer, _Scaled(written, self._gain))
        elif callable(written):
            raise ScriptError(
                "a learning rate that is a plain function cannot be scaled",
                "give the optimizer a number or a LearningRateSchedule",
            )
        else:
            self._variable = raw(written)
            own = tidy(self._variable.numpy())
        if not own > 0:
            raise ScriptError(
                "the optimizer's learning rate is 0", "give it the rate that suits one GPU"
            )
        return own

    @property
    def current(self) -> float:
        """Return the rate of the next update."""
        if self._variable is not None:
            return tidy(self._variable.numpy())
        return tidy(compat.written_rate(self._optimizer)(self._optimizer.iterations))

    @property
    def multiplier(self) -> float:
        return float(self._multiplier)

    def set_epoch(
        self, updates_per_epoch: int, batch_size: Optional[int], epochs: Optional[int] = None
    ) -> None:
        """Learn what only the data can tell."""
        self.knows_epoch = True
        self._increment.assign(1 / warmup.length(self.warmup_epochs, updates_per_epoch, epochs))
        if batch_size:
            batch = self.scaling.batch._replace(per_rank=batch_size)
            base_batch = self.scaling.base_batch or round(batch_size / batch_share())
            self.scaling = self.scaling._replace(batch=batch, base_batch=base_batch)
        warn_of_few_updates(self.scaling, updates_per_epoch)
        self._notice_changes()
        self._derive()

    def advance(self) -> None:
        """Advance the warm-up after an update, as part of the graph."""
        if self.warmup_epochs or self._is_automatic:
            self._notice_changes()
            every = getattr(self._optimizer, "gradient_accumulation_steps", None) or 1
            due = tf.cast(self._calls.assign_add(1) % every == 0, tf.float64)
            self._progress.assign(tf.minimum(self._progress + due * self._increment, 1.0))
            self._publish()

    def _notice_changes(self) -> None:
        """A callback that has set the optimizer's rate has changed the level."""
        if self._variable is not None:
            ours = tf.cast(self._level * self._multiplier, self._variable.dtype)
            theirs = tf.cast(self._variable, tf.float64) / self._multiplier
            self._level.assign(tf.where(self._variable == ours, self._level, theirs))

    def _derive(self) -> None:
        if self._is_automatic:
            before = float(self._progress), float(self._factor)
            self._progress.assign(warmup.carried_over(*before, self.scaling.factor))
        self._factor.assign(self.scaling.factor)
        self._publish()

    def _publish(self) -> None:
        self._multiplier.assign(1 + (self._factor - 1) * self._progress)
        self._set(self._level * self._multiplier)

    def _set(self, rate: Any) -> None:
        if self._variable is None:
            self._gain.assign(rate / self.own)
        else:
            self._variable.assign(tf.cast(rate, self._variable.dtype))

    @contextlib.contextmanager
    def unscaled(self, pretend: Optional[float] = None) -> Iterator[None]:
        """Wrap saving and loading. Files hold the level, which is then scaled once."""
        if self._is_unscaled:
            yield
            return
        self._is_unscaled = True
        self._notice_changes()
        self._set(self._level if pretend is None else tf.constant(pretend, tf.float64))
        shown = self.current
        try:
            yield
        finally:
            self._is_unscaled = False
            if self.current != shown and self._variable is not None:
                self._level.assign(self.current)
            self._publish()

    def state(self) -> Dict[str, Any]:
        self._notice_changes()
        return {
            "base": self.base,
            "base_batch": self.scaling.base_batch,
            "level": float(self._level),
            "warmed": float(self._progress),
            "warmup_epochs": self.warmup_epochs,
            "factor": self.scaling.factor,
        }

    def restore(self, state: Dict[str, Any]) -> None:
        if "lr" in given() and not math.isclose(self.base, state["base"], rel_tol=1e-6):
            say(f"--lr {self.base:g} replaces the checkpoint's base rate of {state['base']:g}")
            self._level.assign(self.base)
        else:
            if not math.isclose(self.base, state["base"], rel_tol=1e-6):
                say(f"keeping the checkpoint's base rate of {state['base']:g}; --lr changes it")
            self.base = state["base"]
            self._level.assign(state["level"])
            if state["base_batch"] and "base_batch_size" not in given():
                self.scaling = self.scaling._replace(base_batch=state["base_batch"])
        automatic = self.scaling.factor if self._is_automatic else None
        self._progress.assign(warmup.on_resume(state, self.warmup_epochs, automatic))
        self._factor.assign(self.scaling.factor)
        self._publish()

    def announce(self, model: Any) -> None:
        news = self.base * self.scaling.factor, self.scaling.growth
        if news != self._announced:
            self._announced = news
            ramp = round(float(tf.math.divide_no_nan(1 - self._progress, self._increment)))
            announce(self._optimizer, model, self.scaling, self.base, self.warmup_epochs, ramp)

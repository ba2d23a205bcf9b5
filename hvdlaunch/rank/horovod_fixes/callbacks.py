"""Patch Horovod's Keras callbacks, which use a backend module that Keras 3 no longer has."""

import functools
import types
from typing import Any

import tensorflow as tf

from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.compat import KERAS_3, innermost, raw

_BACKEND = types.SimpleNamespace(
    constant=lambda value, name=None: tf.cast(value, tf.keras.backend.floatx()),
    get_value=lambda variable: variable.numpy(),
)


def _velocities(optimizer: Any) -> Any:
    """Return the state of those optimizers that fold the rate into their momentum."""
    if isinstance(optimizer, (tf.keras.optimizers.SGD, tf.keras.optimizers.RMSprop)):
        found = compat.momentums(optimizer)
        return [raw(each) for each in found if each is not None]
    return []


def _adjust_learning_rate(callback: Any, epoch: float) -> None:
    """Momentum is a constant in Keras 3, so its correction is applied to the velocities."""
    optimizer = innermost(callback.model.optimizer)
    old = float(optimizer.learning_rate.numpy())
    optimizer.learning_rate = callback.initial_lr * callback.multiplier(epoch)
    new, velocities = float(optimizer.learning_rate.numpy()), _velocities(optimizer)
    if callback.momentum_correction and velocities and old not in (0, new):
        if getattr(callback, "_corrected", None) is not optimizer:

            def correct(ratio: Any) -> None:
                for each in velocities:
                    each.assign(each * tf.cast(ratio, each.dtype))

            callback._corrected = optimizer
            callback._correct = tf.function(correct, autograph=False)
        callback._correct(tf.constant(new / old))


def patch(module: Any) -> None:
    if not KERAS_3:
        return
    module.K = _BACKEND
    module._impl.LearningRateScheduleCallbackImpl._adjust_learning_rate = _adjust_learning_rate
    original = module.BroadcastGlobalVariablesCallback.__init__

    @functools.wraps(original)
    def init(callback: Any, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        listed = [] if local_variables is None else tf.nest.flatten(local_variables)
        original(callback, root_rank, device, list(map(raw, listed)))

    module.BroadcastGlobalVariablesCallback.__init__ = init

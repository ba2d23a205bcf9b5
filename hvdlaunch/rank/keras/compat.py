"""Which Keras this is. It imports nothing of Horovod, so it can be used while that is imported."""

from typing import Any

import tensorflow as tf

KERAS_3 = hasattr(tf.keras, "Variable")
APPLY = "apply" if KERAS_3 else "apply_gradients"
"""The method of an optimizer through which every update passes."""


def raw(variable: Any) -> Any:
    """The tf.Variable behind a Keras one. Anything else is returned as it is."""
    return variable.value if KERAS_3 and isinstance(variable, tf.keras.Variable) else variable


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else the one that is given."""
    return getattr(optimizer, "inner_optimizer", optimizer)

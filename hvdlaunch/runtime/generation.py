"""Which Keras this is. It imports nothing of Horovod, so it can be used while that is imported."""

from typing import Any

import tensorflow as tf

KERAS_3 = hasattr(tf.keras, "Variable")


def raw(variable: Any) -> Any:
    """The tf.Variable behind a Keras one. Anything else is returned as it is."""
    return variable.value if KERAS_3 and isinstance(variable, tf.keras.Variable) else variable

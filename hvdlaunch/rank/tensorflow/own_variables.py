"""Variables of hvdlaunch's own, which a checkpoint can tell from the script's."""

from typing import Any

import tensorflow as tf

OWN_NAME = "hvdlaunch_own"


def own_variable(value: Any, dtype: Any = None) -> Any:
    return tf.Variable(value, dtype=dtype, trainable=False, name=OWN_NAME)

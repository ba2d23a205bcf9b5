"""Time, inside a step's graph, how long a rank has its own gradients but not yet their means."""

from typing import Any, Sequence

import tensorflow as tf

from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.own_variables import own_variable


def when_ready(gradients: Sequence[Any]) -> Any:
    tensors = [getattr(each, "values", each) for each in gradients]
    smallest = min(tensors, key=lambda each: each.shape.num_elements() or float("inf"))
    with collectives.own_scope():
        with tf.control_dependencies(tensors):
            probe = tf.reshape(smallest, [-1])[:1]
        # To TensorFlow, a GPU's operation is done once it is queued. A copy to the CPU waits.
        with tf.device("/cpu:0"):
            copied = tf.raw_ops.Assert(condition=True, data=[probe])
            with tf.control_dependencies([] if copied is None else [copied]):
                return tf.timestamp()


def add_since(began: Any, means: Sequence[Any]) -> None:
    ended, total = when_ready(means), _total()
    with collectives.own_scope(), tf.device("/cpu:0"):
        total.assign_add(tf.cast(ended - began, tf.float32), read_value=False)


def take() -> Any:
    """Return the seconds since the last call."""
    total = _total()
    with collectives.own_scope(), tf.device("/cpu:0"):
        seconds = total + 0
        total.assign(0, read_value=False)
    return seconds


def _total() -> Any:
    if state.stopwatch is None:
        with tf.init_scope(), tf.device("/cpu:0"):
            state.stopwatch = own_variable(0.0)
    return state.stopwatch

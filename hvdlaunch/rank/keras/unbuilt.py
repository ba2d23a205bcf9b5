"""Act when a model gets its weights, which may be in the middle of the first step."""

import weakref
from typing import Any

import tensorflow as tf

from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import variables


def catch_up_at_first_call(training: Any) -> None:
    """The model's class is changed for as long as any of its instances waits."""
    kind = type(training.model)
    if kind in state.unbuilt:
        state.unbuilt[kind].add(training)
        return
    waiting = state.unbuilt[kind] = weakref.WeakSet([training])
    original, own = kind.__call__, vars(kind).get("__call__")

    def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
        with variables.initialised_at_once():
            result = original(model, *arguments, **keywords)
        found = next((each for each in waiting if each.model is model), None)
        if found is None:
            return result
        waiting.remove(found)
        if not waiting:
            del state.unbuilt[kind], kind.__call__
            if own:
                kind.__call__ = own
        with tf.init_scope():
            found.catch_up()
        # A graph has computed nothing yet.
        return original(model, *arguments, **keywords) if tf.executing_eagerly() else result

    kind.__call__ = tf.autograph.experimental.do_not_convert(call)

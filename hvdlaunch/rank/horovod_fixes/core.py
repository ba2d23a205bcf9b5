"""Patch `horovod.tensorflow`: broadcasts, the gradient tapes and batch normalisation."""

import functools
import inspect
import sys
from typing import Any

import tensorflow as tf

from hvdlaunch.rank.hook.imports import replace_everywhere
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.horovod_fixes import elastic
from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.compat import KERAS_3, raw


class _CallableList(list):  # type: ignore[type-arg]
    def __call__(self) -> Any:
        return self


def patch(hvd: Any) -> None:
    elastic.patch(hvd)
    if not KERAS_3:
        return
    from hvdlaunch.rank.horovod_fixes import batch_norm

    compat.require(compat.HOROVOD_FIXES)
    _restore_keras_2_names()
    _avoid_xla(hvd)
    replace_everywhere("horovod", hvd.broadcast_variables, _broadcast(hvd.broadcast_variables))
    replace_everywhere("horovod", hvd.SyncBatchNormalization, batch_norm.SyncBatchNormalization)
    hvd._make_allreduce_grads_fn = _for_tapes(hvd._make_allreduce_grads_fn)


def _restore_keras_2_names() -> None:
    """Add what Horovod and its example scripts expect of variables and optimizers."""
    optimizers = tf.keras.optimizers
    compat.add_tensorflow_methods_to_variables()
    optimizers.Optimizer.lr = property(lambda optimizer: optimizer.learning_rate)
    for kind in (optimizers.Optimizer, optimizers.LossScaleOptimizer):
        kind.variables = property(
            lambda optimizer, listed=kind.variables.fget: _CallableList(listed(optimizer))  # type: ignore[misc]
        )

    original = tf.keras.layers.BatchNormalization.__init__

    @functools.wraps(original)
    def init(layer: Any, *arguments: Any, fused: Any = None, **keywords: Any) -> None:
        """Ignore `fused`, which only chose a kernel."""
        original(layer, *arguments, **keywords)

    vars(init)["__signature__"] = inspect.signature(original)  # which Keras reads
    tf.keras.layers.BatchNormalization.__init__ = init


def _avoid_xla(hvd: Any) -> None:
    """Stop Keras from turning XLA on wherever there is a GPU. XLA cannot run a collective.

    Under --auto and the library, `fit` compiles around them, and needs Keras's choice for that.
    """

    def is_in_the_way() -> bool:
        has_own_fit = setting("auto") or "hvdlaunch.keras" in sys.modules
        return bool(hvd.is_initialized() and hvd.size() > 1 and not has_own_fit)

    compat.veto_automatic_xla(is_in_the_way)


def _broadcast(original: Any) -> Any:
    @functools.wraps(original)
    def broadcast_variables(variables: Any, *arguments: Any, **keywords: Any) -> Any:
        # With the state of the random generators, all ranks would draw the same dropout masks.
        kept = [raw(each) for each in variables if each.name != "seed_generator_state"]
        if len({each.name for each in kept}) < len(kept):  # In place, they are paired by name.
            arguments, keywords["inplace"] = arguments[:2], False
        return original(kept, *arguments, **keywords)

    return broadcast_variables


def _for_tapes(original: Any) -> Any:
    def make(*arguments: Any, **keywords: Any) -> Any:
        *first, groups, process_set = (*arguments, *keywords.values())
        # Horovod finds a listed group's members by name, and names are no longer unique.
        reduce = original(*first, None if isinstance(groups, list) else groups, process_set)

        def reduce_raw(gradients: Any, sources: Any, *rest: Any) -> Any:
            sources = list(map(raw, sources))
            state.reduced_by_a_tape.update(
                id(each) for each in sources if isinstance(each, tf.Variable)
            )
            return reduce(gradients, sources, *rest)

        return reduce_raw

    return make

"""Note which variables Horovod is asked to keep equal, and which are local on purpose."""

import importlib
from typing import Any, Callable, Dict, Iterable, Optional

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.imports import hide_from_autograph, replace_everywhere
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared.protocol import reports

_GROUP = "_hvdlaunch_group"
_AGGREGATORS = (
    ("gradient_aggregation", "LocalGradientAggregationHelper"),
    ("gradient_aggregation_eager", "LocalGradientAggregationHelperEager"),
)


def raw(variable: Any) -> Any:
    """Return the tf.Variable behind one of Keras 3's."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "value", variable)


def _noting(original: Callable[..., Any], note: Callable[..., None]) -> Any:
    """None of these originals needs AutoGraph."""

    @hide_from_autograph
    def noted(*arguments: Any, **keywords: Any) -> Any:
        note(*arguments, **keywords)
        return original(*arguments, **keywords)

    return noted


def install(hvd: Any) -> None:
    library, tape = hvd.mpi_ops.MPI_LIB, getattr(hvd, "_DistributedGradientTape", None)
    notes: Dict[str, Any] = {
        **dict.fromkeys(("horovod_allreduce", "horovod_grouped_allreduce"), _note_allreduce),
        **dict.fromkeys(
            ("horovod_alltoall", "horovod_reducescatter", "horovod_grouped_reducescatter"),
            _note_parts,
        ),
    }
    for name, note in notes.items():
        if hasattr(library, name):  # Older releases of Horovod lack some.
            setattr(library, name, _noting(getattr(library, name), note))
    if tape and hasattr(tape, "register_local_source"):
        tape.register_local_source = _noting(
            tape.register_local_source, lambda _, source: note_group([source], None)
        )
    hvd._make_allreduce_grads_fn = _noting_groups(hvd._make_allreduce_grads_fn)
    broadcast = hvd.broadcast_variables
    replace_everywhere("horovod", broadcast, _noting(broadcast, _note_broadcast))
    for module, name in _AGGREGATORS:
        kind = getattr(importlib.import_module("horovod.tensorflow." + module), name)
        kind.__init__ = _noting(kind.__init__, lambda *_, **options: note_passes(**options))


def _note_allreduce(*_: Any, process_set_id: int = 0, **__: Any) -> None:
    state.watch.allreduces += 1
    state.watch.has_parts |= bool(process_set_id)


def _note_parts(*_: Any, **__: Any) -> None:
    state.watch.has_parts = True


def note_group(variables: Iterable[Any], process_set: Any) -> None:
    """Their gradients are reduced among these ranks. With None, they are local."""
    group = None if process_set is None else getattr(process_set, "process_set_id", 0)
    for each in map(raw, variables):
        if isinstance(each, tf.Variable):
            vars(each)[_GROUP] = group
    state.watch.has_local |= process_set is None


def _noting_groups(make: Any) -> Any:
    def make_noting(*arguments: Any, **keywords: Any) -> Any:
        process_set = keywords.get("process_set") or arguments[-1] or 0

        def note(gradients: Any, variables: Any = None, *_: Any) -> None:
            state.watch.allreduces += 1  # Horovod may have traced them before.
            note_group(variables or (), process_set)

        return _noting(make(*arguments, **keywords), note)

    return make_noting


def _note_broadcast(*_: Any, **__: Any) -> None:
    state.watch.has_broadcast = True


def note_passes(
    backward_passes_per_step: int = 1, average_aggregated_gradients: bool = False, **_: Any
) -> None:
    passes = backward_passes_per_step
    if passes > 1 and not average_aggregated_gradients:
        message = (
            f"the gradients of {passes} local passes are summed and not averaged, so they are "
            f"{passes} times those of one large batch"
        )
        fix = "give DistributedOptimizer average_aggregated_gradients=True"
        channel.report(reports.Mistake("passes", message, fix))


def group_of(variable: Any) -> Optional[int]:
    """Return the process set in which a variable should be equal, or None."""
    group: Optional[int] = vars(variable).get(_GROUP, None if state.watch.has_parts else 0)
    return group

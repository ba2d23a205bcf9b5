"""Make a script's Keras callbacks right for many ranks."""

import contextlib
import inspect
from typing import Any, Callable, Iterator, List, Optional, Sequence

import tensorflow as tf

from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.compat import keras
from hvdlaunch.rank.keras.learning_rate import Rate
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training.errors import ScriptError

kinds = keras.callbacks
_WRITERS = (
    kinds.ModelCheckpoint,
    kinds.TensorBoard,
    kinds.CSVLogger,
    kinds.ProgbarLogger,
    kinds.RemoteMonitor,
)
STATEFUL = (kinds.EarlyStopping, kinds.ReduceLROnPlateau, kinds.ModelCheckpoint)


def flattened(callbacks: Any) -> List[Any]:
    found = getattr(callbacks, "callbacks", callbacks)
    return list(tf.nest.flatten(found)) if found else []


def for_this_rank(
    model: Any,
    callbacks: Sequence[Any],
    verbose: Any,
    writes: Callable[[Any], bool] = lambda callback: init().is_chief,
    **params: Any,
) -> Any:
    """Return a CallbackList in which only the first rank prints. `writes` chooses who writes."""
    chief = init().is_chief and not setting("bench")
    kept = []
    for callback in callbacks:
        if isinstance(callback, kinds.BackupAndRestore):
            raise ScriptError(
                "BackupAndRestore cannot resume many ranks",
                "use hvdlaunch.keras.Checkpoint(directory)",
            )
        if not chief and isinstance(callback, (*STATEFUL, kinds.LearningRateScheduler)):
            callback.verbose = 0
        is_left_out = isinstance(callback, _WRITERS) and (setting("bench") or not writes(callback))
        if not (is_left_out or isinstance(callback, Checkpoint)):
            kept.append(callback)
    verbose = (1 if verbose == "auto" else verbose) if chief else 0
    return kinds.CallbackList(
        kept, add_progbar=verbose != 0, model=model, verbose=verbose, **params
    )


def may_stop_mid_epoch(callbacks: Sequence[Any]) -> bool:
    """Tell whether any rank has a callback that runs after each batch and names `stop_training`.

    The ranks then agree after each batch, so that not one update follows. Any other request to
    stop travels with the next step.
    """

    def may_stop(callback: Any) -> bool:
        own = {
            name: inspect.unwrap(member)
            for owner in (*reversed(type(callback).__mro__), callback)
            for name, member in vars(owner).items()
            if inspect.isroutine(member)
            and not str(getattr(member, "__module__", "")).startswith(("keras.", "tf_keras."))
        }
        codes = [each.__code__ for each in own.values() if hasattr(each, "__code__")]
        watches = own.keys() & {"on_train_batch_end", "on_batch_end"}
        return bool(watches) and any("stop_training" in (*c.co_names, *c.co_consts) for c in codes)

    return any(collectives.gather(any(map(may_stop, callbacks))))


@contextlib.contextmanager
def scaled_schedules(callbacks: Sequence[Any], rate: Rate, epochs: int) -> Iterator[None]:
    """A LearningRateScheduler's function is written for one GPU. Scale what it returns."""

    def scaled(schedule: Any) -> Any:
        def at(epoch: int, level: Optional[float] = None) -> float:
            """The function may read the rate from the optimizer, so that is unscaled too."""
            with rate.unscaled(level):
                try:
                    return float(schedule(epoch, rate.current))
                except TypeError:  # Keras also takes functions of the epoch alone.
                    return float(schedule(epoch))

        # With --lr, a function of the epoch alone has its highest value made that rate, as a
        # schedule object has. One that changes the current rate is in those terms already.
        gain = 1.0
        if init().lr:
            values = [at(epoch, rate.base) for epoch in range(epochs)]
            if any(values) and values == [at(epoch, rate.base / 2) for epoch in range(epochs)]:
                gain = rate.base / max(values)
        return lambda epoch, _: at(epoch) * gain * rate.multiplier

    originals = [
        (each, each.schedule) for each in callbacks if isinstance(each, kinds.LearningRateScheduler)
    ]
    for callback, schedule in originals:
        callback.schedule = scaled(schedule)
    try:
        yield
    finally:
        for callback, schedule in originals:
            callback.schedule = schedule

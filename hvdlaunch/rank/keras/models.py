"""`distribute`, and the changes to Keras's Model class that only distributed models notice.

The class is changed, not the instance, so that a subclass's `super().fit()` arrives here too and
a saved model holds nothing of ours.
"""

import contextlib
import functools
import inspect
import os
from typing import Any, Callable, List, Optional

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.imports import replace_everywhere
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat, fit
from hvdlaunch.rank.keras.compat import keras
from hvdlaunch.rank.keras.training import Choices, Training, optimizers_of
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.training.errors import JobError, ScriptError
from hvdlaunch.shared.protocol import reports


def training_of(model: Any) -> Optional[Training]:
    training: Optional[Training] = compat.attached(model)
    return training


def distribute(
    model: Any,
    *optimizers: Any,
    scaling: Optional[str] = None,
    warmup_epochs: float = 0.0,
    compression: Optional[str] = None,
    steps_per_epoch: Optional[int] = None,
) -> Training:
    """Make `model` train as one across all ranks: same weights, averaged gradients, scaled rate.

    Compile the model first, or pass the optimizers of a custom loop. `scaling` and
    `warmup_epochs` are the script's defaults for --lr-scaling and --warmup-epochs, and
    `compression` for --compression. `steps_per_epoch` is for the warm-up of a loop that does not
    use `shard`.
    """
    init()
    if setting("auto"):
        raise JobError("the script calls hl.distribute itself", "leave out --auto")
    compat.require(compat.LIBRARY)
    if tf.distribute.has_strategy():
        raise ScriptError(
            "Horovod cannot run inside a tf.distribute strategy", "remove the strategy"
        )
    if not isinstance(model, keras.Model):
        raise ScriptError(f"hl.distribute needs a Keras model, not a {type(model).__name__}")
    found = list(optimizers) or optimizers_of(model)
    if not found:
        raise ScriptError(
            "the model has no optimizer",
            "compile it first, or call hl.distribute(model, optimizer)",
        )
    _intercept()
    training = training_of(model)
    if training is None:
        training = Training(model, Choices(scaling, warmup_epochs, compression, steps_per_epoch))
        compat.attach(model, training)
        state.trainings[state.distributed] = training
        state.distributed += 1
    _adopt(training, found)
    return training


def _adopt(training: Training, optimizers: List[Any]) -> None:
    training.model.train_function = None
    training.adopt(optimizers)


@functools.lru_cache(maxsize=None)
def _intercept() -> None:
    _replace("fit", lambda training, original, *a, **k: fit.fit(training, *a, **k))
    _replace("evaluate", _evaluate)
    _replace("compile", _compile)
    _replace("train_on_batch", _uncompiled)
    _replace("load_weights", _unscaled)
    for name in ("save", "save_weights", "export"):
        _replace(name, _save)
    original = keras.models.save_model
    for package in (keras.Model.__module__.partition(".")[0], "__main__"):
        replace_everywhere(package, original, _if_distributed(original, _save))


def _replace(name: str, replacement: Callable[..., Any]) -> None:
    # Where it is defined, since Keras loads no optimizer for a class that overrides `compile`.
    owner = next(kind for kind in keras.Model.__mro__ if name in vars(kind))
    setattr(owner, name, _if_distributed(getattr(owner, name), replacement))


def _if_distributed(original: Any, replacement: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(model: Any, *arguments: Any, **keywords: Any) -> Any:
        training = training_of(model)
        if training is None:
            return original(model, *arguments, **keywords)
        return replacement(training, functools.partial(original, model), *arguments, **keywords)

    return method


def _evaluate(training: Training, original: Any, *arguments: Any, **keywords: Any) -> Any:
    """Other data than a shard is evaluated by this rank alone, so `if job.is_chief:` is safe."""
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    if isinstance(given.get("x"), Shard):
        wanted = ("x", "verbose", "steps", "callbacks", "return_dict")
        return fit.evaluate(
            training.model, **{name: given[name] for name in wanted if name in given}
        )
    if "verbose" not in given and not init().is_chief:
        keywords["verbose"] = 0
    return original(*arguments, **keywords)


def _compile(training: Training, original: Any, *arguments: Any, **keywords: Any) -> None:
    original(*arguments, **keywords)
    _adopt(training, optimizers_of(training.model))


def _uncompiled(training: Training, original: Any, *arguments: Any, **keywords: Any) -> Any:
    """Keras would compile its step whole, and XLA cannot run Horovod's operations."""
    with compat.without_xla(training.model):
        return original(*arguments, **keywords)


def _save(training: Training, original: Any, *arguments: Any, **keywords: Any) -> Any:
    if not init().is_chief:
        return None
    _report_saving(*arguments[:1], keywords.get("filepath"))
    return _unscaled(training, original, *arguments, **keywords)


def _report_saving(*candidates: Any) -> None:
    """So that `fetch` knows of it. The first argument that is a path is taken for the file."""
    for path in [each for each in candidates if isinstance(each, (str, os.PathLike))][:1]:
        channel.report(reports.Saved(path=os.path.abspath(path)))


def _unscaled(training: Training, original: Any, *arguments: Any, **keywords: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for rate in training.rates:
            stack.enter_context(rate.unscaled())
        return original(*arguments, **keywords)

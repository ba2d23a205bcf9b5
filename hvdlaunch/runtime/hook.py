"""Tell the agent how a rank fares, with no change to its script."""

import atexit
import faulthandler
import functools
import os
import sys
import traceback
from typing import Any, Optional

from hvdlaunch.errors import LaunchError
from hvdlaunch.runtime import channel, watchdog
from hvdlaunch.runtime.imports import after_import

_TRACEBACK_CHARACTERS = 16000
# Where each generation of Keras applies gradients: module, class and method.
_OPTIMIZERS = (
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("keras.src.optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("keras.src.optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("tensorflow.python.training.optimizer", "Optimizer", "apply_gradients"),
    ("tensorflow.python.keras.optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("keras.optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("keras.optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("keras.optimizers.optimizer_v2.optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("tf_keras.src.optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
)


def wake() -> None:
    _report_exceptions()
    watchdog.install()
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)  # A crash in C++ then shows the Python stack.
    after_import("horovod.common.basics", _report_joining)
    for module, owner, method in _OPTIMIZERS:
        after_import(module, functools.partial(_report_training, owner, method))


def _report_exceptions() -> None:
    previous = sys.excepthook

    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        text = "".join(traceback.format_exception(kind, error, trace))[-_TRACEBACK_CHARACTERS:]
        if not isinstance(error, LaunchError):
            channel.report("exception", text=text)
            previous(kind, error, trace)
            return
        channel.report_error(error, text)
        print(f"error: {error}", file=sys.stderr)

    sys.excepthook = excepthook


def _report_joining(basics: Any) -> None:
    original = basics.HorovodBasics.init

    @functools.wraps(original)
    def init(*arguments: Any, **keywords: Any) -> Any:
        channel.report("joining")
        result = original(*arguments, **keywords)
        channel.report("joined")
        # Registered after Horovod's own exit hook, it runs before that one fells the other ranks.
        atexit.register(_report_leaving, os.getpid())
        return result

    basics.HorovodBasics.init = init


def _report_leaving(pid: int) -> None:
    if os.getpid() == pid:
        channel.report("leaving")


def _report_training(owner: str, method: str, module: Any) -> None:
    optimizers = getattr(module, owner, None)
    if optimizers is None:
        return
    original = getattr(optimizers, method)
    reported = False

    @functools.wraps(original)
    def apply(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal reported
        if not reported:
            reported = True
            channel.report("training", rate=_rate_of(optimizer))
        return original(optimizer, *arguments, **keywords)

    # AutoGraph would try to rewrite the wrapper into a graph.
    apply.autograph_info__ = None  # type: ignore[attr-defined]
    setattr(optimizers, method, apply)


def _rate_of(optimizer: Any) -> Optional[float]:
    try:
        tf = sys.modules["tensorflow"]
        with tf.init_scope():  # In a graph, even looking would add operations to it.
            return float(optimizer.learning_rate.numpy()) if tf.executing_eagerly() else None
    except Exception:  # An optimizer of any make may be here, and watching must not break it.
        return None

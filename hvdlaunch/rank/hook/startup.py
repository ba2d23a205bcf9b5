"""Tell the agent how a rank fares, with no change to its script."""

import atexit
import contextlib
import faulthandler
import functools
import importlib
import os
import signal
import sys
import traceback
from typing import Any, Iterator, Optional

from hvdlaunch.errors import LaunchError
from hvdlaunch.rank.hook import channel, ending, meter, watchdog
from hvdlaunch.rank.hook.imports import after_import, hide_from_autograph
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared.protocol import reports
from hvdlaunch.shared.protocol.wire import HOROVOD_THREAD, STACK_SIGNAL_OFFSET

_TRACEBACK_CHARACTERS = 16000
# Where each version of Keras applies gradients: module, class and method.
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
# Each of Horovod's modules, and the one of `horovod_fixes` that patches it.
_FIXES = {
    "horovod.tensorflow": "core",
    "horovod._keras": "optimizer",
    "horovod.keras.callbacks": "callbacks",
    "horovod.tensorflow.keras.callbacks": "callbacks",
}


def install() -> None:
    _report_exceptions()
    _offer_stacks(joining=False)
    watchdog.install()
    ending.install()
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)  # A crash in C++ then shows the Python stack.
    after_import("horovod.common.basics", _report_joining)
    for module, owner, method in _OPTIMIZERS:
        after_import(module, functools.partial(_report_training, owner, method))
    for module, fix in _FIXES.items():
        after_import(module, functools.partial(_patch, fix))
    if setting("auto"):
        importlib.import_module("hvdlaunch.rank.auto.install").install()


def _patch(fix: str, module: Any) -> None:
    importlib.import_module("hvdlaunch.rank.horovod_fixes." + fix).patch(module)


def _report_exceptions() -> None:
    previous = sys.excepthook

    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        text = "".join(traceback.format_exception(kind, error, trace))[-_TRACEBACK_CHARACTERS:]
        if not isinstance(error, LaunchError):
            channel.report(reports.Raised(text=text, in_loop=state.is_loop_unfinished))
            previous(kind, error, trace)
            return
        channel.report_error(error, text)
        print(f"error: {error}", file=sys.stderr)

    sys.excepthook = excepthook


def _offer_stacks(joining: bool) -> None:
    if hasattr(signal, "SIGRTMIN"):
        with contextlib.suppress(OSError):
            path = os.path.join(os.path.dirname(setting("socket")), f"stack-{os.getpid()}")
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(signal.SIGRTMIN + STACK_SIGNAL_OFFSET, fd)
            channel.report(reports.StacksOffered(joining=joining))


@contextlib.contextmanager
def _naming_new_threads() -> Iterator[None]:
    """A thread takes its name from its creator, so this also marks those that NCCL starts later."""

    def rename(name: bytes) -> bytes:
        with contextlib.suppress(OSError), open(
            "/proc/thread-self/comm", "r+b", buffering=0
        ) as file:
            old = file.read()
            file.write(name)
            return old.rstrip(b"\n")
        return b""

    own = rename(HOROVOD_THREAD.encode())
    try:
        yield
    finally:
        rename(own)


def _report_joining(basics: Any) -> None:
    original = basics.HorovodBasics.init

    @functools.wraps(original)
    def init(*arguments: Any, **keywords: Any) -> Any:
        channel.report(reports.Joining())
        _offer_stacks(joining=True)
        with _naming_new_threads():
            result = original(*arguments, **keywords)
        channel.report(reports.Joined())
        state.joined_in = os.getpid()
        # This runs before Horovod's own exit hook, which makes the other ranks fail.
        atexit.register(_report_leaving, os.getpid())
        return result

    basics.HorovodBasics.init = init


def _report_leaving(pid: int) -> None:
    if os.getpid() == pid:
        channel.report(reports.Leaving())


def _report_training(owner: str, method: str, module: Any) -> None:
    optimizers = getattr(module, owner, None)
    if optimizers is None:
        return
    original = getattr(optimizers, method)
    reported = False

    @hide_from_autograph
    @functools.wraps(original)
    def apply(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal reported
        if not reported:
            reported = True
            channel.report(reports.Training(rate=_rate_of(optimizer)))
            if setting("bench") and setting("rank") == "0":
                meter.start(optimizer, setting("bench", kind=float))
        return original(optimizer, *arguments, **keywords)

    setattr(optimizers, method, apply)


def _rate_of(optimizer: Any) -> Optional[float]:
    try:
        tf = sys.modules["tensorflow"]
        with tf.init_scope():  # In a graph, even looking would add operations to it.
            return float(optimizer.learning_rate.numpy()) if tf.executing_eagerly() else None
    except Exception:  # An optimizer of any make may be here, and watching must not break it.
        return None

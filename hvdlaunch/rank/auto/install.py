"""`--auto`: make the library's calls on behalf of a script that was written for one GPU.

This part only lies in wait. `auto_fit` does the work, and is loaded when it is first needed.
"""

import functools
import importlib
import os
import sys
import zlib
from typing import Any

from hvdlaunch.errors import HostError
from hvdlaunch.rank.hook import watchdog
from hvdlaunch.rank.hook.imports import after_import, replace_everywhere
from hvdlaunch.rank.hook.settings import given, setting

_WARNINGS = 5
_METHODS = {
    "fit": "fit",
    "load_weights": "load_weights",
    **dict.fromkeys(("save", "save_weights", "export"), "save"),
}


def install() -> None:
    after_import("tensorflow.python.eager.context", _keep_own_gpu)
    after_import("tensorflow.python.distribute.distribute_lib", _refuse_strategies)
    after_import("tensorflow", _prepare_tensorflow)
    for package in ("keras", "tf_keras"):
        after_import(package, _intercept)
    if setting("rank") == "1" and hasattr(sys, "addaudithook"):
        sys.addaudithook(functools.partial(_notice_writing, os.getcwd() + os.sep, set()))


def _through(action: str, original: Any) -> Any:
    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        module = importlib.import_module("hvdlaunch.rank.auto.fit")
        return getattr(module, action)(original, *arguments, **keywords)

    return call


def _intercept(keras: Any) -> None:
    for name, action in _METHODS.items():
        if hasattr(keras.Model, name):
            setattr(keras.Model, name, _through(action, getattr(keras.Model, name)))
    for name, action in (("save_model", "save"), ("load_model", "load_model")):
        original = getattr(keras.models, name)
        replace_everywhere(keras.__name__, original, _through(action, original))


def _prepare_tensorflow(tf: Any) -> None:
    """A dataset that is shuffled without a seed must come in one order, to be dealt out."""
    own = zlib.crc32(setting("run_id").encode()) // 2
    seed = setting("seed", 0, int) if "seed" in given() else own
    if hasattr(tf.random, "set_seed"):
        tf.random.set_seed(seed)
    if "seed" in given():
        for module in ("random", "numpy.random"):
            importlib.import_module(module).seed(seed)
    replace_everywhere(
        "tensorflow._api", tf.saved_model.save, _through("save", tf.saved_model.save)
    )


def _keep_own_gpu(module: Any) -> None:
    """Many scripts choose GPU 0 for themselves, which would put all ranks on it."""
    original = module.Context._initialize_physical_devices  # noqa: SLF001

    @functools.wraps(original)
    def initialize(*arguments: Any, **keywords: Any) -> Any:
        own, asked = setting("gpu"), os.environ.get("CUDA_VISIBLE_DEVICES")
        if own and asked not in (own, "", "-1"):
            os.environ["CUDA_VISIBLE_DEVICES"] = own
            if setting("rank") == "0":
                words = "each rank keeps its own GPU, whatever the script's CUDA_VISIBLE_DEVICES"
                print("hvdlaunch: --auto: " + words, file=sys.stderr)
        return original(*arguments, **keywords)

    module.Context._initialize_physical_devices = initialize  # noqa: SLF001


def _refuse_strategies(module: Any) -> None:
    original = module.StrategyBase.__init__

    @functools.wraps(original)
    def init(strategy: Any, *arguments: Any, **keywords: Any) -> None:
        name = type(strategy).__name__
        if not name.startswith("_Default"):
            watchdog.stop(
                HostError(
                    f"--auto cannot distribute a script that uses {name}",
                    "replace it with `strategy = tf.distribute.get_strategy()`, which does nothing",
                )
            )
        original(strategy, *arguments, **keywords)

    module.StrategyBase.__init__ = init


def _notice_writing(folder: str, seen: Any, event: str, arguments: Any) -> None:
    """What the script writes by itself cannot be left to one rank, as it may read it again."""
    if event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_ACCMODE:
        path = os.path.abspath(arguments[0])
        new = path not in seen and len(seen) < _WARNINGS
        if new and path.startswith(folder) and "__pycache__" not in path:
            seen.add(path)
            print(
                f"warning: every rank writes {path[len(folder) :]}\n  fix: put that under "
                '`if os.environ.get("HVDLAUNCH_RANK", "0") == "0":`',
                file=sys.stderr,
            )

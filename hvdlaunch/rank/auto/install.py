"""Put `--auto` in place. Until the script imports TensorFlow, this needs only Python itself."""

import functools
import importlib
import os
import sys
from typing import Any

from hvdlaunch.errors import HostError
from hvdlaunch.rank.auto import compat, world
from hvdlaunch.rank.auto.data import recording
from hvdlaunch.rank.auto.files import lockstep, routing, saving
from hvdlaunch.rank.hook import channel, watchdog
from hvdlaunch.rank.hook.imports import after_import, hide_from_autograph
from hvdlaunch.rank.hook.printing import say, warn_once
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared.protocol import reports

_STARTED = "HVDLAUNCH_AUTO_STARTED"
_MIRRORING = ("MirroredStrategy", "CollectiveAllReduceStrategy", "MultiWorkerMirroredStrategy")
_WRAPPERS = ("LossScale", "MultiOptimizer")
_CUSTOM_LOOP = (
    "leave out --auto, and change these lines:\n"
    "    import hvdlaunch.keras as hl                # at the top\n"
    "    hl.init()                                   # before the model is made\n"
    "    hl.distribute(model, optimizer)             # before the loop\n"
    "    data = hl.shard((x, y), batch_size)         # or an unbatched dataset; loop over this"
)


def install() -> None:
    """This runs before the script's first line. A child runs it when it imports TensorFlow."""
    if state.auto.pid:
        return
    state.auto.pid = os.getpid()
    is_child = _STARTED in os.environ
    os.environ[_STARTED] = "1"
    channel.report(reports.Hooked())
    world.install()
    recording.install()
    after_import(
        compat.CONTEXT, lambda module: compat.before_finding_devices(module, _keep_own_gpu)
    )
    after_import(compat.STRATEGIES, _replace_strategies)
    after_import("tensorflow", lambda tf: _track(tf.random.Generator, state.auto.generators))
    after_import("horovod.tensorflow.mpi_ops", lockstep.watch_collectives)
    after_import("horovod.common.basics", _watch_joining)
    for package in ("keras", "tf_keras"):
        after_import(package, _intercept)
    saving.install_for_tensorflow()
    if setting("size") != "1":
        routing.install()
        state.auto.meets = not is_child  # A child may run beside others, or on one rank only.
        if state.auto.meets:
            lockstep.report_phase()


def _watch_joining(basics: Any) -> None:
    original = basics.HorovodBasics.init

    @functools.wraps(original)
    def init(*arguments: Any, **keywords: Any) -> Any:
        state.auto.meets = setting("size") != "1"
        lockstep.enter_collective()
        return original(*arguments, **keywords)

    basics.HorovodBasics.init = init


def _track(kind: Any, instances: Any) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def init(instance: Any, *arguments: Any, **keywords: Any) -> None:
        original(instance, *arguments, **keywords)
        instances[next(state.auto.serials)] = instance

    kind.__init__ = init


def _intercept(keras: Any) -> None:
    saving.install_for_keras(keras)
    _track(keras.metrics.Metric, state.auto.metrics)
    if hasattr(keras, "Variable"):
        _track(keras.random.SeedGenerator, state.auto.generators)
    original = keras.Model.fit

    @functools.wraps(original)
    def fit(model: Any, *arguments: Any, **keywords: Any) -> Any:
        state.keras = state.keras or keras
        module = importlib.import_module("hvdlaunch.rank.auto.fit")
        return module.fit(original, model, *arguments, **keywords)

    keras.Model.fit = fit
    base, method = (
        keras.optimizers.Optimizer,
        "apply" if hasattr(keras, "Variable") else "apply_gradients",
    )
    wrappers = (e for e in base.__subclasses__() if any(w in e.__name__ for w in _WRAPPERS))
    for kind in (base, *wrappers):
        setattr(kind, method, _watch_updates(getattr(kind, method)))


def _watch_updates(original: Any) -> Any:
    @hide_from_autograph
    @functools.wraps(original)
    def apply(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        if state.applying:
            return original(optimizer, *arguments, **keywords)
        if state.auto.training:
            return state.auto.training.apply(original, optimizer, *arguments, **keywords)
        _object_to_own_loop()
        if not state.auto.fits:
            return original(optimizer, *arguments, **keywords)
        with importlib.import_module("hvdlaunch.rank.auto.rate").outside_fit(optimizer):
            return original(optimizer, *arguments, **keywords)

    return apply


def _object_to_own_loop() -> None:
    """All ranks compute the same there. That is right but no faster, unless their data differ."""
    if setting("size") == "1" or state.auto.in_operation:  # Saving a model traces its functions.
        return
    problem = "the script trains outside fit(), where --auto cannot share out the data"
    if not state.auto.fits or setting("manifests"):
        watchdog.stop(HostError(problem, _CUSTOM_LOOP))
    # Stopping now would lose what fit() has trained.
    warn_once(f"{problem}, so that part runs at the speed of one GPU\n  fix: {_CUSTOM_LOOP}")


def _keep_own_gpu() -> None:
    """Many scripts choose GPU 0 for themselves, which would put all ranks on it."""
    own, asked = setting("gpu"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if own and asked not in (own, "", "-1"):
        os.environ["CUDA_VISIBLE_DEVICES"] = own
        say("--auto: each rank keeps its own GPU, whatever the script's CUDA_VISIBLE_DEVICES")


def _replace_strategies(module: Any) -> None:
    """A rank has one device, so the default strategy can stand in for those that use GPUs."""

    def new(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        names = [each.__name__ for each in kind.__mro__]
        if names[0].startswith("_Default"):
            return object.__new__(kind)
        if any(name.startswith(_MIRRORING) for name in names):
            state.auto.batch_is_global = True
        elif not names[0].startswith("OneDeviceStrategy"):
            watchdog.stop(
                HostError(
                    f"--auto cannot distribute a script that uses {names[0]}",
                    "replace it with `strategy = tf.distribute.get_strategy()`, which does nothing",
                )
            )
        return sys.modules["tensorflow"].distribute.get_strategy()

    module.StrategyBase.__new__ = staticmethod(new)

"""How the script came to a `fit`. A checkpoint stores it, so that a resume can tell its own fit."""

import functools
import os
import sys
from typing import Any, Dict, List, NamedTuple

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.auto import world
from hvdlaunch.rank.auto.updates import AutoTraining
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat
from hvdlaunch.rank.keras.epochs import FitArguments
from hvdlaunch.rank.keras.resuming import model_state
from hvdlaunch.rank.tensorflow import batches, collectives
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.seeds import derive

_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 8, 16


class Entry(NamedTuple):
    """The numbers other than the epochs and the loads are digests."""

    first_epoch: int
    epochs: int
    loads: int
    weights: List[float]
    outline: int
    settings: int
    """Those of the layers and the optimizers."""
    draws: int
    """The state of the random generators."""
    inputs: int
    """The script, its arguments, the seed and the manifests."""
    data: Dict[str, Any]

    def has_same_data(self, other: "Entry") -> bool:
        """The ranks' own parts cannot be compared after a resize. A manifest has its checksum."""
        ours, theirs = self.data, other.data
        if ours["parts"] != theirs["parts"] or ours["manifests"] != theirs["manifests"]:
            return True
        samples = ours["sample"] or [], theirs["sample"] or []
        return ours["length"] == theirs["length"] and batches.alike(*samples)

    def is_same_task(self, other: "Entry") -> bool:
        is_same_model = (self.outline, self.settings) == (other.outline, other.settings)
        return is_same_model and self.has_same_data(other)


def entry_of(training: AutoTraining, arguments: FitArguments, data: Dict[str, Any]) -> Entry:
    """Return the first rank's."""
    model = training.model
    rates = [compat.written_rate(compat.innermost(each)) for each in training.optimizers]
    parts = [*compat.all_layers(model), *training.optimizers, *filter(callable, rates)]
    own = Entry(
        arguments.initial_epoch,
        arguments.epochs,
        state.auto.loads,
        sample_of(model),
        derive(model_state.outline(model), [list(each.shape) for each in _weights(model)]),
        derive(list(map(_numbers_in, parts)), [rate.first for rate in training.rates]),
        derive(world.encode(world.current())),
        derive(_digest_of_the_script(), setting("seed"), data["manifests"]),
        data,
    )
    return Entry(*collectives.gather(own)[0])


def sample_of(model: Any) -> List[float]:
    weights, found = _weights(model), []
    for weight in weights[:: -1 - len(weights) // _SAMPLED_WEIGHTS]:
        flat = tf.reshape(compat.raw(weight), [-1])
        places = np.linspace(0, flat.shape[0] - 1, min(_SAMPLED_VALUES, flat.shape[0]), dtype=int)
        found += tf.cast(tf.gather(flat, places), tf.float64).numpy().tolist()
    return found


def are_alike(one: List[float], other: List[float]) -> bool:
    return len(one) == len(other) and bool(np.allclose(one, other, rtol=1e-5, atol=1e-8))


def _weights(model: Any) -> List[Any]:
    """Keras 2 refuses to list the weights of a model that has none yet."""
    return list(model.trainable_weights) if compat.KERAS_3 or compat.has_weights(model) else []


def _numbers_in(part: Any) -> Any:
    found = getattr(part, "__dict__", {}).items()
    numbers = [(name, each) for name, each in found if type(each) in (int, float)]
    return type(part).__name__, sorted(each for each in numbers if not each[0].startswith("_"))


@functools.lru_cache(maxsize=None)
def _digest_of_the_script() -> int:
    """Cover its arguments, and the modules that it has imported from its own folder."""
    folder = os.path.join(os.path.abspath(sys.path[0]), "")
    modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    paths = {os.path.abspath(str(each["__file__"])) for each in modules if each.get("__file__")}
    own = (path for path in paths if path.startswith(folder) and "-packages" + os.sep not in path)
    return derive(sys.argv[1:], sorted(str(checksum(path)) for path in own))

"""Read a model and its optimizers for a checkpoint, and put them back."""

from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from hvdlaunch.rank.keras import compat, variables
from hvdlaunch.rank.keras.compat import keras
from hvdlaunch.rank.keras.gradients import build
from hvdlaunch.rank.tensorflow import collectives, compression
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError


def of_optimizers(optimizers: Sequence[Any]) -> List[Any]:
    return [each for optimizer in optimizers for each in variables.of_optimizer(optimizer)]


def outline(model: Any) -> List[str]:
    """Name what makes two models with weights of the same shapes different models."""
    found = []
    for layer in compat.all_layers(model):
        activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
        if not isinstance(layer, keras.Model) and (layer.weights or activation != "linear"):
            found.append(type(layer).__name__ + f"({activation})" * (activation != "linear"))
    return found


def take(model: Any, optimizers: Sequence[Any], whole: bool) -> Snapshot:
    """Every rank takes part, but only those that want it `whole` copy the weights."""
    statistics, weights = variables.statistics(model), variables.weights(model)
    by_rank = collectives.gather_arrays(variables.read([*statistics, *variables.of_metrics(model)]))
    low_rank = compression.remember(weights)
    if not whole:
        return Snapshot({}, {})
    means = {id(each): variables.mean_over_ranks(all_) for each, all_ in zip(statistics, by_rank)}
    values = [means.get(id(each), own) for each, own in zip(weights, variables.read(weights))]
    return Snapshot(
        {
            "size": init().size,
            "optimized": [compat.places_of(each, weights) for each in optimizers],
            "kinds": {"model": outline(model), "optimizer": _kinds(optimizers)},
            "low rank": list(low_rank),
        },
        {
            "model": values,
            "optimizer": variables.read(of_optimizers(optimizers)),
            "ranks": by_rank,
            "low rank": [each for pair in low_rank.values() for each in pair],
        },
    )


def put_back(model: Any, optimizers: Sequence[Any], stored: Snapshot, path: Optional[str]) -> None:
    """Nothing is written unless all of it fits."""
    arrays, weights = stored.arrays, variables.weights(model)
    kinds: Dict[str, List[str]] = stored.state.get("kinds", {})
    _compare("model", path, "layer", kinds.get("model"), outline(model))
    compare_shapes("model", path, arrays.get("model", []), weights)
    _compare("optimizer", path, "optimizer", kinds.get("optimizer"), _kinds(optimizers))
    for optimizer, places in zip(optimizers, stored.state["optimized"]):
        if places:
            build(optimizer, [weights[place] for place in places])
    compare_shapes("optimizer", path, arrays.get("optimizer", []), of_optimizers(optimizers))
    variables.write(weights, arrays.get("model", []))
    variables.write(of_optimizers(optimizers), arrays.get("optimizer", []))
    _put_back_by_rank(model, stored)
    for number, place in enumerate(stored.state.get("low rank", [])):
        compression.recall(weights[place], *arrays["low rank"][2 * number : 2 * number + 2])


def _put_back_by_rank(model: Any, stored: Snapshot) -> None:
    """On another number of ranks, the first takes over the sums of all running means."""
    job, own = init(), [*variables.statistics(model), *variables.of_metrics(model)]
    stacks = stored.arrays.get("ranks", [])
    if [[stored.state["size"], *shape] for shape in variables.shapes(own)] != variables.shapes(
        stacks
    ):
        return  # The script has other metrics now.
    if stored.state["size"] == job.size:
        variables.write(own, [stack[job.rank] for stack in stacks])
        return
    means = (metric for metric in model.metrics if isinstance(metric, keras.metrics.Mean))
    additive = {id(each) for metric in means for each in metric.variables}
    for variable, stack in zip(own, stacks):
        if id(variable) in additive:
            variables.write([variable], [np.asarray(stack.sum(axis=0) * job.is_chief)])


def _kinds(optimizers: Sequence[Any]) -> List[str]:
    return [type(compat.innermost(each)).__name__ for each in optimizers]


def compare_shapes(what: str, path: Optional[str], stored: Any, found: Any) -> None:
    old, new = (list(map(str, variables.shapes(each))) for each in (stored, found))
    _compare(what, path, "variable", old, new)


def _compare(
    what: str, path: Optional[str], part: str, old: Optional[List[str]], new: List[str]
) -> None:
    if old is None or old == new:
        return
    difference = f"it has {len(old)} {part}s, and the script's has {len(new)}"
    for place, (theirs, ours) in reversed(list(enumerate(zip(old, new), 1))):
        if theirs != ours:
            difference = f"its {part} {place} is {theirs}, and the script's is {ours}"
    raise JobError(
        f"the {what} in {path} has other variables than the script's: {difference}",
        f"build the {what} as it was, before the loop, or start anew with --fresh",
    )

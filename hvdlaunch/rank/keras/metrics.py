"""An epoch's metrics over the examples of all ranks."""

import collections
from typing import Any, DefaultDict, Dict

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.keras import variables
from hvdlaunch.rank.tensorflow import collectives


def examples_in(batch: Any) -> int:
    first = tf.nest.flatten(batch)[0]
    return int(first.shape[0] if first.shape.rank and first.shape[0] is not None else 1)


class Totals:
    """Collects the logs of one rank's batches."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._sums: DefaultDict[str, float] = collections.defaultdict(float)
        self._examples = 0

    def add(self, logs: Dict[str, float], examples: int) -> None:
        self._examples += examples
        for name, value in logs.items():
            self._sums[name] += value * examples

    def over_all_ranks(self) -> Dict[str, Any]:
        """Keras metrics have their states added up, which is exact also for ratios such as AUC.

        Values that a custom step merely returns are averaged, weighted by examples.
        """
        everyone = collectives.gather([self._examples, self._sums])
        examples = sum(count for count, _ in everyone)
        names = {name: None for _, sums in everyone for name in sums}
        logs = {name: sum(sums.get(name, 0.0) for _, sums in everyone) / examples for name in names}

        states = variables.of_metrics(self._model)
        own = variables.read(states)
        variables.write(
            states, [np.asarray(stacked.sum(axis=0)) for stacked in collectives.gather_arrays(own)]
        )
        results = {
            name: np.asarray(value) for name, value in self._model.get_metrics_result().items()
        }
        # A custom step may leave a compiled metric untouched, and report under its name.
        idle = {metric.name for metric in self._model.metrics if _is_idle(metric)}
        variables.write(states, own)

        combined: Dict[str, Any] = {}
        for name, value in results.items():
            if name in idle and name in logs:
                combined[name] = logs[name]
            elif name not in idle:
                combined[name] = value if value.ndim else float(value)
        return {**combined, **{name: logs[name] for name in logs if name not in combined}}


def _is_idle(metric: Any) -> bool:
    return isinstance(metric, tf.keras.metrics.Mean) and not metric.count.numpy()

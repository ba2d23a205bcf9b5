"""What stops a job that would otherwise go on training wrongly."""

from typing import Any, Optional, Sequence

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.keras.compat import raw
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.training.errors import Drift, NotFinite

# Unlike hardware rounds differently. Ranks that really train apart differ by far more than this.
_TOLERANCE = 1e-4


def not_finite(
    what: str, step: int, rate: float, batch: Optional[int], kept: Optional[str]
) -> NotFinite:
    message = f"{what} at step {step:,}, with learning rate {rate:g}"
    message += f" and effective batch {batch}" if batch else ""
    message += f"\n  The last good checkpoint is {kept}" if kept else ""
    return NotFinite(
        message,
        "lower --lr, add --warmup-epochs or clip the gradients; if it is always the same step, "
        "look for a bad row in the data",
    )


class Checksum:
    """Two numbers for each trainable weight: its sum and its norm."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._names = [getattr(weight, "path", weight.name) for weight in weights]
        tensors = [raw(weight) for weight in weights]

        def sums() -> Any:
            return list(map(_sum_and_norm, tensors))

        self._sums: Any = (
            tf.function(lambda: tf.stack(sums()), autograph=False).get_concrete_function()
            if weights
            else None
        )

    def compare(self, step: int) -> bool:
        """Raise if ranks have drifted apart. Returns whether all weights are finite."""
        if not self._names:
            return True
        (table,) = collectives.gather_arrays([self._sums().numpy()])
        if not np.isfinite(table).all():
            return False
        # Measured from the median, so that one stray rank is named even if it is the first.
        usual = np.sort(table, axis=0)[(len(table) - 1) // 2] if len(table) > 2 else table[0]
        apart = np.abs(table - usual).max(axis=2) > _TOLERANCE * usual[:, 1] + 1e-9
        if apart.any():
            rank, weight = np.argwhere(apart)[0]
            raise Drift(
                f"the ranks' weights have drifted apart by step {step:,}: `{self._names[weight]}` "
                f"on rank {rank} differs from the others",
                "change weights only through an optimizer that hl.distribute was given, and in "
                "the same way on every rank",
            )
        return True


def _sum_and_norm(weight: Any) -> Any:
    """Rows are reduced first, since a float64 copy of the weight would cost more than a save."""
    rows = tf.convert_to_tensor(weight)
    rows = rows if rows.dtype in (tf.float32, tf.float64) else tf.cast(rows, tf.float32)
    rows = rows if rows.shape.rank > 1 else tf.reshape(rows, [-1, 1])
    sums, norms = tf.reduce_sum(rows, -1), tf.math.reduce_euclidean_norm(rows, -1)
    return tf.stack([tf.reduce_sum(tf.cast(sums, tf.float64)), tf.norm(tf.cast(norms, tf.float64))])

"""The one small collective of every step, by which all ranks learn and decide the same things."""

import hashlib
from typing import Any, Dict, Sequence

import tensorflow as tf

from hvdlaunch.rank.hook.imports import hide_from_autograph
from hvdlaunch.rank.keras import variables
from hvdlaunch.rank.keras.compat import raw
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training.step_status import StepStatus

_DRAWS_PER_BATCH = 1 << 10  # how often one layer may draw from its generator in one batch
_BATCHES_PER_KEY = 1 << 20


@hide_from_autograph
def scalars(logs: Dict[str, Any]) -> Dict[str, Any]:
    found = {
        name: tf.convert_to_tensor(logs[name])
        for name in sorted(logs)
        if not isinstance(logs[name], dict)
    }
    return {
        name: value
        for name, value in found.items()
        if value.shape.rank == 0 and value.dtype != tf.string
    }


@hide_from_autograph
def sync_step(requests: Any, logs: Dict[str, Any], weight: Any = None) -> Any:
    """Build the collective, and return what `read` takes.

    `requests` is this rank's [drain, save], and any further numbers that are to be summed.
    """
    job = init()
    values = {name: tf.cast(value, tf.float32) for name, value in scalars(logs).items()}
    if weight is not None:
        values = {name: tf.math.multiply_no_nan(value, weight) for name, value in values.items()}
    losses = [
        value
        for name, value in values.items()
        if name == "loss" or ("loss" in name and "loss" not in values)
    ]
    finite = tf.reduce_all(tf.math.is_finite(tf.stack([0.0, *losses])))
    with tf.device("/cpu:0"):
        blame = tf.one_hot(job.rank, job.size) * tf.cast(~finite, tf.float32)
        payload = tf.concat([requests, blame, tf.stack([0.0, *values.values()])[1:]], 0)
        with tf.control_dependencies([payload]):
            arrived = tf.timestamp()
        result = collectives.mean(payload, "sync_step")
        with tf.control_dependencies([result]):
            return tf.concat([[tf.cast(tf.timestamp() - arrived, tf.float32)], result], 0)


def read(result: Any, names: Sequence[str], further: int = 0) -> StepStatus:
    size = init().size
    waited, drain, save, *rest = result.numpy().tolist()
    sums, blame, logs = rest[:further], rest[further : further + size], rest[further + size :]
    ranks = [rank for rank in range(size) if blame[rank] > 0]
    return StepStatus(
        drain > 0, save > 0, ranks, dict(zip(names, logs)), waited, [each * size for each in sums]
    )


@hide_from_autograph
def reseed(models: Sequence[Any], batch: Any) -> None:
    """Make dropout depend on the seed, the rank and the batch's number alone."""
    job = init()
    states = variables.distinct(each for model in models for each in variables.seed_states(model))
    for index, state in enumerate(map(raw, states)):
        digest = hashlib.sha256(f"{job.seed} {job.rank} {index}".encode()).digest()
        key = int.from_bytes(digest[:4], "big") // 4 + batch // _BATCHES_PER_KEY
        state.assign(
            tf.cast(tf.stack([key, batch % _BATCHES_PER_KEY * _DRAWS_PER_BATCH]), state.dtype)
        )


@hide_from_autograph
def set_counters(model: Any, batch: Any) -> None:
    """Keep each generator's key, and move it to this batch's draws."""
    counter = batch % _BATCHES_PER_KEY * _DRAWS_PER_BATCH
    for state in map(raw, variables.seed_states(model)):
        state.assign(tf.stack([state[0], tf.cast(counter, state.dtype)]))

"""The one small collective of every step, by which all ranks learn and decide the same things."""

import hashlib
from typing import Any, Dict, List, Sequence

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.hook.imports import hide_from_autograph
from hvdlaunch.rank.keras import variables
from hvdlaunch.rank.keras.compat import raw
from hvdlaunch.rank.tensorflow import collectives, stopwatch
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training.step_status import Requests, StepStatus

_FLAGS = 3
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
def stacked(logs: Dict[str, Any]) -> Any:
    values = [tf.cast(value, tf.float32) for value in scalars(logs).values()]
    return tf.stack(values) if values else tf.zeros([0])


def losses_among(names: Sequence[str]) -> List[int]:
    only = "loss" in names
    return [n for n, name in enumerate(names) if (name == "loss" if only else "loss" in name)]


def length_of_requests(further: int = 0) -> int:
    return _FLAGS + init().size + further


def encode(requests: Requests, further: Sequence[float] = ()) -> Any:
    """`further` numbers are summed over the ranks."""
    job = init()
    encoded = np.zeros(_FLAGS + job.size + len(further), np.float32)
    encoded[:_FLAGS], encoded[_FLAGS + job.rank] = requests[:_FLAGS], requests.blocked
    encoded[_FLAGS + job.size :] = further
    return encoded


@hide_from_autograph
def sync_step(requests: Any, logs: Dict[str, Any], weight: Any = None) -> Any:
    """Build the collective, which travels beside the gradients, and return what `read` takes."""
    values = stacked(logs)
    values = values if weight is None else tf.math.multiply_no_nan(values, weight)
    losses = tf.gather(values, tf.constant(losses_among(list(scalars(logs))), tf.int32))
    is_bad = ~tf.reduce_all(tf.math.is_finite(losses))
    blame = tf.one_hot(init().rank, init().size) * tf.cast(is_bad, tf.float32)
    return sync(tf.concat([requests, blame, values], 0))


@hide_from_autograph
def sync(payload: Any) -> Any:
    """Each rank's place among the blame counts the steps up to its first bad loss, or is 0."""
    if init().size == 1:
        return tf.concat([tf.zeros(2), payload], 0)
    with collectives.own_scope(), tf.device("/cpu:0"):
        payload = tf.identity(payload)
        with tf.control_dependencies([payload]):
            arrived = tf.timestamp()
        result = collectives.mean(payload, "sync_step")
        with tf.control_dependencies([result]):
            waited = tf.cast(tf.timestamp() - arrived, tf.float32)
        return tf.concat([[waited, stopwatch.take()], result], 0)


def read(result: Any, names: Sequence[str], further: int = 0) -> StepStatus:
    size = init().size
    waited, exchanged, drain, save, stop, *rest = result.numpy().tolist()
    blocked, sums, rest = rest[:size], rest[size : size + further], rest[size + further :]
    bad = {rank: round(steps * size) - 1 for rank, steps in enumerate(rest[:size]) if steps > 0}
    return StepStatus(
        drain=drain > 0,
        save=save > 0,
        stop=stop > 0,
        not_finite=bad,
        logs=dict(zip(names, rest[size:])),
        blocked=waited + exchanged,  # In one graph, the first is timed only after the second.
        least_blocked=min(blocked) * size,
        sums=[each * size for each in sums],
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

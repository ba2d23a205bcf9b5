"""What `--auto` puts in place of Keras's fit, save and load. `original` is Keras's own."""

import contextlib
import functools
import os
import tempfile
from typing import Any, Iterator

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.printing import say
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import models
from hvdlaunch.rank.keras.compat import APPLY
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training.errors import JobError
from hvdlaunch.shared.protocol import reports


@functools.lru_cache(maxsize=None)
def _join() -> None:
    if channel.has_reported(reports.Joining):
        raise JobError("the script uses Horovod or hvdlaunch.keras itself", "leave out --auto")
    job = init()
    where = "each on a GPU of its own" if setting("device") == "gpu" else "on CPUs"
    say(
        f"--auto: {job.size} ranks, {where}, start from rank 0's weights and average their "
        "gradients. What fit() is given is dealt out among them. Only rank 0 saves and logs"
    )
    original = getattr(tf.keras.optimizers.Optimizer, APPLY)

    @functools.wraps(original)
    def apply(*arguments: Any, **keywords: Any) -> Any:
        if not state.loops:
            raise JobError(
                "the script trains outside fit(), where --auto cannot share out the data",
                "leave out --auto, call hl.distribute(model, optimizer), and loop over "
                "hl.shard(DATA, batch_size)",
            )
        return original(*arguments, **keywords)

    setattr(tf.keras.optimizers.Optimizer, APPLY, tf.autograph.experimental.do_not_convert(apply))


def fit(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    _join()
    models.distribute(model)
    return tf.keras.Model.fit(model, *arguments, **keywords)


def save(original: Any, *arguments: Any, **keywords: Any) -> Any:
    if setting("rank") != "0" or setting("bench"):
        return None
    models.report_saving(*arguments, *keywords.values())
    has_model = arguments or "model" in keywords
    return (models.saving(original) if has_model else original)(*arguments, **keywords)


def load_weights(original: Any, model: Any, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
    with _as_on_the_first_rank(filepath) as path:
        return original(model, path, *arguments, **keywords)


def load_model(original: Any, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
    with _as_on_the_first_rank(filepath) as path:
        return original(path, *arguments, **keywords)


@contextlib.contextmanager
def _as_on_the_first_rank(path: Any) -> Iterator[Any]:
    """Only rank 0 has saved it, perhaps a moment ago, and perhaps on a disk of its own."""
    if state.loops or not isinstance(path, (str, os.PathLike)):
        yield path
        return
    _join()
    data = b""
    if init().is_chief and os.path.isfile(path):
        with open(path, "rb") as file:
            data = file.read()
    with contextlib.suppress(tf.errors.UnknownError):  # The others may have finished already.
        data = collectives.broadcast_bytes(data)
    if init().is_chief or not data:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, os.path.basename(path))
        with open(copy, "wb") as file:
            file.write(data)
        yield copy

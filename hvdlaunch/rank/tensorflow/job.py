"""This rank's place in the job, and what the launcher was told about batches and rates."""

import os
import sys
from fractions import Fraction
from typing import Any, Dict, NamedTuple, Optional

import horovod.tensorflow as hvd
import tensorflow as tf

from hvdlaunch.rank.hook import devices
from hvdlaunch.rank.hook.settings import given, setting
from hvdlaunch.rank.hook.state import state

_LAUNCHERS = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


class Job(NamedTuple):
    rank: int
    size: int
    local_rank: int
    attempt: int
    run_dir: Optional[str]
    data: Dict[str, str]
    """This rank's shard of each --data and --eval-data."""
    seed: int
    batch_size: Optional[int]
    accumulate: int
    lr: Optional[float]
    """The scaled rate, if --lr was given."""

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def print(self, *values: Any, **keywords: Any) -> None:
        """Print on one rank only."""
        if self.is_chief:
            print(*values, **keywords)


def init(seed: Optional[int] = None) -> Job:
    """Start Horovod and pin this rank's GPU. That is proven when TensorFlow first uses it.

    `seed`, or --seed in its place, seeds the order of the data, dropout and Keras itself.
    """
    job: Optional[Job] = state.job
    if job is None:
        if not hvd.is_initialized():
            if not any(name in os.environ for name in _LAUNCHERS) and hvd.gloo_built():
                # Alone, there is no reason to start MPI or to listen beyond loopback.
                os.environ.setdefault("HOROVOD_CONTROLLER", "gloo")
                os.environ.setdefault("HOROVOD_CPU_OPERATIONS", "gloo")
                os.environ.setdefault(
                    "HOROVOD_GLOO_IFACE", "lo" if sys.platform == "linux" else "lo0"
                )
            hvd.init()
        has_gpu = devices.pin(tf, hvd.local_rank(), required=setting("device") == "gpu")
        if has_gpu and "gpu-use" not in setting("skip_check", ""):
            devices.once_started(lambda: devices.prove(tf))
            state.is_exchange_unproven = hvd.size() > 1 and setting("device") == "gpu"
        names = filter(None, setting("manifests", "").split(","))
        job = Job(
            rank=hvd.rank(),
            size=hvd.size(),
            local_rank=hvd.local_rank(),
            attempt=setting("attempt", 0, int),
            run_dir=setting("run_dir"),
            data={name: setting("data_" + name) for name in names},
            seed=setting("seed", 0, int),
            batch_size=setting("batch_size", None, int),
            accumulate=setting("accumulate", 1, int),
            lr=setting("lr", None, float),
        )
        if "seed" in given():  # Under --auto, everything was seeded before the script began.
            seed = None if setting("auto") else job.seed
    elif "seed" in given():
        seed = None
    if seed is not None:
        job = job._replace(seed=seed)
        tf.keras.utils.set_random_seed(seed)
    state.job = job
    return job


def batch_share() -> Fraction:
    """Return the part of its usual batch that a rank takes, after a resize or a lack of memory."""
    share: Fraction = setting("batch_share", Fraction(1), Fraction) / setting("batch_split", 1, int)
    return share

"""Prove that gradients are averaged rightly. As a job, this proves a set-up, with mpi4py too."""

import os
import sys
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from hvdlaunch.errors import HostError

_SIZES = (1, 7, 1025)


def prove_exchange(device: str) -> None:
    """All ranks call this, eagerly.

    Only fusing and scaling use Horovod's own CUDA kernels. It does not check that they started, so
    a build for other cards would give wrong gradients without a word.
    """

    def values(rank: float, size: int) -> Any:
        return np.linspace(1, 2, size) * (1 + rank / hvd.size())

    for kind, tolerance in ((tf.float32, 1e-4), (tf.float16, 0.01 * hvd.size() ** 0.5)):
        with tf.device(device):
            own = [tf.identity(tf.constant(values(hvd.rank(), size), kind)) for size in _SIZES]
            means = hvd.grouped_allreduce(
                own, op=hvd.Average, prescale_factor=0.5, postscale_factor=4.0
            )
        for size, mean in zip(_SIZES, means):
            expected = 2 * values((hvd.size() - 1) / 2, size)
            if not np.allclose(mean.numpy(), expected, rtol=tolerance):
                raise HostError(
                    f"an allreduce of {kind.name} on {device} gave {mean.numpy()[0]:g}, where the "
                    f"CPU computes {expected[0]:g}, so the gradients would be wrong",
                    "Horovod may be built for other cards: run `hvdlaunch setup --gpu` again",
                )


def main() -> None:
    if not tf.executing_eagerly():
        tf.compat.v1.enable_eager_execution()
    if os.environ.get("HOROVOD_CONTROLLER") == "mpi":
        from mpi4py import MPI

        hvd.init(MPI.COMM_WORLD)
        if MPI.COMM_WORLD.allgather(hvd.rank()) != list(range(hvd.size())):
            sys.exit("mpi4py and Horovod disagree about the ranks")
    else:
        hvd.init()
    if hvd.size() < 2:
        sys.exit("the ranks have not found one another")
    prove_exchange("/cpu:0")


if __name__ == "__main__":
    main()

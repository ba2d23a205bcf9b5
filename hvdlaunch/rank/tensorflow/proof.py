"""A job that proves a set-up: one allreduce with a checked result, and under MPI one of mpi4py."""

import os
import sys

import horovod.tensorflow as hvd
import tensorflow as tf


def main() -> None:
    if os.environ.get("HOROVOD_CONTROLLER") == "mpi":
        from mpi4py import MPI

        hvd.init(MPI.COMM_WORLD)
        if MPI.COMM_WORLD.allgather(hvd.rank()) != list(range(hvd.size())):
            sys.exit("mpi4py and Horovod disagree about the ranks")
    else:
        hvd.init()
    total = hvd.allreduce(tf.constant(hvd.rank() + 1.0), op=hvd.Sum)
    found = float(total if tf.executing_eagerly() else tf.compat.v1.Session().run(total))
    expected = hvd.size() * (hvd.size() + 1) / 2
    if hvd.size() < 2 or found != expected:
        sys.exit(f"an allreduce over {hvd.size()} ranks gave {found}, not {expected}")


if __name__ == "__main__":
    main()

"""mpi4py beside Horovod, which is started on a communicator of our own."""

import os

import horovod.tensorflow as hvd
import tensorflow as tf
from mpi4py import MPI

world = MPI.COMM_WORLD
hvd.init(world.Dup())
planned = [int(os.environ[f"HVDLAUNCH_{name}"]) for name in ("RANK", "LOCAL_RANK", "SIZE")]
assert [hvd.rank(), hvd.local_rank(), hvd.size()] == planned
assert hvd.mpi_enabled()
total = int(hvd.allreduce(tf.constant(hvd.rank() + 1), op=hvd.Sum))
print(total, *world.allgather(os.uname().nodename))

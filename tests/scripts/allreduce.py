"""Join Horovod twice over, and check a sum each time. An argument names a file to wait for."""

import os
import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf

for _ in range(2):
    hvd.init()
    total = hvd.allreduce(tf.constant(hvd.rank() + 1), op=hvd.Sum)
    print("sum", int(total), "cross", hvd.cross_rank(), hvd.cross_size())
    while sys.argv[1:] and not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    hvd.shutdown()

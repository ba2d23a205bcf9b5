"""One allreduce. With `hold` it then waits, and with `die` its last rank dies on the first try."""

import os
import signal
import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
print("joined", time.time(), flush=True)
assert hvd.allreduce(tf.constant(1), op=hvd.Sum) == hvd.size() > 1
if "hold" in sys.argv:
    print("holding", flush=True)
    while not os.path.exists("release"):
        time.sleep(0.1)
if "die" in sys.argv and os.environ["HVDLAUNCH_ATTEMPT"] == "0":
    if hvd.rank() == hvd.size() - 1:
        print("dying", time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    hvd.allreduce(tf.constant(1))

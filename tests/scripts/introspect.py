"""Report all that could tell a forked rank from a cold one."""

import atexit
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from problems import X, Y, dense, flat, keras, sgd


def square(number):
    return number * number


def describe():
    ours = ("HVDLAUNCH_", "HOROVOD_GLOO_RENDEZVOUS")
    main = vars(sys.modules["__main__"])
    return {
        "main": [main is globals(), __name__, __file__, __spec__ and __spec__.name, __package__],
        "names": sorted(main),
        "argv": sys.argv,
        "ps": Path("/proc/self/cmdline").read_text().rstrip("\0"),
        "path": sys.path,
        "flags": str(sys.flags),
        "environ": {name: each for name, each in os.environ.items() if not name.startswith(ours)},
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "streams": [sys.stdin.read(), sys.stdout.isatty(), sys.stdout.write_through],
        "leader": os.getsid(0) == os.getpid(),
        "threads": threading.active_count(),
        "cpus": sorted(os.sched_getaffinity(0)),
    }


if __name__ == "__main__":
    same = describe()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        same["pool"] = pool.map(square, [2, 3])
    hvd.init()
    draws = [random.random(), np.random.rand(), tf.random.uniform([]), keras.random.uniform([])]
    keras.utils.set_random_seed(0)
    model = dense()
    model.compile(hvd.DistributedOptimizer(sgd(0.1)), "mse")
    model.fit(X[hvd.rank() :: 2], Y[hvd.rank() :: 2], verbose=0)
    same["weights"] = flat(model)
    print(json.dumps({"same": same, "draws": list(map(float, draws))}))

    never_closed = open(f"unflushed-{hvd.rank()}", "w")  # noqa: SIM115
    never_closed.write("kept")
    tf.summary.create_file_writer(f"summaries-{os.getpid()}").set_as_default()
    tf.summary.write("never flushed", 1.0, step=1)
    atexit.register(print, "exit hook")
    threading.Thread(target=lambda: (time.sleep(0.3), print("late thread"))).start()

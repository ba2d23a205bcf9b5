"""What `doctor` runs on every rank. It works on TensorFlow 1.15 too, and prints JSON as it goes.

Each rank tries its device. Given a number of seconds, they go on to an allreduce, which must end
within them.
"""

import json
import os
import sys
import threading
import time
from typing import Any, Callable

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from hvdlaunch.errors import EXIT_HUNG, HostError
from hvdlaunch.rank.hook import devices
from hvdlaunch.rank.tensorflow.proof import prove_exchange

_LARGE = 4 << 20  # float32 values


def print_result(check: str, **detail: Any) -> None:
    print(json.dumps({"check": check, **detail}), flush=True)


def median_seconds(action: Callable[[], Any], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def measure(check: str, allreduce: Callable[[Any], Any], make: Callable[[int], Any]) -> None:
    small, large = make(1), make(_LARGE)
    expected = hvd.size() * (hvd.size() + 1) / 2
    if not all((allreduce(values) == expected).all() for values in (small, large)):
        raise HostError(f"an allreduce through {check} gave a wrong sum")
    latency = median_seconds(lambda: allreduce(small), 20)
    print_result(
        check, latency=latency, bandwidth=4 * _LARGE / median_seconds(lambda: allreduce(large), 3)
    )


def give_up() -> None:
    print_result("hung")
    os._exit(EXIT_HUNG)


def main() -> None:
    if not tf.executing_eagerly():
        tf.compat.v1.enable_eager_execution()
    on_gpu = os.environ.get("HVDLAUNCH_DEVICE") == "gpu"
    device = "/gpu:0" if on_gpu else "/cpu:0"
    try:
        devices.pin(tf, int(os.environ["HVDLAUNCH_LOCAL_RANK"]), required=on_gpu)
        devices.prove(tf, device)
        print_result("compute", tensorflow=tf.__version__)
    except HostError as error:
        # Do not fail: that would stop the other ranks before they have tried their own GPUs.
        print_result("compute", error=error.message, fix=error.fix)
    if not sys.argv[1:]:
        return

    def values(count: int) -> Any:
        return np.full(count, hvd.rank() + 1, np.float32)

    if os.environ.get("HOROVOD_CONTROLLER") == "mpi":
        from mpi4py import MPI
    hvd.init()
    timer = threading.Timer(float(sys.argv[1]), give_up)
    timer.daemon = True
    timer.start()
    prove_exchange(device)
    timer.cancel()
    with tf.device(device):
        measure(
            "horovod",
            lambda each: hvd.allreduce(each, op=hvd.Sum).numpy(),
            lambda count: tf.identity(values(count)),
        )
    if os.environ.get("HOROVOD_CONTROLLER") == "mpi":

        def allreduce(each: Any) -> Any:
            total = np.empty_like(each)
            MPI.COMM_WORLD.Allreduce(each, total)
            return total

        measure("mpi4py", allreduce, values)


if __name__ == "__main__":
    main()

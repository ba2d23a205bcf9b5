"""A stock Horovod loop in which rank 1 commits the fault that is named for this attempt."""

import ctypes
import os
import signal
import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf


def stuck_here():
    time.sleep(1000)


def work(seconds):
    end = time.time() + seconds
    while time.time() < end:
        pass


FAULTS = {
    "exception": lambda: {}["no such key"],
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "leave": sys.exit,
    "missing": stuck_here,
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "busy": lambda: work(7),
}

fault = sys.argv[1 + int(os.environ["HVDLAUNCH_ATTEMPT"])]
guilty = os.environ["HOROVOD_RANK"] == "1"
if guilty and fault == "late":
    stuck_here()
hvd.init()
for step in range(6):
    if step == 3 and fault == "all":
        stuck_here()
    if step == 3 and guilty:
        FAULTS[fault]()
    hvd.allreduce(tf.ones(3))

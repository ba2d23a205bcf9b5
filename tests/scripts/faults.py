"""The ways in which a rank can go wrong."""

import ctypes
import os
import signal
import sys
import time


def stuck_here():
    time.sleep(1000)


def work():
    end = time.time() + 7
    while time.time() < end:
        pass


FAULTS = {
    "exception": lambda: {}["no such key"],
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "leave": sys.exit,
    "missing": stuck_here,
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "busy": work,
}

"""The ways in which a rank can go wrong."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path


def stuck_here():
    time.sleep(1000)


def work():
    end = time.time() + 7
    while time.time() < end:
        pass


def kill_own_agent():
    """It is the parent of this rank's keeper."""
    keeper = Path(f"/proc/{os.getppid()}/stat").read_text()
    os.kill(int(keeper.rpartition(")")[2].split()[1]), signal.SIGKILL)
    stuck_here()


def lose_own_host():
    """For good: logins to this host of the test cluster fail from now on."""
    Path("/mnt/home/.bashrc").write_text("exit 1")
    kill_own_agent()


FAULTS = {
    "exception": lambda: {}["no such key"],
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "leave": sys.exit,
    "missing": stuck_here,
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "busy": work,
    "agent": kill_own_agent,
    "host": lose_own_host,
}

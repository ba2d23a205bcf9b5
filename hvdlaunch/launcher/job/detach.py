"""`--detach`: the launcher outlives the terminal, but only once the job has really started."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable

from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.runs.paths import RunPaths


def detach() -> Callable[[Console, str], None]:
    """Fork, before any thread exists. The child returns; it calls the result with the run's folder.

    Until then it writes to the same terminal, and the parent waits, to pass on Ctrl-C or a failure.
    """
    reading, writing = os.pipe()
    child = os.fork()
    if child:
        os.close(writing)
        signal.signal(signal.SIGINT, lambda *_: os.kill(child, signal.SIGINT))
        sys.exit(0 if os.read(reading, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(reading)
    os.setsid()

    def release_terminal(console: Console, folder: str) -> None:
        console.say(
            f"detached; see `hvdlaunch status {os.path.basename(folder)}`, and `logs` or `stop`"
        )
        console.stop_showing_ranks()
        nowhere = log = os.open(os.devnull, os.O_RDWR)
        with contextlib.suppress(OSError):
            log = os.open(
                RunPaths.on_disk(folder).launcher_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
            )
        for target, fd in enumerate((nowhere, nowhere, log)):
            os.dup2(fd, target)
        with contextlib.suppress(OSError):
            os.write(writing, b"!")

    return release_terminal

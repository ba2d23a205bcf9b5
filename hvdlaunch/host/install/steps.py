"""Run the commands of a set-up, keeping their output in a log and reporting progress."""

import collections
import contextlib
import fcntl
import os
import re
import shlex
import signal
import subprocess
import time
from typing import Callable, Deque, Dict, Iterator, List, Optional, Sequence

from hvdlaunch.errors import LaunchError

_PERCENT = re.compile(r"\[ *(\d+)%\]")
_ERROR = re.compile(r"\berror:|CMake Error")
_PROGRESS_SECONDS = 15


def cache_directory(*parts: str) -> str:
    """Return a folder in this user's cache, created if need be."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.path.join(home, "hvdlaunch")
    path = os.path.join(root, *parts)
    try:
        os.makedirs(root, mode=0o700, exist_ok=True)
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise LaunchError(
            f"cannot create {path}: {error.strerror}",
            "set XDG_CACHE_HOME to a folder that you can write to",
        ) from None
    return path


class Steps:
    """One set-up's log, and the function that prints its progress."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        name = "setup-{}-{}.log".format(time.strftime("%Y%m%d-%H%M%S"), os.getpid())
        self.log = os.path.join(cache_directory("logs"), name)

    def run(
        self,
        title: str,
        command: Sequence[str],
        env: Optional[Dict[str, str]] = None,
        cwd: Optional[str] = None,
        fix: str = "fix the cause above and run `hvdlaunch setup` again",
    ) -> None:
        """Run `command` with `env` added to the environment; raise if it fails."""
        self.say(title)
        tail: Deque[str] = collections.deque(maxlen=8)
        errors: List[str] = []  # The first error of a build is the cause, and the rest follow.
        started = last_report = time.monotonic()
        with open(self.log, "a", encoding="utf-8", buffering=1) as log, subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            start_new_session=True,
        ) as process:
            try:
                log.write("$ {}\n".format(" ".join(map(shlex.quote, command))))
                for raw in process.stdout or ():
                    line = raw.decode("utf-8", "replace").rstrip()
                    log.write(line + "\n")
                    tail.append(line[:300])
                    if len(errors) < 8 and (errors or _ERROR.search(line)):
                        errors.append(line[:300])
                    percent = _PERCENT.match(line)
                    if percent and time.monotonic() - last_report > _PROGRESS_SECONDS:
                        last_report = time.monotonic()
                        self.say(f"  {percent[1]}% after {last_report - started:.0f} s")
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode:
            shown = "".join("\n  | " + line for line in errors or tail)
            raise LaunchError(f"{title} failed{shown}\n  The whole log is {self.log}", fix)


@contextlib.contextmanager
def exclusive(path: str, steps: Steps) -> Iterator[None]:
    with open(path, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            steps.say("waiting for another set-up that shares this disk")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # No locks on this file system. Wheels still appear atomically.
        yield

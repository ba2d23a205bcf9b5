"""Start the agent's helpers: child processes that run a module of this bundle."""

import os
import signal
import sys
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import hvdlaunch
from hvdlaunch.errors import EXIT_UNAVAILABLE, LaunchError
from hvdlaunch.host.system import debug
from hvdlaunch.host.system.processes import die_with_parent, send_signal
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.questions import Failure, Question, Reply
from hvdlaunch.shared.protocol.record import Message
from hvdlaunch.shared.text import ending

BUNDLE = os.path.dirname(hvdlaunch.__path__[0])


def is_program(name: str, path: str) -> bool:
    places = [name] if "/" in name else (os.path.join(each, name) for each in path.split(":"))
    return any(os.access(each, os.X_OK) and os.path.isfile(each) for each in places)


def module_command(module: str) -> List[str]:
    """Return a command that runs the module isolated, so the user's code cannot shadow ours."""
    code = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, BUNDLE]


def run(
    command: Sequence[str],
    seconds: Optional[float],
    env: Optional[Dict[str, str]] = None,
    feed: bytes = b"",
) -> Tuple[Optional[int], str]:
    """Run a command and return its status and output. The status is None if it was killed.

    subprocess.run would wait for the kill to take effect, which inside a hung driver is never.
    """
    import subprocess

    pipe = subprocess.PIPE
    child = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=env, start_new_session=True
    )
    try:
        output = child.communicate(feed, seconds)[0]
    except subprocess.TimeoutExpired:
        send_signal(-child.pid, signal.SIGKILL)
        debug.note(f"killed {command[0]} after {seconds:g} s")
        return None, ""
    debug.note(f"{command[0]} {ending(child.returncode)}")
    return child.returncode, output.decode("utf-8", "replace")


def ask_child(module: str, what: str, question: Question[Any], seconds: float) -> Message:
    """Have a module reply to the question in a child process. It does so through `answer`."""
    status, output = run(module_command(module), seconds, feed=wire.encode(question))
    if status is None:
        problem = f"{what} took over {seconds:g} s"
        return Failure(problem, "check the host's disks and mounts", EXIT_UNAVAILABLE)
    if status:
        return Failure(f"{what} {ending(status)}\n{output[-1000:]}".strip(), None, EXIT_UNAVAILABLE)
    return wire.decode(output.splitlines(keepends=True)[-1].encode(), Message)


def reply_with(function: Callable[[], Message]) -> Message:
    """Return the function's reply, or a `Failure` if it raises."""
    try:
        return function()
    except LaunchError as error:
        return Failure(error.message, error.fix, error.status)
    except Exception as error:
        import traceback

        return Failure(repr(error), None, EXIT_UNAVAILABLE, traceback.format_exc())


def answer(function: Callable[[Any], Any]) -> None:
    """Be the child of `ask_child`."""
    die_with_parent()
    question = wire.decode(sys.stdin.buffer.read(), Message)
    sys.stdout.buffer.write(wire.encode(reply_with(lambda: Reply(function(question)))))

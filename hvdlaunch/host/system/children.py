"""Start the agent's helpers: child processes that run a module of this bundle."""

import json
import os
import signal
import sys
from typing import Any, Dict, List, Optional, Sequence, Tuple

import hvdlaunch
from hvdlaunch.errors import HostError, LaunchError, UsageError
from hvdlaunch.host.system.processes import die_with_parent, send_signal
from hvdlaunch.shared.text import ending

BUNDLE = os.path.dirname(hvdlaunch.__path__[0])


def is_program(name: str, path: str) -> bool:
    places = [name] if "/" in name else (os.path.join(each, name) for each in path.split(":"))
    return any(os.access(each, os.X_OK) and os.path.isfile(each) for each in places)


def module_command(module: str) -> List[str]:
    """Isolated, so that neither the user's files nor their packages can shadow ours."""
    code = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, BUNDLE]


def run(
    command: Sequence[str], seconds: float, env: Optional[Dict[str, str]] = None, feed: bytes = b""
) -> Tuple[Optional[int], str]:
    """A command's status and output. The status is None if it had to be killed.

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
        return None, ""
    return child.returncode, output.decode("utf-8", "replace")


def call(module: str, what: str, request: Any, seconds: float) -> Any:
    """Have a module answer `request` in a child process. It does so through `answer`."""
    status, output = run(module_command(module), seconds, feed=json.dumps(request).encode())
    if status is None:
        raise HostError(f"{what} took over {seconds:g} s", "check the host's disks and mounts")
    if status:
        raise HostError(f"{what} {ending(status)}\n{output[-1000:]}".strip())
    reply = json.loads(output.splitlines()[-1])
    if "error" in reply:
        kind = UsageError if reply["status"] == UsageError.status else HostError
        raise kind(reply["error"], reply["fix"])
    return reply["result"]


def reply_to(function: Any, request: Any) -> Dict[str, Any]:
    try:
        return {"result": function(request)}
    except LaunchError as error:
        return {"error": error.message, "fix": error.fix, "status": error.status}


def answer(function: Any) -> None:
    """The child's side of `call`."""
    die_with_parent()
    print(json.dumps(reply_to(function, json.load(sys.stdin))))

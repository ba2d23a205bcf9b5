"""Run the command of `hvdlaunch exec`, as a rank's would be run."""

import os
import sys

from hvdlaunch.host.agent.files import native_path
from hvdlaunch.host.probes.packages import KERAS_2_MARK
from hvdlaunch.host.system import children
from hvdlaunch.host.system.environment import with_job_programs
from hvdlaunch.shared.native import from_native, to_native, to_native_env
from hvdlaunch.shared.protocol.questions import CommandResult, RunCommand

_MOST_CHARACTERS = 1_000_000


def run(request: RunCommand) -> CommandResult:
    """A command such as nvidia-smi makes sense even if the host lacks the launcher's directory."""
    note = ""
    try:
        os.chdir(native_path(request.workdir))
    except OSError as error:
        note = f"cannot enter {request.workdir}: {error.strerror}"
        if request.needs_workdir:
            return CommandResult(1, note + "\n")
        os.chdir(os.path.expanduser("~"))
        note = f"[hvdlaunch: {note}, so this runs in the home directory]\n"
    env = {from_native(name): from_native(value) for name, value in os.environ.items()}
    if os.path.exists(os.path.join(sys.prefix, KERAS_2_MARK)):
        env.setdefault("TF_USE_LEGACY_KERAS", "1")
    env = with_job_programs({**env, **request.env})
    command = [sys.executable] * request.is_python + list(map(to_native, request.arguments))
    try:
        status, output = children.run(command, None, to_native_env(env))
    except OSError as error:
        text = f"cannot run {request.arguments[0]}: {error.strerror}\n"
        text += "  fix: for a line of shell, use `sh -c LINE`\n" * (" " in request.arguments[0])
        return CommandResult(127 if isinstance(error, FileNotFoundError) else 126, note + text)
    if len(output) > _MOST_CHARACTERS:
        output = "[hvdlaunch: only the last megabyte is shown]\n" + output[-_MOST_CHARACTERS:]
    return CommandResult(status, note + output)

"""The environment that is being set up: what it holds, and how to install into it."""

import json
import os
import shutil
import subprocess
from typing import Any, Dict, List, Optional, Sequence

from hvdlaunch.errors import LaunchError, UsageError
from hvdlaunch.host.install.steps import Steps, cache_directory
from hvdlaunch.host.probes import packages

MANAGED_ENVIRONMENT = "~/.local/share/hvdlaunch/env"
"""Where `setup --hosts` puts its environment, and where `train` looks first."""

_BUNDLED_PIP = (
    "import ensurepip, glob; print(glob.glob(ensurepip.__path__[0] + '/_bundled/pip-*.whl')[0])"
)
_INSTALL_FIX = (
    "check that pip can reach its package index, and that this is an environment you may write "
    "to (`python3 -m venv .venv` makes one)"
)


def output_of(command: Sequence[str]) -> Optional[str]:
    """Return what a command prints, or None if it is missing or fails."""
    try:
        raw = subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return raw.decode("utf-8", "replace").strip()


class Target:
    """An interpreter whose environment was made by venv, uv or conda."""

    def __init__(self, python: str, steps: Steps) -> None:
        self.python = python
        self._steps = steps
        self._pip: List[str] = []
        self.refresh()

    def refresh(self) -> None:
        answer = output_of([self.python, "-I", packages.__file__])
        if not answer:
            raise UsageError(
                f"{self.python} is not a working Python 3.6 or later",
                "give --python the path of an interpreter, such as .venv/bin/python",
            )
        facts = json.loads(answer.splitlines()[-1])
        self.python = facts["executable"]
        self.version: str = facts["version"]
        self.prefix: str = facts["prefix"]
        self.abi: str = facts["abi"]
        self.packages: Dict[str, Dict[str, Any]] = facts["packages"]

    def version_of(self, package: str) -> Optional[str]:
        version: Optional[str] = self.packages.get(package, {}).get("version")
        return version

    @property
    def nccl(self) -> str:
        """Return where NVIDIA's wheel puts NCCL, beside TensorFlow."""
        return os.path.join(
            os.path.dirname(self.packages["tensorflow"]["location"]), "nvidia", "nccl"
        )

    def pip(
        self,
        title: str,
        arguments: Sequence[str],
        env: Optional[Dict[str, str]] = None,
        cwd: Optional[str] = None,
    ) -> None:
        self._pip = self._pip or self._find_pip()
        quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
        self._steps.run(
            title, [*self._pip, *arguments], {**quiet, **(env or {})}, cwd, fix=_INSTALL_FIX
        )
        self.refresh()

    def _find_pip(self) -> List[str]:
        """Return a command that runs pip.

        uv's environments have none, so use one from elsewhere.
        """
        if "pip" in self.packages:
            return [self.python, "-m", "pip"]
        wheel = output_of([self.python, "-c", _BUNDLED_PIP])
        if wheel:
            return [self.python, os.path.join(wheel, "pip")]
        base = os.path.realpath(
            self.python
        )  # A system Python without ensurepip may still have pip.
        system = output_of([base, "-I", "-c", "import pip; print(pip.__path__[0])"])
        if system and os.path.exists(os.path.join(system, "__pip-runner__.py")):
            return [self.python, os.path.join(system, "__pip-runner__.py")]
        uv = shutil.which("uv")
        if not uv:
            raise LaunchError(
                f"{self.python} has no pip, and uv is not on the PATH",
                "install pip into that environment (on Debian and Ubuntu: python3-venv)",
            )
        folder = cache_directory("pip", self.abi)
        command = [uv, "pip", "install", "--python", self.python, "--target", folder, "pip"]
        self._steps.run("fetching pip", command)
        return [self.python, os.path.join(folder, "pip")]

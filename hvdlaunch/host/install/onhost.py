"""The stages of `hvdlaunch setup --hosts`, each run as a job of one rank on each host.

    python -m hvdlaunch.host.install.onhost prepare|build|finish OPTIONS

A stage prints what it found as one line of JSON.
"""

import glob
import json
import os
import sys

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install import install
from hvdlaunch.host.install.steps import Steps, cache_directory, exclusive
from hvdlaunch.host.install.target import MANAGED_ENVIRONMENT, Target
from hvdlaunch.host.install.wheel import wheel_for


def _target(steps: Steps, given: bool) -> Target:
    """Return the environment that the user chose, or else the one that hvdlaunch manages."""
    isolated = sys.prefix != sys.base_prefix or os.path.isdir(
        os.path.join(sys.prefix, "conda-meta")
    )
    if given and isolated:
        return Target(sys.executable, steps)
    folder = os.path.expanduser(MANAGED_ENVIRONMENT)
    python = os.path.join(folder, "bin", "python")
    if not os.path.exists(python):
        # Without pip, which Debian's venv lacks unless python3-venv is installed.
        steps.run(f"creating {folder}", [sys.executable, "-m", "venv", "--without-pip", folder])
    return Target(python, steps)


def main() -> None:
    stage, options = sys.argv[1], install.SetupOptions(*json.loads(sys.argv[2]))
    steps = Steps(lambda text: print(text, file=sys.stderr))
    quiet = Steps(lambda text: None)
    with exclusive(os.path.join(cache_directory(), "setup.lock"), steps):  # Hosts may share a home.
        target = _target(steps, bool(os.environ.get("SETUP_IN_PLACE")))
        recipe = install.prepare(target, steps if stage == "prepare" else quiet, options)
        if stage == "build":
            wheel_for(recipe, target, steps)
        elif stage == "finish":
            install.finish(recipe, target, steps, options)
    folder = cache_directory("wheels", recipe.key)
    result = {
        "python": target.python,
        "key": recipe.key,
        "folder": folder,
        "wheel": next(iter(glob.glob(os.path.join(glob.escape(folder), "*.whl"))), None),
        "installed": target.version_of("horovod") == recipe.version,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except LaunchError as error:
        sys.exit(f"error: {error}")

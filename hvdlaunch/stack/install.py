"""The order of a set-up: TensorFlow, then Horovod."""

import glob
import os
import platform
import subprocess

from hvdlaunch.errors import LaunchError
from hvdlaunch.stack.mpi4py import install_mpi4py
from hvdlaunch.stack.recipe import Recipe, recipe_for, require_build_tools, require_mpi
from hvdlaunch.stack.steps import Steps
from hvdlaunch.stack.target import Target
from hvdlaunch.stack.wheel import wheel_for

DEFAULT_TENSORFLOW = "2.22"


def install(
    target: Target, steps: Steps, tensorflow: str = DEFAULT_TENSORFLOW, mpi: bool = False
) -> Recipe:
    """Give `target` TensorFlow, unless it has one, and a Horovod that was built for it."""
    if mpi:
        require_mpi()
    _install_tensorflow(target, steps, tensorflow)
    recipe = recipe_for(target)
    if target.version_of("horovod") == recipe.version:
        steps.say(f"keeping Horovod {recipe.version}")
    else:
        target.pip("installing Horovod", ["install", wheel_for(recipe, target, steps)])
    if mpi:
        install_mpi4py(recipe, target, steps)
    return recipe


def _install_tensorflow(target: Target, steps: Steps, version: str) -> None:
    if "tensorflow" not in target.packages:
        require_build_tools()  # Say so before a long download, not after it.
        name = "tensorflow-cpu" if platform.machine() == "x86_64" else "tensorflow"
        target.pip(f"installing TensorFlow {version}", ["install", f"{name}=={version}.*"])
        return
    package = target.packages["tensorflow"]
    if not package["version"]:
        raise LaunchError(
            f"`import tensorflow` finds {package['location']}, which no package installed",
            "remove or rename it",
        )
    steps.say(f"keeping TensorFlow {package['version']}")
    _compile_bytecode(target, steps)


def _compile_bytecode(target: Target, steps: Steps) -> None:
    """uv installs none, and without it every rank takes twice as long to import TensorFlow."""
    folders = [
        package["location"]
        for name, package in target.packages.items()
        if name in ("tensorflow", "keras")
        and os.access(package["location"], os.W_OK)
        and not glob.glob(os.path.join(glob.escape(package["location"]), "__pycache__", "*.pyc"))
    ]
    if folders:
        steps.say("compiling TensorFlow's bytecode")
        # Not every file in these packages is meant to compile, so the status says nothing.
        subprocess.call([target.python, "-m", "compileall", "-qq", "-j0", *folders])

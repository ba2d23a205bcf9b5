"""The order of a set-up: TensorFlow, then Horovod, then mpi4py and Keras 2."""

import functools
import glob
import os
import platform
import subprocess
from typing import NamedTuple, Optional, Sequence

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install import cuda, libraries
from hvdlaunch.host.install.conda_compiler import fetch_compiler
from hvdlaunch.host.install.keras import check_keras, choose_keras
from hvdlaunch.host.install.mpi4py import install_mpi4py
from hvdlaunch.host.install.recipe import Recipe, recipe_for, require_build_tools, require_mpi
from hvdlaunch.host.install.requirements import install_requirements
from hvdlaunch.host.install.steps import Steps
from hvdlaunch.host.install.target import Target
from hvdlaunch.host.install.wheel import wheel_for
from hvdlaunch.shared.versions import version_tuple

DEFAULT_TENSORFLOW = "2.22"
_TURING = 75
_FIRST_WITH_CUDA_12 = (2, 15)  # and the first whose CUDA libraries come from pip


class SetupOptions(NamedTuple):
    tensorflow: str = DEFAULT_TENSORFLOW
    gpu: Optional[bool] = None
    """None means: build for GPUs if this machine has one."""
    architectures: Sequence[int] = ()
    mpi: bool = False
    keras: int = 0
    """0 keeps the environment's choice."""
    requirements: Optional[str] = None


def prepare(target: Target, steps: Steps, options: SetupOptions) -> Recipe:
    """Give `target` TensorFlow, unless it has one, and work out the Horovod that suits it."""
    if options.mpi:
        require_mpi()
    installed = target.packages.get("tensorflow")
    if installed and not installed["version"]:
        raise LaunchError(
            f"`import tensorflow` finds {installed['location']}, which no package installed",
            "remove or rename it",
        )
    check_keras(options.keras, installed["version"] if installed else options.tensorflow)
    cards = [] if options.gpu is False else cuda.cards()
    gpu = bool(cards or options.gpu)
    if gpu and installed and not installed["build"]["cuda"] and not options.gpu:
        steps.say(
            "this TensorFlow cannot use the machine's GPU; `hvdlaunch setup --gpu` replaces it"
        )
        gpu = False
    if installed and (installed["build"]["cuda"] or not gpu):
        steps.say(f"keeping TensorFlow {installed['version']}")
        _compile_bytecode(target, steps)
    else:
        _install_tensorflow(target, steps, options, gpu)
    if not gpu:
        return recipe_for(target)
    build = target.packages["tensorflow"]["build"]
    major = version_tuple(build["cuda_version"] or "12")[0]
    toolkit = _toolkit(major, target, steps, options)
    if major >= 11 and not os.path.isdir(target.nccl):
        target.pip("installing NCCL", ["install", libraries.nccl_pin(build, major)])
    is_too_new = version_tuple(build["installed"].get("cudnn", "")) >= (9, 11)
    pins = libraries.cudnn_pins(build, major)
    if is_too_new and pins and any(0 < card < _TURING for card in cards):
        target.pip("installing a cuDNN that suits the cards", ["install", *pins])
    return recipe_for(target, toolkit)


def _toolkit(major: int, target: Target, steps: Steps, options: SetupOptions) -> cuda.Toolkit:
    fetch = functools.partial(fetch_compiler, target, steps)
    return cuda.find_toolkit(major, options.architectures, target.python, fetch)


def finish(recipe: Recipe, target: Target, steps: Steps, options: SetupOptions) -> None:
    if target.version_of("horovod") == recipe.version:
        steps.say(f"keeping Horovod {recipe.version}")
    else:
        target.pip("installing Horovod", ["install", wheel_for(recipe, target, steps)])
    if options.mpi:
        install_mpi4py(recipe, target, steps)
    choose_keras(options.keras, target, steps)
    if options.requirements:
        install_requirements(options.requirements, target, steps)


def _install_tensorflow(target: Target, steps: Steps, options: SetupOptions, gpu: bool) -> None:
    require_build_tools()  # Say what is missing before a long download, not after it.
    replaced = target.packages.get("tensorflow")
    version = replaced["version"] if replaced else options.tensorflow
    name = "tensorflow-cpu" if platform.machine() == "x86_64" else "tensorflow"
    has_extra = gpu and version_tuple(version) >= _FIRST_WITH_CUDA_12
    if gpu and platform.machine() != "x86_64":
        raise LaunchError(
            f"PyPI's TensorFlow for {platform.machine()} has no CUDA",
            "install NVIDIA's build for this machine, or use its container, and run `hvdlaunch "
            "setup` again; for CPUs only, use --cpu",
        )
    if has_extra:
        name = "tensorflow"
        _toolkit(12, target, steps, options)
    elif gpu:
        name = "tensorflow-gpu" if version_tuple(version) < (2, 1) else "tensorflow"
    if replaced:
        target.pip(
            "removing the TensorFlow that cannot use GPUs",
            ["uninstall", "-y", *replaced["distributions"]],
        )
    # Older releases state no upper bound, and fail to import with a newer protobuf.
    bounds = ["protobuf<3.21"] if version_tuple(version) < (2, 10) else []
    target.pip(f"installing {name} {version}", ["install", f"{name}=={version}.*", *bounds])
    if has_extra:
        build, version = target.packages["tensorflow"]["build"], target.version_of("tensorflow")
        major = version_tuple(build["cuda_version"] or "12")[0]
        pins = [libraries.nccl_pin(build, major), *libraries.cudnn_pins(build, major)]
        extra = f"tensorflow[and-cuda]=={version}"
        target.pip("installing NVIDIA's libraries", ["install", extra, *pins])


def _compile_bytecode(target: Target, steps: Steps) -> None:
    """Compile bytecode, which uv does not. Without it, importing TensorFlow takes twice as long."""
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

"""Fetch, patch and compile Horovod, once for each recipe."""

import glob
import hashlib
import os
import shutil
import tarfile
import tempfile
from typing import Dict

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install import patches
from hvdlaunch.host.install.recipe import (
    BUILD_TOOLS,
    HOROVOD_SHA256,
    HOROVOD_VERSION,
    Recipe,
    require_build_tools,
)
from hvdlaunch.host.install.steps import Steps, cache_directory, exclusive
from hvdlaunch.host.install.target import Target
from hvdlaunch.shared import owned

_REQUIREMENTS = ["cloudpickle", "psutil", "pyyaml", "packaging"]
_BYTES_PER_COMPILER = 3 << 29


def wheel_for(recipe: Recipe, target: Target, steps: Steps) -> str:
    """Return the path of the wheel, which is built unless the cache has it."""
    folder = cache_directory("wheels", recipe.key)
    pattern = os.path.join(glob.escape(folder), "*.whl")
    with exclusive(os.path.join(folder, "lock"), steps):
        if glob.glob(pattern):
            steps.say("using the cached Horovod wheel")
        else:
            with tempfile.TemporaryDirectory(prefix="hvdlaunch-build-") as work:
                built = _build(recipe, target, steps, work)
                cached = os.path.join(folder, os.path.basename(built))
                with open(built, "rb") as wheel, owned.replacing(cached) as copy:
                    shutil.copyfileobj(wheel, copy)
    return glob.glob(pattern)[0]


def _build(recipe: Recipe, target: Target, steps: Steps, work: str) -> str:
    require_build_tools()
    tools = os.path.join(work, "tools")
    target.pip("installing Horovod's requirements", ["install", *_REQUIREMENTS])
    target.pip("fetching CMake and the build tools", ["install", "--target", tools, *BUILD_TOOLS])
    env = {"PYTHONPATH": tools, **recipe.env, **recipe.paths}
    source = unpack(_fetch(target, work, env), work)
    patches.apply(recipe.patches, source)

    # Stray HOROVOD_* switches would change the build without changing the cache key.
    unwanted = [name for name in os.environ if name.startswith("HOROVOD_") and name not in env]
    env.update(
        HOROVOD_CMAKE=os.path.join(tools, "cmake", "data", "bin", "cmake"),
        HOROVOD_LOCAL_VERSION=recipe.version.partition("+")[2],
        MAKEFLAGS=f"-j{_compilers()}",
    )
    steps.run(
        "compiling Horovod {} with Gloo{} (several minutes, once)".format(
            HOROVOD_VERSION, ", MPI" * recipe.mpi + ", NCCL" * ("cuda" in recipe.inputs)
        ),
        ["env", *("-u" + name for name in unwanted), target.python, "setup.py", "bdist_wheel"],
        env,
        cwd=source,
    )
    dist = os.path.join(source, "dist")
    return os.path.join(dist, os.listdir(dist)[0])


def _fetch(target: Target, work: str, env: Dict[str, str]) -> str:
    """Download through pip, so that the user's index, proxy and certificates apply."""
    archive = os.path.join(cache_directory("sources"), f"horovod-{HOROVOD_VERSION}.tar.gz")
    if not os.path.exists(archive):
        pinned = os.path.join(work, "pinned.txt")
        with open(pinned, "w") as file:
            file.write(f"horovod=={HOROVOD_VERSION} --hash=sha256:{HOROVOD_SHA256}\n")
        options = ["--no-deps", "--no-binary", "horovod", "--no-build-isolation", "-r", pinned]
        folder = os.path.dirname(archive)
        target.pip("fetching Horovod's source", ["download", "-d", folder, *options], env)
    return archive


def unpack(archive: str, work: str) -> str:
    """Check the source archive and unpack it into `work`."""
    with open(archive, "rb") as file:
        digest = hashlib.sha256(file.read()).hexdigest()
    if digest != HOROVOD_SHA256:
        raise LaunchError(
            f"{archive} has SHA-256 {digest}, not that of Horovod {HOROVOD_VERSION}",
            "delete the file and run `hvdlaunch setup` again",
        )
    with tarfile.open(archive) as tar:
        if hasattr(tarfile, "data_filter"):
            tar.extraction_filter = tarfile.data_filter
        tar.extractall(work)
    return os.path.join(work, f"horovod-{HOROVOD_VERSION}")


def _compilers() -> int:
    """Return how many compilers the cores and the memory allow at once."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(cores, memory // _BYTES_PER_COMPILER, 16))

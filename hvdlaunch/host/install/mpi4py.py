"""Build mpi4py against the MPI library that Horovod uses. A ready-made wheel may pick another."""

import glob
import os
import shutil
import tempfile

from hvdlaunch.host.install.recipe import Recipe
from hvdlaunch.host.install.steps import Steps, cache_directory
from hvdlaunch.host.install.target import Target, output_of
from hvdlaunch.shared import owned

_STAMP = "hvdlaunch-build"


def install_mpi4py(recipe: Recipe, target: Target, steps: Steps) -> None:
    key = recipe.key_of("python", "platform", "mpi")
    if "mpi4py" in target.packages and os.path.exists(_stamp(target, key)):
        steps.say(f"keeping mpi4py {target.version_of('mpi4py')}")
        return
    folder = cache_directory("wheels", "mpi4py-" + key)
    pattern = os.path.join(glob.escape(folder), "*.whl")
    if not glob.glob(pattern):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            options = ["--no-binary", "mpi4py", "--no-cache-dir", "--no-deps", "--wheel-dir", work]
            # Thin wrappers gain nothing from an optimiser that takes minutes over them.
            env = {"MPICC": "mpicc", "CFLAGS": os.environ.get("CFLAGS", "") + " -O0 -g0"}
            if not shutil.which((output_of(["mpicc", "-show"]) or "cc").split()[0]):
                env["OMPI_CC"] = os.environ.get("CC", "cc")  # conda's names one that it lacks.
            target.pip("compiling mpi4py", ["wheel", *options, "mpi4py"], env)
            (name,) = os.listdir(work)
            owned.put_in_place(os.path.join(work, name), os.path.join(folder, name), r"[^/]+\.whl")
    target.pip(
        "installing mpi4py", ["install", "--force-reinstall", "--no-deps", glob.glob(pattern)[0]]
    )
    for old in glob.glob(glob.escape(_stamp(target, "")) + "*"):
        owned.remove_file(old, _STAMP + r"-\w*")
    open(_stamp(target, key), "w").close()


def _stamp(target: Target, key: str) -> str:
    return os.path.join(target.packages["mpi4py"]["location"], f"{_STAMP}-{key}")

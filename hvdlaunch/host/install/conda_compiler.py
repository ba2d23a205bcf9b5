"""Get conda-forge's CUDA compiler, without root. PyPI has none for CUDA 12."""

import os
import shutil
import tempfile

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install.steps import Steps, cache_directory, exclusive
from hvdlaunch.host.install.target import Target
from hvdlaunch.shared import owned

_FIRST_ON_CONDA_FORGE = 12
# An old gcc and old headers of glibc, so that what it compiles links with any system's.
_HOST_COMPILER = ("gxx_linux-64 11.*", "sysroot_linux-64 2.28.*")
_RATTLER = """
import asyncio, sys, rattler
async def main(folder, *wanted):
    found = await rattler.solve(
        ["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(found, folder, show_progress=False)
asyncio.run(main(*sys.argv[1:]))
"""


def fetch_compiler(target: Target, steps: Steps, major: int) -> str:
    """Return its home in the cache. The user's own conda comes first, as it knows their mirrors."""
    if major < _FIRST_ON_CONDA_FORGE:
        raise LaunchError(f"conda-forge has no compiler for CUDA {major}")
    home = os.path.join(cache_directory("cuda"), str(major))
    is_arm = os.uname().machine == "aarch64"
    wanted = [f"cuda-nvcc {major}.*"]
    wanted += [each.replace("-64", "-aarch64") if is_arm else each for each in _HOST_COMPILER]
    title = f"fetching the compiler of CUDA {major} from conda-forge (300 MB, once)"
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    with exclusive(home + ".lock", steps):
        if os.path.exists(os.path.join(home, "complete")):
            return home
        owned.remove_folder(home, r"hvdlaunch/cuda/\d+")
        if conda:
            options = ["--yes", "--prefix", home, "--override-channels", "--channel", "conda-forge"]
            steps.run(title, [conda, "create", *options, *wanted])
        else:
            with tempfile.TemporaryDirectory() as tools:
                arguments = ["install", "--target", tools, "py-rattler>=0.20,<1"]
                target.pip("fetching an installer for conda's packages", arguments)
                command = [target.python, "-c", _RATTLER, home, *wanted]
                steps.run(title, command, {"PYTHONPATH": tools, "RATTLER_CACHE_DIR": tools})
        open(os.path.join(home, "complete"), "w").close()
    return home

"""Private folders for sockets. Importing tempfile and shutil would slow the start of every job."""

import contextlib
import os
import re

from hvdlaunch.shared import owned


def scratch_folder() -> str:
    """Create a private folder. Avoid a long TMPDIR, which would make a socket's path too long."""
    base = os.environ.get("TMPDIR", "")
    if not (re.fullmatch(r"/[\w/.-]{1,50}", base) and os.access(base, os.W_OK)):
        base = "/tmp"
    folder = os.path.join(base, "hvdlaunch-" + os.urandom(6).hex())
    os.mkdir(folder, 0o700)
    return folder


def remove_scratch(folder: str) -> None:
    with contextlib.suppress(OSError):
        owned.remove_folder(folder, "hvdlaunch-[0-9a-f]{12}")

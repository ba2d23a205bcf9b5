"""The first Python that runs on a host: find or receive the bundle, then become the agent.

Its source is sent to the host, where nothing of hvdlaunch exists yet. It keeps to syntax that
any Python 3 can parse, so that one that is too old can say so.
"""

import os
import sys


def announce(marker: str, stage: str) -> None:
    os.write(1, ("\n" + marker + " " + stage + "\n").encode())


def cache() -> str:
    """Return a folder that no other user can write to, since we run what is in it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (os.path.join(home, "hvdlaunch"), "/tmp/hvdlaunch-" + str(os.getuid())):
        try:
            os.makedirs(root, 0o700, exist_ok=True)
            if os.stat(root).st_uid == os.lstat(root).st_uid == os.getuid():
                if os.stat(root).st_mode & 0o077:
                    os.chmod(root, 0o700)
                os.makedirs(os.path.join(root, "bundles"), exist_ok=True)
                if os.access(os.path.join(root, "bundles"), os.W_OK):
                    return os.path.join(os.path.abspath(root), "bundles")
        except OSError:
            continue
    sys.exit("neither " + home + " nor /tmp has room for a private folder")


def count_files(folder: str) -> int:
    """A cleaner of old files may have taken some."""
    found = 0
    for _, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found += len(names)
    return found


def receive(folder: str, files: int) -> None:
    import base64
    import json
    import shutil
    import tempfile
    import zlib

    line = b""
    while not line.endswith(b"\n"):
        line += os.read(0, 1 << 16) or sys.exit("the launcher went away")
    partial = tempfile.mkdtemp(dir=os.path.dirname(folder))
    try:
        for name, content in json.loads(zlib.decompress(base64.b64decode(line)).decode()).items():
            path = os.path.join(partial, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(content.encode("latin-1"))
        if os.path.isdir(folder) and count_files(folder) < files:
            shutil.rmtree(folder, ignore_errors=True)
        os.rename(partial, folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        if not os.path.isdir(folder):  # Otherwise a host that shares this disk was quicker.
            sys.exit("cannot write " + folder + ": " + str(error.strerror))


def boot(marker: str, digest: str, files: int, text: bool) -> None:
    if sys.hexversion < 0x03060000:
        sys.exit(sys.executable + " is older than Python 3.6")
    folder = os.path.join(cache(), digest)
    if count_files(folder) < files:
        announce(marker, "send")
        receive(folder, files)
    sys.dont_write_bytecode = False
    sys.path.insert(0, folder)
    import gc

    gc.set_threshold(20000)
    from hvdlaunch.host.agent.main import main

    sys.path.remove(folder)
    announce(marker, "ready")
    main(text)

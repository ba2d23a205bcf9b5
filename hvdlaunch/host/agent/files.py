"""Compare, read and write files for the launcher."""

import base64
import contextlib
import glob
import json
import os
from typing import Dict, Iterator, Optional

from hvdlaunch.errors import HostError
from hvdlaunch.host.agent.boot import count_files
from hvdlaunch.host.system.children import BUNDLE
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.native import from_native, to_native
from hvdlaunch.shared.protocol.questions import (
    CompareFiles,
    HasBundle,
    ListFiles,
    ListSizes,
    MakeFolder,
    ReadFile,
    ReconcileFiles,
    SyncChanges,
    WriteFiles,
)

_PARTIAL = ".hvdlaunch-" + os.urandom(4).hex()  # Another host may be writing to the same disk.


def _path(*parts: str) -> str:
    return os.path.expanduser(to_native(os.path.join(*parts)))


@contextlib.contextmanager
def _as_host_error(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(
            f"cannot {verb} {path}: {error.strerror}", "check the path, or set --workdir"
        ) from None


def make_folder(request: MakeFolder) -> Optional[str]:
    try:
        os.makedirs(_path(request.path), 0o700, exist_ok=True)
    except OSError as error:
        return str(error.strerror)
    return None


def has_bundle(request: HasBundle) -> bool:
    return count_files(BUNDLE) >= request.files


def compare(request: CompareFiles) -> Dict[str, Optional[str]]:
    """Return the files that are missing or different here, with their checksums here."""
    with _as_host_error("create", request.folder):
        os.makedirs(_path(request.folder), exist_ok=True)
    here = {name: checksum(_path(request.folder, name)) for name in request.checksums}
    return {name: digest for name, digest in here.items() if digest != request.checksums[name]}


def reconcile(request: ReconcileFiles) -> SyncChanges:
    """Sort the differing files by the record of what was last sent.

    One that has changed only here is kept. One that has changed on both sides is set aside.
    """
    try:
        with open(_path(request.folder, request.record), encoding="ascii") as file:
            sent = dict(json.load(file)["files"])
    except (OSError, ValueError, KeyError, TypeError):
        sent = {}
    send, kept, set_aside = [], [], []
    for name, here in compare(CompareFiles(request.folder, request.checksums)).items():
        if here and sent.get(name) == request.checksums[name]:
            kept.append(name)
            continue
        send.append(name)
        if here and here != sent.get(name):
            import shutil

            aside = _path(request.folder, request.aside, name)
            with _as_host_error("set aside", name):
                os.makedirs(os.path.dirname(aside), exist_ok=True)
                shutil.copy(_path(request.folder, name), aside + _PARTIAL)
                os.replace(aside + _PARTIAL, aside)
            set_aside.append(name)
    return SyncChanges(send, kept, set_aside)


def write(request: WriteFiles) -> None:
    start = 0
    for piece in request.pieces:
        path = _path(request.folder, piece.path)
        with _as_host_error("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path + _PARTIAL, "wb" if piece.first else "ab") as file:
                os.fchmod(file.fileno(), piece.mode | 0o600)
                start += file.write(request.blob[start : start + piece.size])
            if piece.last:
                os.replace(path + _PARTIAL, path)


def read(request: ReadFile) -> str:
    with _as_host_error("read", request.path), open(_path(request.path), "rb") as file:
        file.seek(request.start)
        return base64.b64encode(file.read(request.size)).decode()


def listing(request: ListFiles) -> Dict[str, Optional[str]]:
    """Return the checksum of every file at or under these paths."""
    roots = [os.path.normpath(_path(request.folder, path)) for path in request.paths]
    paths = [
        os.path.join(folder, name)
        for root in roots
        for folder, _, names in os.walk(root)
        for name in names
    ]
    return {from_native(path): checksum(path) for path in roots + paths if os.path.isfile(path)}


def sizes(request: ListSizes) -> Dict[str, int]:
    """Return the size of each file one folder deep, by relative path."""
    root = _path(request.folder)
    found = {}
    for path in glob.glob(glob.escape(root) + "/*/*"):
        with contextlib.suppress(OSError):
            found[from_native(os.path.relpath(path, root))] = os.path.getsize(path)
    return found

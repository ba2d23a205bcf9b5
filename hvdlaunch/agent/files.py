"""Compare, read and write files for the launcher."""

import base64
import contextlib
import hashlib
import os
from typing import Iterator, List, Optional

from hvdlaunch.errors import HostError
from hvdlaunch.wire import Message, to_native

_PARTIAL = ".hvdlaunch-" + os.urandom(4).hex()  # Another host may be writing to the same disk.


def checksum(path: str) -> Optional[str]:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            for block in iter(lambda: file.read(1 << 20), b""):
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()


def _path(*parts: str) -> str:
    return os.path.expanduser(to_native(os.path.join(*parts)))


@contextlib.contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(
            f"cannot {verb} {path}: {error.strerror}", "check the path, or set --workdir"
        ) from None


def compare(request: Message) -> List[str]:
    """The files that are missing or different here."""
    with _explained("create", request["folder"]):
        os.makedirs(_path(request["folder"]), exist_ok=True)
    files = request["files"].items()
    return [path for path, digest in files if checksum(_path(request["folder"], path)) != digest]


def write(request: Message) -> None:
    start = 0
    for piece in request["pieces"]:
        path = _path(request["folder"], piece["path"])
        with _explained("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path + _PARTIAL, "wb" if piece["first"] else "ab") as file:
                os.fchmod(file.fileno(), piece["mode"] | 0o600)
                start += file.write(request["blob"][start : start + piece["size"]])
            if piece["last"]:
                os.replace(path + _PARTIAL, path)


def read(request: Message) -> str:
    with _explained("read", request["path"]), open(_path(request["path"]), "rb") as file:
        file.seek(request["start"])
        return base64.b64encode(file.read(request["size"])).decode()

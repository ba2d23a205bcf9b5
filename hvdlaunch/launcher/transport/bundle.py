"""The code that travels to every host: the agent, the hook, the runtime and the example."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Callable
from typing import TypeVar

import hvdlaunch

BUNDLED = ("__init__.py", "errors.py", "keras.py", "host", "rank", "shared")
"""All of this must run on Python 3.6."""

_SITECUSTOMIZE = "hvdlaunch/rank/hook/sitecustomize.py"
_Value = TypeVar("_Value")


def _once(compute: Callable[[], _Value]) -> Callable[[], _Value]:
    """Cache a result under a lock, since the threads of all hosts ask for it at the same moment."""
    cached, lock = functools.cache(compute), threading.Lock()

    @functools.wraps(compute)
    def shared() -> _Value:
        with lock:
            return cached()

    return shared


@_once
def files() -> dict[str, bytes]:
    """Return the files by their path in the bundle, which goes on each rank's PYTHONPATH."""
    root = hvdlaunch.__path__[0]
    paths = [entry for entry in BUNDLED if entry.endswith(".py")]
    for entry in BUNDLED:
        for folder, folders, names in os.walk(os.path.join(root, entry)):
            folders[:] = [name for name in folders if name != "__pycache__"]
            paths += [os.path.relpath(os.path.join(folder, name), root) for name in names]
    found = {}
    for path in sorted(paths):
        with open(os.path.join(root, path), "rb") as file:
            found["hvdlaunch/" + path] = file.read()
    found["sitecustomize.py"] = found.pop(_SITECUSTOMIZE)
    return found


@_once
def digest() -> str:
    summed = hashlib.sha256()
    for path, content in files().items():
        summed.update(f"{path}\0{len(content)}\0".encode() + content)
    return summed.hexdigest()[:16]


@_once
def packed() -> bytes:
    """Return the bundle as one line of text, which any link can carry."""
    contents = {path: content.decode("latin-1") for path, content in files().items()}
    return base64.b64encode(zlib.compress(json.dumps(contents).encode())) + b"\n"

"""A requirements file, with the files that it refers to, as `setup` sends it to the hosts."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.spec.files import read_text
from hvdlaunch.launcher.spec.model import JobSpec

_NESTED = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)")
_PIN = re.compile(r"tensorflow(?:[-_][cg]pu)?(?:\[.*\])? *[=~]= *(\d+\.\d+(?:\.\d+)?)", re.I)


def _lines(path: str) -> list[str]:
    lines = read_text(path, "requirements file").splitlines()
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


def _with_nested(path: str) -> list[str]:
    files = [os.path.abspath(path)]
    for file in files:
        for match in filter(None, map(_NESTED.fullmatch, _lines(file))):
            nested = os.path.normpath(os.path.join(os.path.dirname(file), match[1]))
            files += [nested] * (nested not in files and "://" not in match[1])
    return files


def pinned_tensorflow(path: str) -> str | None:
    lines = (line for file in _with_nested(path) for line in _lines(file))
    return next((match[1] for match in map(_PIN.match, lines) if match), None)


def send(spec: JobSpec, path: str) -> str:
    """Return the file's path on the hosts."""
    files, base = _with_nested(path), os.path.dirname(os.path.abspath(path))
    for line in [line for file in files for line in _lines(file)]:
        named = re.sub(r"^(-e|--editable)[ =]*|\[.*\]$", "", line)
        local = os.path.normpath(os.path.join(base, named))
        if named.startswith(".") and os.path.isdir(local):
            raise UsageError(
                f"{path}: `{line}` is a folder on this machine, which the hosts do not have",
                "take the line out, since --sync sends your own code; or list a wheel of it",
            )
        if (
            not os.path.isabs(named)
            and named.endswith((".whl", ".tar.gz"))
            and os.path.isfile(local)
        ):
            files.append(local)
    root = os.path.commonpath([os.path.dirname(file) for file in files])
    digest = hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:16]
    folder = f"~/.cache/hvdlaunch/requirements/{digest}"
    uploads = [transfer.Upload(os.path.relpath(f, root), 0o600, Path(f).read_bytes) for f in files]
    with Cluster() as cluster:
        cluster.connect(spec.hosts, spec.connect_timeout)
        transfer.upload(cluster, {host.name: folder for host in spec.hosts}, uploads)
    return f"{folder}/{uploads[0].path}"

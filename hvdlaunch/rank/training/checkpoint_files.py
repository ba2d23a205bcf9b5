"""Checkpoints on one disk: their names, their format, and writing them atomically."""

import contextlib
import json
import os
import re
import zipfile
import zlib
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from hvdlaunch.rank.training.arrays import pack, unpack

CHECKPOINT_FORMAT = 1
AUTO_CHECKPOINT_FORMAT = 2
"""Under --auto, the optimizers hold the script's rate and count the script's batches."""
_STAGES_KEPT = 10
_NAME = re.compile(r"(\d+)-step-(\d+)-fit-(\d+)-run-([\w-]+)\.npz")


class Name(NamedTuple):
    serial: int
    """Counts up across all runs in a folder, so the highest is the newest."""
    step: int
    stage: int
    """Which of the script's calls to `fit` it is from."""
    run: str

    def __str__(self) -> str:
        return f"{self.serial:06}-step-{self.step}-fit-{self.stage}-run-{self.run}.npz"


class Snapshot(NamedTuple):
    state: Dict[str, Any]
    arrays: Dict[str, Sequence[Any]]

    def encode(self) -> bytes:
        text = json.dumps({"format": CHECKPOINT_FORMAT, **self.state})
        return pack({"state": [np.array(text)], **self.arrays})

    @classmethod
    def decode(cls, data: bytes) -> "Snapshot":
        arrays: Dict[str, Sequence[Any]] = {**unpack(data)}
        return cls(json.loads(str(arrays.pop("state")[0])), arrays)


def listing(folder: str) -> List[Name]:
    try:
        matches = [_NAME.fullmatch(entry) for entry in os.listdir(folder)]
    except OSError:
        return []
    return sorted(
        Name(int(match[1]), int(match[2]), int(match[3]), match[4]) for match in matches if match
    )


def read_valid(folder: str, name: Name) -> Optional[bytes]:
    """Return the file's content, unless it is cut short or fails its checksums."""
    try:
        with open(os.path.join(folder, str(name)), "rb") as file:
            data = file.read()
        Snapshot.decode(data)
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        RuntimeError,
        SyntaxError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        return None
    return data


def write(folder: str, name: Name, data: bytes, writer: int) -> Optional[str]:
    """Return why it failed, if it did."""
    partial = os.path.join(folder, f".partial-{name.run}-{writer}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, os.path.join(folder, str(name)))
    except OSError as error:
        with contextlib.suppress(OSError):
            os.remove(partial)
        return str(error.strerror)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
    return None


def prune(folder: str, run: str, keep: int) -> None:
    """Only a run's own checkpoints are ever deleted. The ends of the latest stages stay too."""
    own = [name for name in listing(folder) if name.run == run]
    ends = list({name.stage: name for name in own}.values())
    for name in set(own).difference(own[-keep:], ends[-_STAGES_KEPT:]):
        with contextlib.suppress(OSError):
            os.remove(os.path.join(folder, str(name)))

"""Turn lists of arrays into bytes, and back."""

import io
from typing import IO, Any, Dict, List, Sequence

import numpy as np


def dump(groups: Dict[str, Sequence[Any]], file: IO[bytes]) -> None:
    """Write lists of arrays as an .npz file, with keys such as `model/0`."""
    np.savez(
        file,
        **{
            f"{name}/{i}": array
            for name, arrays in groups.items()
            for i, array in enumerate(arrays)
        },
    )


def pack(groups: Dict[str, Sequence[Any]]) -> bytes:
    file = io.BytesIO()
    dump(groups, file)
    return file.getvalue()


def unpack(data: bytes) -> Dict[str, List[Any]]:
    groups: Dict[str, List[Any]] = {}
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        for key in archive.files:
            groups.setdefault(key.rpartition("/")[0], []).append(archive[key])
    return groups

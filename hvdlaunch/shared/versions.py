"""Versions, in a form that can be compared."""

import re
from typing import Tuple


def version_tuple(version: str) -> Tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])

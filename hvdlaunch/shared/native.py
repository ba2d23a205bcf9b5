"""Convert between text on the wire and text as this process must pass it to the system.

Python 3.6 in the C locale, as in most containers, would otherwise refuse all but ASCII.
"""

import os
from typing import Dict, Mapping


def to_native(text: str) -> str:
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def to_native_env(env: Mapping[str, str]) -> Dict[str, str]:
    return {to_native(name): to_native(value) for name, value in env.items()}


def from_native(text: str) -> str:
    return os.fsencode(text).decode("utf-8", "surrogateescape")

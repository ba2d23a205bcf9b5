"""The agent's part of the `--debug` log. Never pass it a variable's value or a file's content."""

import time
from typing import Callable, List

from hvdlaunch.shared.protocol.notices import DebugLine

listeners: List[Callable[[DebugLine], None]] = []


def note(text: str) -> None:
    for listener in listeners:
        listener(DebugLine(time.time(), text))

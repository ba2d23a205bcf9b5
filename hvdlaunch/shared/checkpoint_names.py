"""What a checkpoint's file name says, which the launcher reads too."""

import os
import re
from typing import NamedTuple, Optional

AUTO_FOLDER = "auto-checkpoints"
"""Where --auto saves, inside the run's folder."""
NAME_PATTERN = r"(\d+)-step-(\d+)-fit-(\d+)-run-([\w-]+)\.npz"
_NAME = re.compile(NAME_PATTERN)


class Name(NamedTuple):
    serial: int
    """Counts up across all runs in a folder, so the highest is the newest."""
    step: int
    stage: int
    """Which of the script's calls to `fit` it is from."""
    run: str

    def __str__(self) -> str:
        return f"{self.serial:06}-step-{self.step}-fit-{self.stage}-run-{self.run}.npz"


def name_of(path: str) -> Optional[Name]:
    match = _NAME.fullmatch(os.path.basename(path))
    return Name(int(match[1]), int(match[2]), int(match[3]), match[4]) if match else None

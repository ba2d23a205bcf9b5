"""Read the files of a trainer that has a preset: on a host, or here for an offline plan."""

import csv
import os
from typing import Optional

from hvdlaunch.shared.native import from_native, to_native
from hvdlaunch.shared.protocol.facts import TrainerFacts
from hvdlaunch.shared.protocol.questions import InspectTrainer

_TEXT_BYTES = 1 << 20
_SAMPLE_DATABASE = b"SAMPLEDB"  # DeepSpeech's


def inspect(question: InspectTrainer) -> TrainerFacts:
    return TrainerFacts(
        texts={path: _text(_native(path)) for path in question.texts},
        rows={path: _rows(_native(path)) for path in question.rows},
        home=from_native(os.path.expanduser("~")),
    )


def _native(path: str) -> str:
    return os.path.expanduser(to_native(path))


def _text(path: str) -> Optional[str]:
    try:
        with open(path, "rb") as file:
            return file.read(_TEXT_BYTES).decode("utf-8", "replace")
    except OSError:
        return None


def _rows(path: str) -> Optional[int]:
    """Count the rows as the trainer will, which is stricter than our own reader."""
    try:
        with open(path, "rb") as file:
            if file.read(len(_SAMPLE_DATABASE)) == _SAMPLE_DATABASE:
                # Two chunks, each after its length. The second begins with its count.
                file.seek(int.from_bytes(file.read(8), "big") + 8, os.SEEK_CUR)
                return int.from_bytes(file.read(8), "big")
        with open(path, encoding="utf-8", errors="replace") as text:
            return max(0, sum(map(bool, csv.reader(text))) - 1)
    except (OSError, OverflowError, ValueError, csv.Error):
        return None

"""How gradients are to travel, as `--compression` and `distribute` name it."""

import re
from typing import NamedTuple, Optional

FORMS = "none|fp16|lowrank[:R]"
PATTERN = r"none|fp16|lowrank(:[1-9][0-9]{0,3})?"
FIX = "use none, fp16, lowrank, or lowrank:R with a whole number such as 8"
_USUAL_RANK = 4


class Compression(NamedTuple):
    kind: str
    rank: int


def parse(text: str) -> Optional[Compression]:
    """Return None if the text names no compression."""
    if not re.fullmatch(PATTERN, text):
        return None
    kind, _, rank = text.partition(":")
    return Compression(kind, int(rank or _USUAL_RANK))

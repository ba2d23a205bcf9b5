"""What the launcher has told this rank, in HVDLAUNCH_ variables."""

import os
from typing import Any, FrozenSet


def setting(name: str, default: Any = None, kind: Any = str) -> Any:
    text = os.environ.get("HVDLAUNCH_" + name.upper())
    return kind(text) if text else default


def given() -> FrozenSet[str]:
    """Return the options that the user set, which win over the script's own choices."""
    return frozenset(setting("given", "").split(","))

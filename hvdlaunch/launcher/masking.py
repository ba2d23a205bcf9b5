"""Keep secrets out of what is stored or shown about a run."""

from __future__ import annotations

import re
import sys
from typing import Any

from hvdlaunch.launcher.plan.environment import looks_secret
from hvdlaunch.shared.titles import set_title

MASK = "***"
_ASSIGNMENT = re.compile(r"""([\w-]+)=("[^"]*"|'[^']*'|\S+)""")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]+:)[^/@\s]+@")


def _secret(name: str) -> bool:
    return looks_secret(name.lstrip("-").replace("-", "_"))


def masked(value: Any) -> Any:
    """Mask the values of variables and flags whose names look secret, and passwords in URLs."""
    if isinstance(value, dict):
        return {
            key: MASK if key.isupper() and _secret(key) else masked(each)
            for key, each in value.items()
        }
    if isinstance(value, (list, tuple)):
        flags = [
            isinstance(each, str) and each[:1] == "-" and "=" not in each and _secret(each)
            for each in value
        ]
        return [
            MASK if hidden else masked(each)
            for hidden, each in zip([False, *flags], value, strict=False)
        ]
    if isinstance(value, str) and ("=" in value or "@" in value):
        value = _ASSIGNMENT.sub(
            lambda match: f"{match[1]}={MASK}" if _secret(match[1]) else match[0], value
        )
        return _URL_PASSWORD.sub(rf"\1{MASK}@", value)
    return value


def hide_secret_arguments() -> None:
    """Mask secrets in this process's own command line, which `ps` shows to every user."""
    if (hidden := masked(sys.orig_argv)) != sys.orig_argv:
        set_title(hidden)

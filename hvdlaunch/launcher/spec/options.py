"""How an option is declared: once, as a field, from which its flag and its spec key follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from hvdlaunch.launcher.spec.values import Value


class Option(NamedTuple):
    read: Callable[[Value], Any]
    metavar: str | None
    """None for a switch."""
    help: str
    flags: tuple[str, ...] | None = None
    """The flags. None means the key with dashes, and empty means that there is no flag."""
    repeatable: bool = False
    """Several flags add up, and they add to the spec's entries instead of replacing them."""
    hidden: bool = False
    """It exists for users of other launchers, and --help leaves it out."""


def option(
    read: Callable[[Value], Any],
    metavar: str | None,
    help: str,
    *,
    default: Any = None,
    flags: tuple[str, ...] | None = None,
    repeatable: bool = False,
    hidden: bool = False,
) -> Any:
    metadata = {"option": Option(read, metavar, help, flags, repeatable, hidden)}
    if repeatable:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def options_of(cls: type) -> dict[str, Option]:
    """Return the options among a dataclass's fields, by spec key, each with its flags filled in."""
    found = {}
    for field in dataclasses.fields(cls):
        if declared := field.metadata.get("option"):
            flags = ("--" + field.name.replace("_", "-"),)
            found[field.name] = (
                declared._replace(flags=flags) if declared.flags is None else declared
            )
    return found


def read_layers(options: dict[str, Option], *layers: dict[str, Value]) -> dict[str, Any]:
    """Read these options from each layer in turn. A later layer wins."""
    settings: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if key in options:
                setting = options[key].read(value)
                if options[key].repeatable:
                    setting = {**settings.get(key, {}), **setting}
                settings[key] = setting
    return settings

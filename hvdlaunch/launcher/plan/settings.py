"""A trainer's own settings, from its command line, its YAML files and its preset's defaults."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.plan.commands import config_files, script_of
from hvdlaunch.launcher.spec.arguments import span_of, values_of
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.launcher.spec.presets import Preset
from hvdlaunch.launcher.spec.values import Value

_Number = TypeVar("_Number", int, float)
# TensorFlow keeps the name of a folder's latest checkpoint in this file.
_MARKER = "checkpoint"


class Settings:
    def __init__(self, spec: JobSpec, preset: Preset, texts: Mapping[str, str | None]) -> None:
        """`texts` has the files that have been read so far."""
        self._argv, self._preset = spec.command, preset
        self._documents = [_parsed(path, texts.get(path)) for path in self.config_files]

    @property
    def config_files(self) -> list[str]:
        flag = self._preset.config_files
        return config_files(self._argv, flag) if flag else []

    @property
    def required_files(self) -> list[tuple[str, dict[str, Any]]]:
        folder = posixpath.dirname(script_of(self._argv) or "")
        rules = self._preset.requires
        return [(posixpath.join(folder, path), rule) for rule in rules for path in rule["files"]]

    @property
    def row_files(self) -> list[str]:
        return list(filter(None, (self.get(self._preset.rows) or "").split(",")))

    @property
    def checkpoints(self) -> str | None:
        folder = next(filter(None, map(self.get, self._preset.checkpoints)), None)
        return folder and posixpath.join(self.get(self._preset.checkpoints_under) or "", folder)

    @property
    def marker(self) -> str | None:
        return self.checkpoints and posixpath.join(self.checkpoints, _MARKER)

    def stated(self, name: str) -> str | None:
        """Return what the user wrote. A switch is "true", and YAML's null is empty."""
        if name.startswith("-"):
            arguments = values_of(self._argv, name)
            return None if arguments is None else arguments[0] if arguments else "true"
        for node in reversed(self._documents):
            try:
                for key in name.split("."):
                    node = node[key]
            except (KeyError, TypeError):
                continue
            return "" if node is None else str(node)
        return None

    def is_on(self, name: str) -> bool:
        """Return whether a switch is on. It is still on if the next argument is `false`."""
        if name.startswith("-"):
            span = span_of(self._argv, name)
            written = span and (self._argv[span.start].partition("=")[2] or "true")
        else:
            written = self.stated(name)
        return str(written or "false").lower() not in ("false", "0")

    def has_unknown_defaults(self, name: str | None) -> bool:
        """Return whether the trainer may give this setting a value that the preset lacks."""
        flag, entries = self._preset.more_defaults, self._preset.defaults
        listed = any(
            each.get("when") and all(map(self._holds, each["when"].items())) for each in entries
        )
        return bool(name and flag and self.is_on(flag) and self.stated(name) is None and not listed)

    def get(self, name: str | None) -> str | None:
        if name is None:
            return None
        if (stated := self.stated(name)) is not None:
            return stated
        for entry in self._preset.defaults:
            if name in entry["values"] and all(map(self._holds, entry.get("when", {}).items())):
                return str(entry["values"][name])
        return None

    def number(self, name: str | None, read: Callable[[Value], _Number]) -> _Number | None:
        """Return a setting as a number, or None if it is missing or is our placeholder."""
        text = self.get(name)
        return read(Value(text, str(name))) if text and "{" not in text else None

    def _holds(self, condition: tuple[str, str]) -> bool:
        name, pattern = condition
        stated = self.stated(name)
        return stated is not None and (pattern == "true" or bool(re.fullmatch(pattern, stated)))


def _parsed(path: str, text: str | None) -> Any:
    if not text:
        return None
    import yaml

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {error}", "correct it") from None

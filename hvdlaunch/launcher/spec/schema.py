"""The spec as a JSON Schema, made from the options' declarations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hvdlaunch.launcher.spec.load import SPEC_KEYS
from hvdlaunch.launcher.spec.model import HOST_OPTIONS, JOB_OPTIONS, SOURCE_OPTIONS, SPEC_FORMAT
from hvdlaunch.launcher.spec.options import Option
from hvdlaunch.launcher.spec.values import shape_of


def _properties(options: Mapping[str, Option]) -> dict[str, Any]:
    return {key: {"description": each.help, **shape_of(each.read)} for key, each in options.items()}


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    """Return an object schema that allows only these keys, also spelt with dashes."""
    dashed = {key.replace("_", "-"): each for key, each in properties.items()}
    return {"type": "object", "properties": dashed | properties, "additionalProperties": False}


def schema() -> dict[str, Any]:
    settings = _properties(HOST_OPTIONS)
    ranks = {"description": "How many ranks it runs.", "type": "integer", "minimum": 1}
    name = {"description": "[user@]host[:ranks], or a range.", "type": ["string", "number"]}
    described = _closed({"name": name, "ranks": ranks, "slots": ranks, **settings})
    counted = {"type": "object", "maxProperties": 1, "additionalProperties": ranks}
    host = {"anyOf": [name, described | {"required": ["name"]}, counted]}
    properties = _properties(SOURCE_OPTIONS | JOB_OPTIONS) | settings
    properties["hosts"]["anyOf"] = [host, {"type": "array", "items": host}]
    properties["defaults"] = {"description": "Settings for every host.", **_closed(settings)}
    properties["version"] = {"description": "The spec's format.", "const": SPEC_FORMAT}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hvdlaunch spec",
        **_closed({key: properties[key] for key in sorted(SPEC_KEYS)}),
        "patternProperties": {"^x-": {"description": "Ignored, so that it can hold anchors."}},
    }

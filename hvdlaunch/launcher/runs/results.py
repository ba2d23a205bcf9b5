"""The record of what a run has written on each host, and of which of it has a safe copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from hvdlaunch.launcher.runs import stored
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.shared.protocol.questions import Result

ByHost = dict[str, dict[str, Result]]
_FILE = {"host": str, "path": str, "size": int, "stamp": str, "is_kept": bool}
_SHAPE = {"format": int, "run": str, "script": str, "files": [_FILE]}


def _stored(paths: RunPaths) -> dict[str, Any] | None:
    content = stored.read_json(paths.results, _SHAPE)
    return content if content and content["format"] == 1 else None


def read(paths: RunPaths, run_id: str | None = None, script: str | None = None) -> ByHost | None:
    """Return None if there is no record, or if it is of another run or another script."""
    content = _stored(paths)
    if not content or run_id not in (None, content["run"]):
        return None
    if script not in (None, content["script"]):
        return None
    results: ByHost = {}
    for each in content["files"]:
        own = results.setdefault(each["host"], {})
        own[each["path"]] = Result(each["size"], each["stamp"], each["is_kept"])
    return results


def add(paths: RunPaths, run_id: str, script: str, new: Mapping[str, Mapping[str, Result]]) -> None:
    """What an earlier start of the run wrote stays, unless this one has written it again."""
    results = read(paths, run_id) or {}
    rewritten = {path for own in new.values() for path in own}
    old = [each for each in _flat(results) if each["path"] not in rewritten]
    content = {"format": 1, "run": run_id, "script": script, "files": [*old, *_flat(new)]}
    with contextlib.suppress(OSError):
        stored.save(paths.results, stored.encode(content))


def _flat(results: Mapping[str, Mapping[str, Result]]) -> Iterator[dict[str, Any]]:
    for host, own in results.items():
        yield from ({"host": host, "path": path, **vars(each)} for path, each in own.items())

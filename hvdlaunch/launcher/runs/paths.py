"""Where each file of a run is. No other module spells these names."""

from __future__ import annotations

import os
import re
from typing import Literal

RUNS = os.path.join(".hvdlaunch", "runs")
Request = Literal["stop", "dump"]

_OWN = re.compile(r"shards|control|hosts|lock|run\.json|debug\.log|attempt-\d+")
_REPLACED = re.compile(r"control/(live|stacks)")
_APPENDED = re.compile(r"attempt-\d+/(plan\.json|events\.jsonl)")
_RANK_LOG = re.compile(r"attempt-\d+/rank-\d+\.log")


def state_folder() -> str:
    """Return the folder for what belongs to this user rather than to one run."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "hvdlaunch")


def registry() -> str:
    """Return the folder of links to this user's runs."""
    return os.path.join(state_folder(), "runs")


class RunPaths:
    """The paths in one run directory, here or on a host. With no `root` they are relative."""

    def __init__(self, root: str = "") -> None:
        self.root = root
        self.record = self._join("run.json")
        self.lock = self._join("lock")
        self.head_pointer = self._join("head.json")
        """It exists if the launcher is on a head. The rest of the folder is then a copy."""
        self.launcher_log = self._join("launcher.log")
        self.debug_log = self._join("debug.log")
        self.control = self._join("control")
        self.live = self._join("control", "live")
        self.stacks = self._join("control", "stacks")
        self.preset_config = self._join("shards", "preset.yml")
        self.disk_mark = self._join("shards", "mark")

    def _join(self, *names: str) -> str:
        return os.path.join(self.root, *names)

    def request(self, what: Request) -> str:
        return os.path.join(self.control, what)

    def attempt(self, number: int) -> str:
        return self._join(f"attempt-{number}")

    def plan(self, attempt: int) -> str:
        return os.path.join(self.attempt(attempt), "plan.json")

    def events(self, attempt: int) -> str:
        return os.path.join(self.attempt(attempt), "events.jsonl")

    def rank_log(self, attempt: int, rank: int) -> str:
        return os.path.join(self.attempt(attempt), f"rank-{rank}.log")

    def shard_folder(self, name: str, rank: int) -> str:
        return self._join("shards", name, f"rank-{rank}")

    def shard(self, name: str, rank: int, source: str) -> str:
        """A shard is named as its source is. A pattern keeps all from its first wildcard on."""
        parts = os.path.normpath(source).split("/")
        first = next((n for n, part in enumerate(parts) if set(part) & set("*?")), -1)
        tail = "/".join(parts[first:])
        return os.path.join(self.shard_folder(name, rank), tail if tail.strip(".") else "files")

    def fetched_from(self, host: str) -> str:
        return self._join("hosts", host)

    @staticmethod
    def is_own(relative: str) -> bool:
        """Tell hvdlaunch's own files from those that the job wrote into the folder."""
        return bool(_OWN.fullmatch(relative.partition("/")[0]))

    @staticmethod
    def is_replaced(relative: str) -> bool:
        """Tell whether a live launcher rewrites this file as a whole."""
        return bool(_REPLACED.fullmatch(relative))

    @staticmethod
    def only_grows(relative: str, with_logs: bool) -> bool:
        return bool(_APPENDED.fullmatch(relative) or (with_logs and _RANK_LOG.fullmatch(relative)))

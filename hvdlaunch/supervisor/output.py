"""Where the ranks' output goes: to the console, to a log for each rank, and into a short memory."""

from __future__ import annotations

import os

from hvdlaunch.plan.model import LaunchPlan
from hvdlaunch.supervisor.console import Console, readable
from hvdlaunch.text import count
from hvdlaunch.wire import Message

_TAIL_BYTES = 4096


def log_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"rank-{rank}.log")


class RankOutput:
    """Called on the thread that reads a host's pipe, so a flood never queues behind control."""

    def __init__(self, plan: LaunchPlan, folder: str | None, console: Console | None) -> None:
        self._console = console
        self._folder = folder
        self._prefixes = [f"[{rank.host}:{rank.rank}] ".encode() for rank in plan.ranks]
        self._tails = [b""] * plan.size
        self._complained = False
        for rank in plan.ranks:
            self._log(rank.rank, b"")

    def __call__(self, message: Message) -> None:
        rank = message["rank"]
        if message["type"] == "dropped":
            notice = f"{count(message['lines'], 'line')} of rank {rank}'s output were dropped"
            self._warn(notice + ": it prints faster than the connection carries")
            self._log(rank, f"[hvdlaunch: {notice}]\n".encode())
            return
        lines = message["blob"]
        self._log(rank, lines)
        if self._console:
            self._console.rank_output(self._prefixes[rank], message["stream"], lines)
        if message["stream"] == 2:
            self._tails[rank] = (self._tails[rank] + lines[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def last_words(self, rank: int) -> str:
        """The end of the rank's standard error."""
        return readable(self._tails[rank]).decode()

    def _warn(self, words: str) -> None:
        if self._console:
            self._console.warn(words)

    def _log(self, rank: int, lines: bytes) -> None:
        if self._folder is None:
            return
        # Opened each time, since thousands of ranks would otherwise use up our descriptors.
        try:
            with open(log_path(self._folder, rank), "ab") as file:
                file.write(lines)
        except OSError as error:
            if not self._complained:
                self._complained = True
                self._warn(f"cannot write logs in {self._folder}: {error.strerror}")

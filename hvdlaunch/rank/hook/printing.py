"""Messages to the user, which only rank 0 prints."""

import sys

from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state


def say(text: str) -> None:
    _print("hvdlaunch: " + text)


def warn(text: str) -> None:
    _print("warning: " + text)


def _print(line: str) -> None:
    if (state.job.rank if state.job else setting("rank", 0, int)) == 0:
        print(line, file=sys.stderr, flush=True)

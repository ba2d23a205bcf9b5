"""Messages to the user, which only rank 0 prints."""

import sys

from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state


def say(text: str) -> None:
    _print("hvdlaunch: " + text)


def warn(text: str) -> None:
    _print("warning: " + text)


def _is_news(text: str) -> bool:
    """Tell whether this is asked for the first time. A script may call `fit` in a loop."""
    is_new = text not in state.said
    state.said.add(text)
    return is_new


def say_once(text: str) -> None:
    if _is_news(text):
        say(text)


def warn_once(text: str) -> None:
    if _is_news(text):
        warn(text)


def _print(line: str) -> None:
    if (state.job.rank if state.job else setting("rank", 0, int)) == 0:
        print(line, file=sys.stderr, flush=True)

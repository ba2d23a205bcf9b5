"""What `breakpoint()` does in a rank that has no terminal."""

import sys

from hvdlaunch.errors import UsageError
from hvdlaunch.rank.hook import watchdog
from hvdlaunch.rank.hook.settings import setting


def refuse(*arguments: object, **keywords: object) -> None:
    caller = sys._getframe(1)
    watchdog.stop(
        UsageError(
            f"breakpoint() at {caller.f_code.co_filename}, line {caller.f_lineno} has no terminal",
            f"add --debug-rank {setting('rank')} to give it this one",
        )
    )

"""The errors that users see, and the exit statuses that go with them."""

from typing import Iterable, Optional, Type, TypeVar

EXIT_USAGE = 2
EXIT_UNAVAILABLE = 69
EXIT_DRAINED = 75
EXIT_HUNG = 124
EXIT_INTERRUPTED = 130
EXIT_TERMINATED = 143

_Error = TypeVar("_Error", bound="LaunchError")


class LaunchError(Exception):
    """A failure with a known cause: shown as a message and a fix, never as a traceback."""

    status = 1

    def __init__(self, message: str, fix: Optional[str] = None) -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return self.message + ("\n  fix: " + self.fix if self.fix else "")

    @classmethod
    def combining(cls: Type[_Error], errors: Iterable["LaunchError"]) -> _Error:
        """Return one error that reports all of these at once."""
        *others, last = errors
        return cls("\nerror: ".join([*map(str, others), last.message]), last.fix)


class UsageError(LaunchError):
    """Bad options, spec or input file."""

    status = EXIT_USAGE


class HostError(LaunchError):
    """A host is unreachable or lost, or a check failed."""

    status = EXIT_UNAVAILABLE

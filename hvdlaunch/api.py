"""`hvdlaunch.launch`: `hvdlaunch train` as a function."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hvdlaunch.errors import EXIT_INTERRUPTED, LaunchError, UsageError
from hvdlaunch.launcher.attempt.events import Outcome
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.job.calling import Call, RankTraceback
from hvdlaunch.launcher.job.train import train
from hvdlaunch.launcher.schedulers.slurm.allocation import allocated_nodes
from hvdlaunch.launcher.spec import values
from hvdlaunch.launcher.spec.load import load_spec
from hvdlaunch.launcher.spec.model import HOST_OPTIONS, JOB_OPTIONS, SOURCE_OPTIONS
from hvdlaunch.launcher.spec.values import Value


class JobFailed(LaunchError):
    """A job started and failed. Its `outcome` has the status, the report and the rank to blame."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.report, outcome.fix)
        self.outcome = outcome
        self.status = outcome.status


class _Finished(Outcome):
    results: list[Any]
    """What a function has returned, by rank."""


def launch(
    command: str | Sequence[Any] | Callable[..., Any] | None = None, **options: Any
) -> Outcome:
    """Run a job and wait for it. `options` are the spec's keys, as in `hosts="a:2,b:2", lr=1e-4`.

    Returns if it succeeded or was stopped. Raises JobFailed if it failed, and another LaunchError
    if it could not start.

    A function is called on every rank, with the options `args` and `kwargs`, and the outcome's
    `results` lists what it has returned. If it raises, the JobFailed is of that type too.
    """
    call = None
    if callable(command):
        call = Call(command, options.pop("args", ()), options.pop("kwargs", {}))
        command = call.command
    if "np" in options:
        options["ranks"] = options.pop("np")
    given = {key: _value(each, key) for key, each in {"command": command, **options}.items()}
    flags = values.mapping(Value(given, "launch()"), {*SOURCE_OPTIONS, *JOB_OPTIONS, *HOST_OPTIONS})
    if flags.keys() & {"detach", "head"}:
        raise UsageError(
            "launch() cannot detach", "call it on a thread, or run `hvdlaunch train --detach`"
        )
    spec = load_spec(flags, (), functools.partial(allocated_nodes, os.environ))
    console = Console()
    try:
        outcome = _Finished(*train(spec, console, call=call))
    finally:
        console.flush()
    outcome.results = call.load_results() if call else []
    if outcome.state == "failed":
        error = call.error if call else None
        raise _failure(outcome, error) from error
    if call and outcome.status == EXIT_INTERRUPTED:
        raise KeyboardInterrupt  # so that a notebook does not go on to its next cell
    return outcome


def _failure(outcome: Outcome, error: BaseException | None) -> BaseException:
    """Return an error that the handlers for JobFailed and for the rank's exception both catch."""
    failed = JobFailed(outcome)
    if error and not isinstance(error, (RankTraceback, LaunchError)):
        with contextlib.suppress(TypeError):
            fields = {**vars(failed), "__module__": type(error).__module__}
            kind: Any = type(type(error).__name__, (JobFailed, type(error)), fields)
            both: BaseException = type(error).__new__(kind)
            vars(both).update(vars(error))
            both.args = error.args
            for field in ("errno", "strerror", "filename") * isinstance(error, OSError):
                setattr(both, field, getattr(error, field))
            return both
    return failed


def _value(content: Any, origin: str) -> Value:
    if isinstance(content, Mapping):
        return Value({str(key): _value(each, origin) for key, each in content.items()}, origin)
    if isinstance(content, (list, tuple, range)):
        return Value([_value(each, origin) for each in content], origin)
    return Value(None if content is None else str(content), origin)

"""Give a command the flags that the spec declares."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from hvdlaunch.errors import UsageError
from hvdlaunch.slurm.allocation import allocated_nodes
from hvdlaunch.spec.load import load_spec
from hvdlaunch.spec.model import HOST_OPTIONS, JOB_OPTIONS, SOURCE_OPTIONS, JobSpec
from hvdlaunch.spec.options import Option
from hvdlaunch.spec.values import Value

ALL_OPTIONS = {**SOURCE_OPTIONS, **JOB_OPTIONS, **HOST_OPTIONS}
PLACE_OPTIONS = {
    **SOURCE_OPTIONS,
    **HOST_OPTIONS,
    "connect_timeout": JOB_OPTIONS["connect_timeout"],
}
ENDS_AT_THE_COMMAND = {"allow_interspersed_args": False}
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(JobSpec)}


def with_flags(options: Mapping[str, Option]) -> Callable[[click.Command], click.Command]:
    def add(command: click.Command) -> click.Command:
        command.params += [_flag(key, option) for key, option in options.items() if option.flags]
        return command

    return add


def _flag(key: str, option: Option) -> click.Option:
    words = option.help
    default = _DEFAULTS.get(key)
    if default and isinstance(default, (str, float, int)):
        words += f" [default: {str(default).removesuffix('.0')}]"
    names = [*(option.flags or ()), key]
    if option.metavar is None:
        return click.Option(names, is_flag=True, help=words)
    return click.Option(names, metavar=option.metavar, multiple=True, help=words)


def given(
    parsed: Mapping[str, Any], options: Mapping[str, Option] = ALL_OPTIONS
) -> dict[str, Value]:
    """The flags that were used, as the values that a spec would hold."""
    found = {}
    for key, texts in parsed.items():
        if not texts:
            continue
        flag = (options[key].flags or ())[0]
        if texts is True:
            found[key] = Value("true", flag)
        elif options[key].repeatable or key == "hosts":
            found[key] = Value([Value(text, flag) for text in texts], flag)
        elif len(set(texts)) > 1:
            raise UsageError(f"{flag} is given as both {texts[0]!r} and {texts[-1]!r}", "keep one")
        else:
            found[key] = Value(texts[0], flag)
    return found


def spec_from(parsed: Mapping[str, Any], command: Sequence[str]) -> JobSpec:
    """The job that these flags ask for, here and now: inside a Slurm job, on its nodes."""
    return load_spec(given(parsed), command, functools.partial(allocated_nodes, os.environ))

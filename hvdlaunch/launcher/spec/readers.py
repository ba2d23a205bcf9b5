"""Readers for the options that have a syntax of their own."""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher import ranges
from hvdlaunch.launcher.spec.values import (
    Value,
    assignments,
    items,
    mapping,
    matching,
    positive,
    shaped,
    switch,
    text,
    word,
)

_LONGEST_LINE = 100_000
user = matching(r"\w[\w.@\\$-]{0,255}", "a user name", "use letters, digits, `.`, `_` and `-`")
interface = matching(
    r"[\w.:-]{1,15}(,[\w.:-]{1,15})*",
    "an interface's name",
    "name it as `ip address` lists it on the host",
)
run_name = matching(
    r"\w[\w.+=,@-]{0,99}", "a name for a run", "use up to 100 letters, digits, `.`, `_` and `-`"
)
_variable = matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "write NAME or NAME=VALUE")
_flag = matching(r"--?\w[\w.-]*", "a flag", "write entries such as `--load: last`")
_data_name = matching(
    r"[A-Za-z][A-Za-z0-9_]{0,63}",
    "a name for data",
    "write NAME=PATH with letters, digits and `_` in the name, as in train=train.csv",
)


class DataSource(NamedTuple):
    path: str
    format: dict[str, bool]


class GpuChoice(NamedTuple):
    indices: tuple[int, ...] | None = None
    """As nvidia-smi numbers them."""
    number: int | None = None
    free: bool = False


@shaped(type=["string", "integer", "array"])
def gpus(value: Value) -> GpuChoice:
    written = ",".join(text(item).strip() for item in items(value))
    if written.lower() in ("free", "all"):
        return GpuChoice(free=written.lower() == "free")
    bare = isinstance(value.content, str) and written.isdigit()
    try:
        indices = tuple(map(int, ranges.numbers(written.strip("[]").removesuffix(","))))
    except UsageError:
        raise value.error(
            f"{written[:100]!r} is not a choice of GPUs",
            "write a list such as 0,2 or 4-7, a count such as 2, or `free`",
        ) from None
    if bare and not indices[0]:
        raise value.error(
            "a bare number is a count of GPUs, and it is 0",
            "for the GPU numbered 0 write `0,`; for no GPU, use --device cpu",
        )
    if len(set(indices)) < len(indices):
        raise value.error(f"a GPU is listed twice in {written}", "each rank needs its own GPU")
    return GpuChoice(number=indices[0]) if bare else GpuChoice(indices)


@shaped(type=["string", "array"])
def command(value: Value) -> tuple[str, ...]:
    """Read a list of arguments, or one line that is split as a shell would split it."""
    if isinstance(value.content, list):
        return tuple(text(item) for item in value.content)
    if len(text(value)) > _LONGEST_LINE:  # which would also take shlex minutes
        raise value.error("the line is too long", "write it as a list of arguments")
    try:
        return tuple(shlex.split(text(value)))
    except ValueError as error:
        raise value.error(f"cannot split the command: {error}", "check its quotes") from None


@shaped(type=["object", "array", "string"])
def variables(value: Value) -> dict[str, str]:
    found = {}
    for written, setting in assignments(value):
        name = _variable(written)
        if setting is None and name not in os.environ:
            raise written.error(
                f"{name} is not set here, so it cannot be forwarded",
                f"export it, or give it a value: {name}=VALUE",
            )
        found[name] = os.environ[name] if setting is None else text(setting)
    return found


@shaped(type=["object", "array", "string"])
def manifests(value: Value) -> dict[str, DataSource]:
    found: dict[str, DataSource] = {}
    for written, path in assignments(value):
        if path is None:
            raise written.error(
                f"{text(written)!r} is not NAME=PATH", "write it as in train=train.csv"
            )
        name = _data_name(written)
        if name in found:
            raise written.error(f"`{name}` is given twice", "give each manifest its own name")
        found[name] = _data_source(path)
    return found


def _data_source(value: Value) -> DataSource:
    """Read `PATH,header=no`, or `{path: PATH, header: no}`."""
    if not isinstance(value.content, dict):
        path, *stated = re.split(r", ?(?=[A-Za-z_-]+=\w*(?:,|$))", word(value))
        pairs = [("path", path), *(each.split("=", 1) for each in stated)]
        value = Value({key: Value(each, value.origin) for key, each in pairs}, value.origin)
    settings = mapping(value, ("path", "header", "rewrite_paths"))
    if "path" not in settings:
        raise value.error("this data has no `path`", "write it as in {path: a.csv, header: no}")
    path = word(settings.pop("path"))
    return DataSource(path, {key: switch(each) for key, each in settings.items()})


@shaped(type=["string", "array"])
def names(value: Value) -> dict[str, bool]:
    return {name.strip(): True for item in items(value) for name in word(item).split(",")}


@shaped(type="object")
def sbatch_options(value: Value) -> dict[str, str | None]:
    """Read sbatch options: `nodes: 2` is --nodes=2, and `exclusive: true` is --exclusive."""
    written = {"--" + key.replace("_", "-"): text(item) for key, item in mapping(value).items()}
    return {
        flag: None if each == "true" else each for flag, each in written.items() if each != "false"
    }


@shaped(type=["string", "array"])
def shell_line(value: Value) -> str:
    """Read a line for the shell, or a list of arguments, which are then quoted."""
    return shlex.join(command(value)) if isinstance(value.content, list) else word(value).strip()


@shaped(type=["string", "array"])
def seconds_range(value: Value) -> tuple[float, float]:
    words = " ".join(map(text, items(value))).replace(",", " ").split()
    seconds = [positive(Value(each, value.origin)) for each in words]
    if len(seconds) != 2 or seconds[0] > seconds[1]:
        raise value.error("this is not a range of seconds", "write the least and the most: 10,600")
    return seconds[0], seconds[1]


@shaped(type="object")
def changed_flags(value: Value) -> dict[str, str | None]:
    """Read each flag's new value. `true` adds a switch, and `false` removes the flag."""
    special = {"true": "", "false": None}
    changes = {_flag(Value(flag, each.origin)): text(each) for flag, each in mapping(value).items()}
    return {flag: special.get(each, each) for flag, each in changes.items()}

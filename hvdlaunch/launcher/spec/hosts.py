"""Read lists of hosts: from `--hosts`, from a spec's `hosts`, or from a hostfile."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher import ranges
from hvdlaunch.launcher.spec import values
from hvdlaunch.launcher.spec.files import read_text
from hvdlaunch.launcher.spec.model import HOST_OPTIONS, MAX_RANKS, MAX_RANKS_PER_HOST
from hvdlaunch.launcher.spec.values import Value
from hvdlaunch.shared.text import suggestion

_HOST = re.compile(
    r"(?:(?P<user>.+)@)?(?P<name>\[[0-9a-fA-F]*:[0-9a-fA-F:.]*\]|[^:@]+)(?::(?P<ranks>.*))?"
)
_name = values.matching(
    r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}",
    "a host name",
    "write [user@]host[:ranks], as in gpu1:4",
)
_WORD = r"[0-9._-]*[A-Za-z][\w.-]*"
# host, slots, queue, and the processors' range. A bare number there would be LSF's second count.
_GRID_ENGINE = re.compile(r"[\w.-]+ [0-9]+ ([\w.-]+@[\w.-]+( \S+)?|[\w.-]+ (?![0-9]+$)[^\s=]+)")
_LSF_COUNTS = re.compile(rf"({_WORD} [0-9]+ )+")
_SLOT_KEYS = ("slots", "cpu", "count", "np")
_MAX_SLOT_KEYS = ("max_slots", "max_count", "max_cpu", "slots_max")
_HOSTFILE_SETTINGS = {"user": "user", "username": "user", "port": "port"}


class Entry(NamedTuple):
    """One host as it was listed, with the settings that were written beside it."""

    name: str
    ranks: int | None
    settings: dict[str, Value]
    source: Value
    repeated: bool = False
    """Its ranks were counted from the lines that name it."""


def listed(value: Value) -> list[Entry]:
    entries = _collect(entry for item in values.items(value) for entry in _item(item))
    if not entries:
        raise value.error("no host is listed", "list them as in a:2,b:2")
    return entries


def from_hostfile(path: str) -> list[Entry]:
    """Read hosts as Open MPI, horovodrun, MPICH, PBS, Grid Engine and LSF write them."""
    lines = enumerate(read_text(path, "hostfile").split("\n"), 1)
    stripped = (Value(line.partition("#")[0].strip(), f"{path}:{number}") for number, line in lines)
    entries = _collect(
        (entry for line in stripped if line.content for entry in _any_line(line)), repeats=True
    )
    if not entries:
        raise UsageError(f"{path} lists no host", "write one on each line, as in `gpu1 slots=4`")
    # Where any name is repeated per slot, a name that stands once has one slot.
    if any(entry.repeated for entry in entries):
        return [entry._replace(ranks=entry.ranks or 1) for entry in entries]
    return entries


def from_discovery(output: str, script: str) -> list[Entry]:
    """Read what a discovery script has printed. As in horovodrun, a repeated line counts once."""
    lines = dict.fromkeys(line.partition("#")[0].strip() for line in output.splitlines())
    origin = f"the output of {script}"
    return _collect(each for line in lines if line for each in _hostfile_line(Value(line, origin)))


def _collect(entries: Iterable[Entry], repeats: bool = False) -> list[Entry]:
    """Merge the entries. With `repeats`, a bare name that is listed N times has N ranks."""
    seen: dict[str, Entry] = {}
    for number, entry in enumerate(entries):
        if number == MAX_RANKS:
            raise entry.source.error(f"more than {MAX_RANKS:,} ranks", "look for a repeated range")
        first = seen.setdefault(entry.name.lower(), entry)
        with entry.source.blamed():
            ranges.check_count(len(seen))
        if first is entry:
            continue
        has_count = (entry.ranks and not entry.repeated) or (first.ranks and not first.repeated)
        if not repeats or has_count or _user(first) != _user(entry):
            also = first.source.origin
            raise entry.source.error(
                f"{entry.name} is listed twice"
                + (also != entry.source.origin) * f", first at {also}",
                f"list it once with all its ranks, as in "
                f"{entry.name}:{(first.ranks or 1) + (entry.ranks or 1)}",
            )
        ranks = _ranks(Value(str((first.ranks or 1) + 1), entry.source.origin))
        seen[entry.name.lower()] = first._replace(ranks=ranks, repeated=True)
    return list(seen.values())


def _user(entry: Entry) -> str | None:
    return values.text(entry.settings["user"]) if "user" in entry.settings else None


def _ranks(value: Value) -> int:
    written = values.text(value).strip()
    if re.fullmatch("0+", written):
        raise value.error("a host has 0 ranks", "give it 1 or more, or leave the host out")
    if re.fullmatch("[0-9]{4,5}", written) and int(written) > MAX_RANKS_PER_HOST:
        raise value.error(
            f"{written} is too many ranks for one host",
            "the number after a host counts its ranks; for an SSH port, use --ssh-port or `port`",
        )
    return values.integer(1, MAX_RANKS_PER_HOST)(value)


def _item(item: Value) -> Iterator[Entry]:
    if not isinstance(item.content, dict):
        for pattern in ranges.split(values.text(item)):
            yield from _pattern(Value(pattern, item.origin), None, {})
        return
    keys = {"name", "ranks", "slots", *HOST_OPTIONS}
    if len(item.content) == 1 and not keys & item.content.keys():
        # `- a: 2` is a mapping to YAML, but its meaning is plain.
        ((name, rest),) = item.content.items()
        if isinstance(rest.content, str) and rest.content.isdigit():
            yield from _pattern(Value(name, item.origin), _ranks(rest), {})
            return
    settings = values.mapping(item, keys)
    if "name" not in settings:
        raise item.error("this host has no `name`", "write it as in {name: gpu1, ranks: 4}")
    counts = [settings.pop(key) for key in ("ranks", "slots") if key in settings]
    if len(counts) > 1:
        raise counts[1].error("`slots` repeats `ranks`", "keep one of them")
    yield from _pattern(settings.pop("name"), _ranks(counts[0]) if counts else None, settings)


def _pattern(value: Value, ranks: int | None, settings: dict[str, Value]) -> Iterator[Entry]:
    written = values.text(value).strip()
    match = _HOST.fullmatch(written) if len(written) < 50_000 else None
    if not match:
        raise value.error(f"{written[:100]!r} is not a host", "write [user@]host[:ranks]")
    if match["user"]:
        settings = {**settings, "user": Value(match["user"], value.origin)}
    if match["ranks"] is not None:
        if ranks is not None:
            raise value.error(f"{match['name']} has two counts of ranks", "keep one of them")
        ranks = _ranks(Value(match["ranks"], value.origin))
    if ":" in match["name"]:
        try:
            yield Entry(str(ipaddress.IPv6Address(match["name"][1:-1])), ranks, settings, value)
        except ValueError:
            raise value.error(f"{match['name']} is not an IPv6 address", "check it") from None
        return
    with value.blamed():
        names = ranges.expand(match["name"])
    for name in names:
        yield Entry(_name(Value(name, value.origin)), ranks, settings, value)


def _any_line(line: Value) -> Iterator[Entry]:
    """A scheduler may grant a host in several parts, so its slots count as repeated names."""
    words = values.text(line).split()
    if _GRID_ENGINE.fullmatch(" ".join(words)):
        grants = [(words[0], words[1])]
    elif len(words) > 2 and _LSF_COUNTS.fullmatch(" ".join(words) + " "):
        grants = list(zip(words[::2], words[1::2], strict=True))
    elif len(set(words)) < len(words) and all(re.fullmatch(_WORD, word) for word in words):
        grants = [(name, "1") for name in words]
    else:
        yield from _hostfile_line(line)
        return
    for name, slots in grants:
        entry = Entry(_name(Value(name, line.origin)), None, {}, line)
        ranks = _ranks(Value(slots, line.origin))
        yield from [entry._replace(ranks=1, repeated=True), *[entry] * (ranks - 1)]


def _hostfile_line(line: Value) -> Iterator[Entry]:
    tidy = re.sub(r" ?([=:]) ?", r"\1", " ".join(values.text(line).split()))
    if re.match(r"(hosts:|---$|- )", tidy):
        raise line.error("this looks like YAML, not a hostfile", "pass it with --config")
    host, *fields = ranges.split(tidy) or [tidy]
    found: dict[str, Value] = {}
    for field in fields:
        key, equals, setting = field.partition("=")
        if not equals and not field.isdigit():
            raise line.error(
                f"unexpected {field[:100]!r} after the host",
                "write one host on each line, as in `gpu1 slots=4`; a comment starts with #",
            )
        key = key.lower().replace("-", "_") if equals else "slots"
        known = (*_SLOT_KEYS, *_MAX_SLOT_KEYS, *_HOSTFILE_SETTINGS)
        if key not in known:
            raise line.error(f"unknown key `{key}`", suggestion(key, known))
        key = "slots" if key in _SLOT_KEYS else _HOSTFILE_SETTINGS.get(key, "max_slots")
        if key in found:
            raise line.error(f"`{key}` is given twice", "keep one of them")
        found[key] = Value(setting if equals else field, line.origin)
    slots, most = (
        _ranks(found.pop(key)) if key in found else None for key in ("slots", "max_slots")
    )
    for entry in _pattern(Value(host, line.origin), slots, found):
        if most and (entry.ranks or 0) > most:
            raise line.error(f"{entry.ranks} slots exceed max_slots={most}", "correct one of them")
        yield entry._replace(ranks=entry.ranks or most)

"""Each rank's command line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from hvdlaunch.plan.model import HostPlan, LaunchPlan, RankPlan
from hvdlaunch.plan.placeholders import fill, job_values, rank_values

_INTERPRETERS = ("python", "python3")
_EXAMPLE = "hvdlaunch/example/digits.py"


def uses_job_interpreter(command: Sequence[str]) -> bool:
    return not command or command[0] in _INTERPRETERS or command[0].endswith(".py")


def script_of(command: Sequence[str]) -> str | None:
    """The Python or shell file that a command runs, where that is plain to see."""
    words = list(command)
    if words and words[0] in (*_INTERPRETERS, "bash", "sh"):
        words = [word for word in words[1:] if word not in ("-u", "-B", "-O", "-e", "-x")]
    if words and words[0].endswith((".py", ".sh")) and "{" not in words[0]:
        return words[0]
    return None


def rank_commands(plan: LaunchPlan, host: HostPlan) -> Iterator[tuple[RankPlan, list[str]]]:
    words = list(plan.spec.command) or [f"{host.facts.bundle}/{_EXAMPLE}"]
    interpreter = [host.facts.python] if uses_job_interpreter(words) else []
    words = words[1:] if words[0] in _INTERPRETERS else words
    if plan.run.attempt:
        words = _for_resuming(words, plan.spec.resume_args)
    shared = job_values(plan)
    for rank in host.ranks:
        values = shared | rank_values(plan, host, rank)
        yield rank, interpreter + [fill(word, values) for word in words]


def _for_resuming(words: Sequence[str], changes: Mapping[str, str | None]) -> list[str]:
    """Take each changed flag out with its value, and add it again unless it is to go."""
    kept = []
    may_be_value = False
    for word in words:
        is_value = may_be_value and not re.match(r"--?[A-Za-z]", word)
        may_be_value = word in changes
        if not is_value and word.partition("=")[0] not in changes:
            kept.append(word)
    return kept + [
        each
        for flag, value in changes.items()
        if value is not None
        for each in (flag, value)
        if each
    ]

"""Each rank's command line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hvdlaunch.launcher.plan.model import HostPlan, LaunchPlan, RankPlan
from hvdlaunch.launcher.plan.placeholders import fill, job_values, rank_values
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.launcher.spec.arguments import changed, span_of, values_of
from hvdlaunch.shared.invocation import program_of

_INTERPRETERS = ("python", "python3")
_EXAMPLE = "hvdlaunch/rank/example/digits.py"


def uses_job_interpreter(command: Sequence[str]) -> bool:
    return not command or command[0] in _INTERPRETERS or command[0].endswith(".py")


def script_of(command: Sequence[str]) -> str | None:
    """The Python or shell file that a command runs, where that is plain to see."""
    program = program_of(command) or ""
    return program if program.endswith((".py", ".sh")) and "{" not in program else None


def rank_commands(plan: LaunchPlan, host: HostPlan) -> Iterator[tuple[RankPlan, list[str]]]:
    words = list(plan.spec.command) or [f"{host.facts.bundle}/{_EXAMPLE}"]
    interpreter = [host.facts.python] if uses_job_interpreter(words) else []
    words = words[1:] if words[0] in _INTERPRETERS else words
    if plan.trainer:
        words = changed(words, plan.trainer.changes[host.name])
        if plan.trainer.config and plan.spec.trainer:
            words = _with_config(words, plan.spec.trainer.config_files or "")
    if plan.run.attempt:
        words = changed(words, plan.spec.resume_args)
    shared = job_values(plan)
    for rank in host.ranks:
        values = shared | rank_values(plan, host, rank)
        yield rank, interpreter + [fill(word, values) for word in words]


def _with_config(words: list[str], flag: str) -> list[str]:
    """Ours comes after the user's files, and before a subcommand that may follow them."""
    path = RunPaths("{run_dir}").preset_config
    span, files = span_of(words, flag), config_files(words, flag)
    if span is None:
        return [*words, flag, path]
    after = span.stop if "=" in words[span.start] else span.start + 1 + len(files)
    return [*words[: span.start], flag, *files, path, *words[after:]]


def config_files(words: Sequence[str], flag: str) -> list[str]:
    listed = values_of(words, flag) or []
    return listed[:-1] if listed[1:] and listed[-1].isalpha() else listed  # without a subcommand

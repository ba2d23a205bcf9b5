"""The working directory, the command and the data must be on every host."""

from __future__ import annotations

from collections.abc import Iterator

from hvdlaunch.launcher.checks.finding import Finding
from hvdlaunch.launcher.plan.model import LaunchPlan


def check_files(plan: LaunchPlan) -> Iterator[Finding]:
    command = plan.spec.command
    for host in plan.hosts:
        facts = host.facts
        # The bundled example needs no files, so it can run in the home directory.
        if facts.workdir_problem and (command or host.spec.workdir):
            which = host.spec.workdir or "that this was started in"
            yield Finding(
                host.name,
                "workdir",
                "error",
                f"cannot enter the directory {which}: {facts.workdir_problem}",
                "copy the project there with --sync, or name its place with --workdir",
            )
            if "workdir" not in plan.spec.skip_check:
                continue
        if not facts.program_found:
            yield Finding(
                host.name,
                "program",
                "error",
                f"`{command[0]}` is not an executable file, nor a program on the PATH",
                "check its spelling and permissions; for a line of shell, use `sh -c LINE`"
                + "; write several hosts as --hosts a,b"
                * (plan.hosts[1:] == () and not host.spec.is_local),
            )
        for path in (path for path, size in facts.file_sizes.items() if size is None):
            yield Finding(
                host.name,
                "files",
                "error",
                f"cannot read {path}" + f" in {facts.workdir}" * (not path.startswith(("/", "~"))),
                "check the path"
                + ", or send the file with --sync" * (not (plan.spec.sync or host.spec.is_local)),
            )

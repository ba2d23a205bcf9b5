"""Reach a node of the launcher's Slurm job: one step on it, with all that the job has there."""

from __future__ import annotations

from collections.abc import Iterator

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.schedulers.slurm.commands import step_environment
from hvdlaunch.launcher.spec.model import SlurmNode
from hvdlaunch.launcher.transport.bootstrap import NoShell, quoted_lines
from hvdlaunch.launcher.transport.pipe import SHELL, Pipe, ProcessPipe

STEP_OPTIONS = (
    "--overlap",  # with any other step, such as that of `srun hvdlaunch`
    "--mem=0",
    "--cpu-bind=none",
    "--export=ALL",  # The job's --export=NONE would otherwise apply to the step again.
    "--quiet",
)


class _StepPipe(ProcessPipe):
    text_only = True


class Srun:
    def __init__(self, name: str, node: SlurmNode) -> None:
        self._name = name
        self._node = node
        self._output = ""

    def pipes(self, deadline: float) -> Iterator[Pipe]:
        node = self._node
        place = [f"--jobid={node.job}", f"--nodelist={self._name}", "--nodes=1", "--ntasks=1"]
        # Only --gpus suits a job however it asked for them. --gres must agree with the job's.
        gpus = [f"--gpus={node.gpus}", "--gpu-bind=none"] if node.gpus else ["--gres=none"]
        if node.share or not node.manages_gpus:
            gpus = [f"--gres={node.share}"] if node.share else []
        options = [*place, f"--cpus-per-task={node.cpus}", *gpus, *STEP_OPTIONS, "--mpi=none"]
        try:
            yield _StepPipe(["srun", *options, "--job-name=hvdlaunch", SHELL], step_environment())
        except FileNotFoundError:
            self._output = "srun is not on the PATH"

    def failed(self, failure: NoShell) -> None:
        self._output = failure.output or "no answer"

    def explain(self, seconds: float) -> HostError:
        return HostError(
            f"srun could not start a step there{quoted_lines(self._output)}",
            "try `srun -w HOST -N1 -n1 true` in the job; if it is slow, raise --connect-timeout",
        )

"""The launcher's side of running a Python function: send it, and collect what came of it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import types
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.launcher.attempt.events import Outcome
from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster, folded
from hvdlaunch.launcher.plan.commands import CALLER
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.shared.protocol.questions import ExamineFiles
from hvdlaunch.shared.versions import version_tuple


class RankTraceback(Exception):
    """The traceback of an exception in a rank."""


class Call:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        cloudpickle = importlib.import_module("cloudpickle")
        name = getattr(function, "__qualname__", type(function).__name__)
        if not (isinstance(args, (list, tuple)) and isinstance(kwargs, Mapping)):
            raise UsageError("args must be a list, and kwargs a dict", "write it as in args=[0.1]")
        try:
            call, sources = _packed(cloudpickle, (function, tuple(args), dict(kwargs)))
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to the ranks: {error}",
                "make such objects inside the function, rather than use them from outside it",
            ) from None
        folder = os.path.relpath(sys.path[0] or ".")
        self._files = {
            RunPaths().function: pickle.dumps((call, folder, sources)),
            RunPaths().pickler: _zipped(Path(cloudpickle.__path__[0])),
        }
        paths = RunPaths("{run_dir}")
        result = paths.returned("{attempt}", "{rank}")
        self.command = [*CALLER, paths.pickler, paths.function, result, name]
        self._returned: list[bytes | None] = []
        self.error: BaseException | None = None

    def stage(self, cluster: Cluster, plan: LaunchPlan) -> None:
        ours = "{}.{}".format(*sys.version_info)
        fix = f"call it from the hosts' version of Python, or give `python=` a Python {ours} there"
        problems = {
            host.name: (
                f"its Python {host.facts.python_version} cannot run a function of {ours}",
                fix,
            )
            for host in plan.hosts
            if version_tuple(host.facts.python_version)[:2] != sys.version_info[:2]
        }
        if problems:
            raise folded(problems, HostError)
        uploads = (
            transfer.Upload(name, 0o600, functools.partial(bytes, data))
            for name, data in self._files.items()
        )
        transfer.upload(cluster, {host.name: host.run_dir for host in plan.hosts}, uploads)

    def collect(self, cluster: Cluster, plan: LaunchPlan, outcome: Outcome) -> None:
        """A rank that has left by sys.exit(), or failed after training, has returned None."""
        folders = {host.name: RunPaths(host.run_dir) for host in plan.hosts}

        def read(number: int) -> dict[str, Any]:
            host = plan.ranks[number].host
            path = folders[host].returned(str(plan.run.attempt), str(number))
            if not cluster.has(host):
                return {}
            found = cluster.ask({host: ExamineFiles([path], reads=False)})[host][path]
            data = b"" if found.is_gone else b"".join(transfer.download(cluster, host, path))
            return dict(pickle.loads(data)) if data else {}

        if outcome.state == "succeeded":
            self._returned = [read(rank.rank).get("value") for rank in plan.ranks]
        elif outcome.state == "failed" and outcome.rank is not None:
            self.error = _exception(read(outcome.rank), str(plan.ranks[outcome.rank]))

    def load_results(self) -> list[Any]:
        """This comes after the run's end is stored, since it can fail."""
        try:
            return [each and pickle.loads(each) for each in self._returned]
        except Exception as error:
            raise UsageError(
                f"the job has succeeded, but what it returned cannot be loaded here: {error!r}",
                "return numbers, text and lists, or install the same packages on this machine",
            ) from error


def _exception(raised: Mapping[str, Any], where: str) -> BaseException | None:
    """An exception of a library that is not loaded here is not worth importing TensorFlow for."""
    if "traceback" not in raised:
        return None
    trace = RankTraceback(f"in {where}\n{raised['traceback'].rstrip()}")
    with contextlib.suppress(Exception):
        if raised["module"] in sys.modules:
            error: BaseException = pickle.loads(raised["exception"])
            error.__cause__ = trace
            return error
    return trace


def _packed(cloudpickle: Any, call: object) -> tuple[bytes, dict[str, list[str]]]:
    """Return the pickle, and the source of the code in it, for tracebacks and AutoGraph."""
    buffer, sources = io.BytesIO(), {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if not isinstance(value, types.CodeType):
                return super().reducer_override(value)
            sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name.

    Pickler(buffer).dump(call)
    return buffer.getvalue(), sources


def _zipped(package: Path) -> bytes:
    """The ranks need the very version of cloudpickle that has packed the function."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in package.glob("*.py"):
            archive.writestr(f"{package.name}/{path.name}", path.read_bytes())
    return buffer.getvalue()

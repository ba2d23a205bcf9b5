"""Choose a host's transport, and try its pipes until an agent answers on one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Protocol

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.launcher.transport.bootstrap import NoShell, quoted_lines, start_agent
from hvdlaunch.launcher.transport.pipe import SHELL, Pipe, ProcessPipe
from hvdlaunch.launcher.transport.srun import Srun
from hvdlaunch.launcher.transport.ssh import Ssh


class Transport(Protocol):
    def pipes(self, deadline: float) -> Iterator[Pipe]:
        """Yield pipes to a shell on the host. The next is requested only if one failed."""

    def failed(self, failure: NoShell) -> None:
        """Record why the last pipe failed."""

    def explain(self, seconds: float) -> HostError:
        """Return an error that says why no pipe worked."""


class Local:
    def __init__(self) -> None:
        self._output = ""

    def pipes(self, deadline: float) -> Iterator[Pipe]:
        yield ProcessPipe([SHELL])

    def failed(self, failure: NoShell) -> None:
        self._output = failure.output

    def explain(self, seconds: float) -> HostError:
        return HostError(f"{SHELL} did not answer{quoted_lines(self._output)}")


def transport_for(host: HostSpec) -> Transport:
    if host.slurm:
        return Srun(host.name, host.slurm)
    return Local() if host.is_local else Ssh(host)


def connect(
    host: HostSpec, seconds: float, on_pipe: Callable[[Pipe], None], on_login: Callable[[], None]
) -> tuple[Pipe, bytes]:
    """Return a pipe to the host's agent, and its first bytes. `on_pipe` gets each pipe tried."""
    transport = transport_for(host)
    deadline = time.monotonic() + seconds
    for pipe in transport.pipes(deadline):
        on_pipe(pipe)
        try:
            return pipe, start_agent(pipe, host, deadline, on_login)
        except NoShell as failure:
            transport.failed(failure)
            pipe.close()
        except HostError:
            pipe.close()
            raise
    raise transport.explain(seconds)

"""The contract of a transport: a byte pipe to `/bin/sh` on a host."""

from __future__ import annotations

import abc
import contextlib
import os
import select
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

SHELL = "/bin/sh"
"""The whole remote command line, which therefore means the same to every login shell."""

_STDERR_BYTES = 8192


class Pipe(abc.ABC):
    """One thread may read while another writes and a third closes."""

    text_only = False
    """Whether only lines of text get through."""

    def __init__(self) -> None:
        self._stderr = b""
        self._stderr_reader = threading.Thread(target=self._collect_stderr, daemon=True)
        self._stderr_reader.start()

    @abc.abstractmethod
    def read(self, timeout: float | None = None) -> bytes:
        """Return some bytes, or none at end-of-file. Raise TimeoutError after `timeout`."""

    @abc.abstractmethod
    def write(self, data: bytes) -> None:
        """Write all the data. Raise OSError if the other end is gone."""

    @abc.abstractmethod
    def close_input(self) -> None:
        """Send end-of-file, which makes an agent abort its ranks and exit."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release all resources, without waiting for the other end."""

    @abc.abstractmethod
    def _read_stderr(self) -> bytes: ...

    def stderr_tail(self) -> str:
        """Return the end of the other side's standard error."""
        self._stderr_reader.join(0.3)
        return self._stderr.decode("utf-8", "replace").replace("\r", "").strip()

    def _collect_stderr(self) -> None:
        while data := self._read_stderr():
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]


class ProcessPipe(Pipe):
    """A pipe through a local command: the shell itself, ssh or srun.

    The command gets a session of its own. Ctrl-C then reaches only the launcher, and there is no
    terminal on which ssh could wait for an answer that nobody sees.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=env,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        assert self._process.stderr
        self._in, self._out, self._err = (
            self._process.stdin,
            self._process.stdout,
            self._process.stderr,
        )
        super().__init__()

    def read(self, timeout: float | None = None) -> bytes:
        try:
            if timeout is not None:
                poller = select.poll()
                poller.register(self._out, select.POLLIN)
                if not poller.poll(max(0.0, timeout) * 1000):
                    raise TimeoutError
            return self._out.read(1 << 18)
        except ValueError:  # closed by another thread
            return b""

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            while view:
                view = view[self._in.write(view) :]
        except ValueError:
            raise BrokenPipeError from None

    def close_input(self) -> None:
        self._in.close()

    def close(self) -> None:
        self._in.close()
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._out.close()

    def _read_stderr(self) -> bytes:
        data = self._err.read(_STDERR_BYTES)
        if not data:
            self._err.close()
        return data

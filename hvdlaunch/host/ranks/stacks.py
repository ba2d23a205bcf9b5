"""The ranks' Python stacks. faulthandler writes them even while Python is stuck in C++."""

import contextlib
import os
import signal
from typing import IO, Dict, Iterable, Tuple

from hvdlaunch.host.system import processes
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.notices import Stack, Stacks

_CHARACTERS = 20000


class StackFiles:
    """Each file is held open, since a cleaner of /tmp may remove it during a long run."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: Dict[int, Tuple[int, IO[bytes]]] = {}  # by rank, with the writer's pid

    def add(self, rank: int, pid: int, has_joined: bool) -> None:
        """Of a rank's processes, the one that runs Horovod counts, or else the first."""
        if has_joined or rank not in self._files:
            with contextlib.suppress(OSError):
                file = open(os.path.join(self._folder, f"stack-{pid}"), "rb")  # noqa: SIM115
                if rank in self._files:
                    self._files[rank][1].close()
                self._files[rank] = pid, file

    def request(self) -> None:
        alive = processes.descendants(os.getpid(), processes.children())
        for pid, file in self._files.values():
            number = signal.SIGRTMIN + wire.STACK_SIGNAL_OFFSET
            file.seek(0, os.SEEK_END)
            if pid in alive and processes.catches(pid, number):
                processes.send_signal(pid, number)

    def collect(self, ranks: Iterable[int]) -> Stacks:
        texts = {rank: file.read().decode("latin-1") for rank, (_, file) in self._files.items()}
        return Stacks([Stack(rank, texts.get(rank, "")[-_CHARACTERS:]) for rank in ranks])

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1][1].close()

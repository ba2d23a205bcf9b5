"""One directory of checkpoints, as all ranks see it. Each disk holds a copy of every checkpoint.

Every rank calls each method at the same point.
"""

import contextlib
import os
import socket
from typing import Any, Callable, Dict, List, Optional, Sequence

from hvdlaunch.rank.hook.printing import warn
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.training import checkpoint_files as files
from hvdlaunch.rank.training.cadence import Cadence
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError
from hvdlaunch.rank.training.writing import Write
from hvdlaunch.shared import owned
from hvdlaunch.shared.checkpoint_names import Name

_SECONDS_BETWEEN_FAILURES = 3600.0  # until the run has failed


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.run: str = setting("run_id", "standalone")
        self.cadence = Cadence(setting("between_failures", _SECONDS_BETWEEN_FAILURES, float))
        self.writes = False
        """This rank writes for its disk."""
        self.unwritable = self._elect_writers()
        """What keeps some host from writing here."""
        if self.writes:
            files.remove_partial_files(path, self.run)
        own = files.listing(path) if self.writes else []
        self._disks = [{Name(*name) for name in names} for names in collectives.gather(own)]
        self.found = sorted({name for names in self._disks for name in names})
        self.chain: List[Name] = []
        """The checkpoints that this run may resume from, oldest first."""
        self.ancestors: Dict[str, int] = {}
        self.last: Optional[Name] = None
        """The newest checkpoint that is known to be whole."""
        self._serial = self.found[-1].serial if self.found else 0
        self._unsettled: Optional[Name] = None
        self._write: Optional[Write] = None

    def follow(self, run: str) -> None:
        """Take up this run's checkpoints, and those of the runs that it went on from."""
        names = [name for name in reversed(self.found) if name.run == run]
        readable = (files.read_state(self.path, name) for name in names if self._holds(name))
        known = collectives.gather(next(filter(None, readable), {}).get("ancestors", {}))
        self.ancestors = {other: serial for each in known for other, serial in each.items()}
        self.chain = files.lineage(self.found, run, self.ancestors)
        if names and run != self.run:
            self.ancestors[run] = names[0].serial

    def ends(self, keys: Sequence[str]) -> Dict[int, List[Any]]:
        """Return these values from the last checkpoint of each stage."""
        last = {name.stage: name for name in self.chain if self._holds(name)}
        states = {stage: files.read_state(self.path, name) for stage, name in last.items()}
        own = [[last[n], [each[key] for key in keys]] for n, each in states.items() if each]
        everyone = sorted(
            (each for disk in collectives.gather(own) for each in disk), key=lambda end: end[0]
        )
        return {Name(*name).stage: values for name, values in everyone}

    def fetch(self, name: Name) -> Optional[Snapshot]:
        """Return a valid copy from any disk, and write it to the disks that lack one."""
        data = files.read_valid(self.path, name) if self._holds(name) else None
        valid = collectives.gather(data is not None)
        for rank, host in enumerate(collectives.gather(socket.gethostname())):
            if name in self._disks[rank] and not valid[rank]:
                warn(f"passing over {self.path}/{name} on {host}: it is damaged")
        if not any(valid):
            return None
        whole = collectives.broadcast_bytes(data or b"", valid.index(True))
        if self.writes and data is None:
            with contextlib.suppress(OSError):  # The next save reports a disk that is full.
                files.write(self.path, name, lambda file: file.write(whole), init().rank)
        snapshot = Snapshot.decode(whole)
        if snapshot.state["format"] > files.CHECKPOINT_FORMAT:
            raise JobError(f"{self.path}/{name} is from a newer hvdlaunch", "upgrade hvdlaunch")
        self.last = name
        return snapshot

    def is_busy(self) -> bool:
        return any(collectives.gather(bool(self._write and self._write.is_busy())))

    def save(
        self, snapshot: Snapshot, step: int, stage: int, drain: bool, prune: Callable[[], None]
    ) -> None:
        """Begin to write. The last write must have been settled."""
        self._serial += 1
        name = self._unsettled = Name(self._serial, step, stage, self.run)
        self.chain = [each for each in self.chain if each.stage <= stage]
        snapshot.state.update(parent=self.last and str(self.last), ancestors=self.ancestors)

        def written() -> None:
            self.last = name
            prune()

        if self.writes:
            self._write = Write(self.path, name, snapshot, init().rank, drain, written)
            self._write.start()

    def settle(self) -> Optional[str]:
        """Wait for the last write. If it failed on every disk, return why."""
        name, self._unsettled, write = self._unsettled, None, self._write
        if name is None:
            return None
        if write:
            write.join()
        results = list(filter(None, collectives.gather(write and [write.problem, write.seconds])))
        self.cadence.written = max((seconds for _, seconds in results), default=0.0)
        if all(problem for problem, _ in results):
            return ", ".join(problem for problem, _ in results) or self.unwritable
        self.last = name
        return None

    def _holds(self, name: Name) -> bool:
        return name in self._disks[init().rank]

    def _elect_writers(self) -> Optional[str]:
        """Each rank leaves a mark. On each disk, the lowest rank with a mark there writes."""
        job = init()
        token = collectives.gather(os.urandom(8).hex())[0]
        marks = [os.path.join(self.path, f".rank-{rank}-{token}") for rank in range(job.size)]
        problem = None
        try:
            os.makedirs(self.path, exist_ok=True)
            open(marks[job.rank], "wb").close()
        except OSError as error:
            problem = f"{socket.gethostname()}: {error.strerror}"
        problems: List[Optional[str]] = collectives.gather(problem)
        self.writes = job.local_rank == 0 if problem else True
        self.writes &= not any(map(os.path.exists, marks[: job.rank]))
        collectives.gather(None)
        with contextlib.suppress(OSError):
            owned.remove_file(marks[job.rank], rf"\.rank-\d+-{token}")
        return next(filter(None, problems), None)

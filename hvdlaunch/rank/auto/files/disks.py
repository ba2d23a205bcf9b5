"""Find out which ranks see the same file at a path, and so which of them writes it."""

import contextlib
import os
import re
from typing import Dict, List, NamedTuple, Optional

from hvdlaunch.rank.auto.files import lockstep
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared import owned


class Writers(NamedTuple):
    ranks: List[int]
    """The ranks that have come to the operation."""
    sharing: List[int]
    """Those of them that mean the same file as this rank. The first does the work."""


def absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _mount_of(path: str) -> str:
    if not state.auto.mounts:
        with contextlib.suppress(OSError), open("/proc/self/mounts", encoding="latin-1") as file:
            listed = (line.split()[1] for line in file)
            unescape = lambda match: chr(int(match[1], 8))  # noqa: E731
            state.auto.mounts = [re.sub(r"\\(\d{3})", unescape, each) for each in listed]
    real = os.path.realpath(path) + os.sep
    return max(
        (at for at in state.auto.mounts if real.startswith(at + os.sep)), key=len, default="/"
    )


def known_disk(path: str) -> Optional[int]:
    """A disk is named by the lowest rank that sees it."""
    return 0 if "://" in path else state.auto.disks.get(_mount_of(path))


def meet_at(site: str, path: str) -> Writers:
    """Wait for the other ranks, and learn which of them share this path's disk."""
    own = [absolute(path), os.environ.get("HOROVOD_HOSTNAME"), known_disk(path)]
    came = lockstep.meet(site, own)
    ranks = sorted(came)
    disks = {rank: host for rank, (_, host, _) in came.items()}
    hosts_by_path: Dict[str, List[str]] = {}
    for their_path, host, _ in came.values():
        hosts_by_path.setdefault(their_path, []).append(host)
    if any(len(set(hosts)) > 1 for hosts in hosts_by_path.values()):
        disks = {rank: disk for rank, (_, _, disk) in came.items()}
        if None in disks.values():
            disks = _compare_disks(site, absolute(path), ranks)
    mine = own[0], disks.get(lockstep.rank())
    return Writers(ranks, [rank for rank in ranks if (came[rank][0], disks.get(rank)) == mine])


def learn(path: str) -> None:
    """Every rank calls this, so that `is_writer` can answer for the path's disk."""
    if lockstep.is_on():
        with lockstep.operation():
            known = lockstep.meet("learn", known_disk(path))
            if None in known.values():
                _compare_disks("learn", absolute(path), sorted(known))


def is_writer(path: str) -> bool:
    """Answer without a meeting. For a disk that is not known, rank 0 writes."""
    is_private = absolute(path).startswith(state.auto.private)
    return is_private or lockstep.rank() == (known_disk(path) or 0)


def _compare_disks(site: str, path: str, ranks: List[int]) -> Dict[int, int]:
    """Each rank leaves a mark beside the path, and looks for the marks of the others."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    if _mount_of(path) != _mount_of(folder):
        folder = path
    mark = f".hvdlaunch-mark-{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(folder, mark), os.O_CREAT | os.O_WRONLY, 0o600))
    marks = lockstep.meet(site + " marked", mark, ranks)
    seen = [rank for rank in marks if os.path.lexists(os.path.join(folder, marks[rank]))]
    own = min([lockstep.rank(), *seen])
    disks: Dict[int, int] = lockstep.meet(site + " looked", own, ranks)
    with contextlib.suppress(OSError):
        owned.remove_file(os.path.join(folder, mark), r"\.hvdlaunch-mark-\w+")
    lockstep.meet(site + " tidied", None, ranks)
    if lockstep.rank() in seen and len(ranks) == int(os.environ["HOROVOD_SIZE"]):
        state.auto.disks[_mount_of(path)] = own
    return disks


def refresh(path: str) -> None:
    """A network file system notices another host's change when the folder is opened again."""
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.dirname(absolute(path)), os.O_RDONLY))

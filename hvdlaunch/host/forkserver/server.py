"""Import what the script is sure to import, then fork a keeper for each attempt."""

import array
import atexit
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from typing import Iterator, List, Optional, Tuple

from hvdlaunch.host.forkserver import script
from hvdlaunch.host.ranks.keeper import keep
from hvdlaunch.host.ranks.preloader import DESCRIPTORS_AT_ONCE, MESSAGE_BYTES
from hvdlaunch.host.system import processes
from hvdlaunch.rank.hook import devices
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.onhost import (
    Assignment,
    Descriptors,
    KeeperForked,
    Loaded,
    LoadLibraries,
)
from hvdlaunch.shared.titles import set_title

_TRIAL_SECONDS = 120


def main() -> None:
    processes.die_with_parent()
    agent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=int(sys.argv[1]))
    agent.set_inheritable(False)
    request = wire.decode(agent.recv(MESSAGE_BYTES), LoadLibraries)
    set_title(["hvdlaunch-preloader"])
    initial = dict(os.environ)
    script.enter_path(list(request.target))
    loaded: List[str] = []
    atexit.register(script.skip_teardown_at_exit, loaded)
    why = _load(request) or _gpu_problem(request.gpu)
    loaded += sys.modules
    agent.send(wire.encode(Loaded(why)))
    while not why:
        fds = _receive(agent)
        if fds is None:
            break
        if _fork_orphan(agent):
            agent.close()
            script.run(keep([fd for _, fd in fds], dict(fds)), initial)
            return
        for _, fd in fds:
            os.close(fd)
    os._exit(0)


def _load(request: LoadLibraries) -> Optional[str]:
    """Import the libraries. Return why the ranks cannot be forked from here, or None."""
    gc.disable()  # It would only scan objects that stay alive.
    try:
        with contextlib.ExitStack() as stack:
            for place, each in enumerate(request.imports):
                for assignment in request.assignments:
                    if assignment.before == place:
                        stack.enter_context(_assigned(assignment))
                __import__(each.module, fromlist=each.members)
    except BaseException as error:
        return f"importing its libraries failed with {type(error).__name__}"
    if hasattr(gc, "freeze"):
        gc.freeze()  # A collection in a rank would otherwise copy every page.
    gc.enable()
    sys.stdout.flush()
    sys.stderr.flush()
    return "a library starts a thread when it is imported" if threading.active_count() > 1 else None


@contextlib.contextmanager
def _assigned(assignment: Assignment) -> Iterator[None]:
    """It is undone after the imports, since the script may read the variable before it sets it."""
    name, before = assignment.name, os.environ.get(assignment.name)
    if assignment.replaces or before is None:
        os.environ[name] = assignment.value
    yield
    os.environ.pop(name, None)
    if before is not None:
        os.environ[name] = before


def _gpu_problem(gpu: Optional[str]) -> Optional[str]:
    """Return why forked ranks could not use the GPU, or None. CUDA does not survive a fork."""
    for entry in os.listdir("/proc/self/fd"):
        if os.path.realpath("/proc/self/fd/" + entry).startswith(("/dev/nvidia", "/dev/dxg")):
            return "importing its libraries opens a GPU"
    if not gpu:
        return None
    pid = os.fork()
    if not pid:
        status = 1
        try:
            processes.die_with_parent()
            signal.alarm(_TRIAL_SECONDS)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            os.environ.update(CUDA_VISIBLE_DEVICES=gpu, TF_FORCE_GPU_ALLOW_GROWTH="true")
            tf = sys.modules["tensorflow"]
            tf.compat.v1.enable_eager_execution()
            devices.prove(tf)
            status = 0
        finally:
            os._exit(status)
    return "a forked process could not compute on a GPU" if os.waitpid(pid, 0)[1] else None


def _receive(agent: socket.socket) -> Optional[List[Tuple[int, int]]]:
    """Receive a keeper's input, output and rank pipes, as pairs of the agent's fd and ours."""
    found: List[Tuple[int, int]] = []
    while True:
        fds = array.array("i")
        room = socket.CMSG_SPACE(DESCRIPTORS_AT_ONCE * fds.itemsize)
        data, ancillary, _, _ = agent.recvmsg(MESSAGE_BYTES, room)
        if not data:
            return None
        message = wire.decode(data, Descriptors)
        fds.frombytes(ancillary[0][2])
        found += zip(message.fds, fds)
        if message.last:
            return found


def _fork_orphan(agent: socket.socket) -> bool:
    """Fork a grandchild that the agent adopts as its own child. Return True in the grandchild."""
    ours, theirs = os.pipe()
    intermediate = os.fork()
    if intermediate:
        os.waitpid(intermediate, 0)
        os.close(theirs)
        agent.send(os.read(ours, MESSAGE_BYTES))
        os.close(ours)
        return False
    pid = os.fork()
    if pid:
        os.write(theirs, wire.encode(KeeperForked(pid)))
        os._exit(0)
    os.close(ours)
    os.close(theirs)
    return True

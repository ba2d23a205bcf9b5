"""What MPI starts in place of a rank, and in place of ssh. See `world`."""

import os
import socket
import sys

from hvdlaunch.shared.native import from_native
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.notices import Exit, MpiLogin
from hvdlaunch.shared.protocol.onhost import MpiEnvironment
from hvdlaunch.shared.protocol.record import Message

_MPI_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMIX_", "PMI_", "SLURM_")
# The stubs' Slurm step holds no GPUs, and the rank must not inherit that.
_NOT_PASSED_ON = ("SLURM_CPU", "SLURM_GPU", "SLURM_STEP_GPUS")


def main() -> None:
    address, role, *arguments = sys.argv[2:]
    message: Message
    if role == "rsh":
        message = MpiLogin(arguments[0], from_native(" ".join(arguments[1:])))
    else:
        env = {
            from_native(name): from_native(value)
            for name, value in os.environ.items()
            if name.startswith(_MPI_PREFIXES) and not name.startswith(_NOT_PASSED_ON)
        }
        message = MpiEnvironment(int(role), env)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(wire.encode(message))
        replies = wire.Decoder().feed(connection.recv(4096))
    status = next((reply.status for reply in replies if isinstance(reply, Exit)), 1)
    sys.exit(status if status >= 0 else 128 - status)

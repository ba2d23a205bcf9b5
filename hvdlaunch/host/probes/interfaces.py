"""List this host's network interfaces as Gloo sees them: each with its first IPv4 address."""

import contextlib
import fcntl
import os
import socket
import struct
import sys
from typing import List

from hvdlaunch.shared.protocol.facts import Interface

_GET_FLAGS, _GET_ADDRESS, _GET_NETMASK = 0x8913, 0x8915, 0x891B
_UP_AND_RUNNING = 0x1 | 0x40


def list_interfaces() -> List[Interface]:
    if sys.platform != "linux":
        return [Interface("lo0", "127.0.0.1", "127.0.0.0/8", 0)]
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", os.fsencode(name))
            with contextlib.suppress(OSError):
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)
                address = fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24]
                mask = fcntl.ioctl(probe, _GET_NETMASK, request)[20:24]
                network = socket.inet_ntoa(bytes(a & m for a, m in zip(address, mask)))
                bits = sum(bin(byte).count("1") for byte in mask)
                if flags & _UP_AND_RUNNING == _UP_AND_RUNNING:
                    found.append(
                        Interface(
                            name, socket.inet_ntoa(address), f"{network}/{bits}", _speed(name)
                        )
                    )
    return found


def network_id() -> str:
    """Return an ID that is equal for processes that share a loopback interface."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return "{} {} {}".format(
                file.read().strip(), os.readlink("/proc/self/ns/net"), socket.gethostname()
            )
    except OSError:
        return socket.gethostname()


def _speed(name: str) -> int:
    try:
        with open(f"/sys/class/net/{name}/speed") as file:
            return max(0, int(file.read()))
    except (OSError, ValueError):
        return 0

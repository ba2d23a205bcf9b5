"""Speak the rendezvous as Gloo does, for one host of RANKS ranks: `rendezvous.py RANKS READERS`.

Every simulated rank publishes its addresses. READERS of each host's also read everybody's.
"""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

RANKS, READERS = map(int, sys.argv[1:])
HOST, HOSTS = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
LOCAL = RANKS // HOSTS
ADDRESS, _, TOKEN = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"].partition("/")


def request(method, path, body=b""):
    with socket.create_connection(("127.0.0.1", int(ADDRESS.partition(":")[2]))) as line:
        head = f"{method} /{TOKEN}:1/{path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        line.sendall(head.encode() + body)
        head, _, body = line.makefile("rb").read().partition(b"\r\n\r\n")
    return body if b" 200 " in head else None


def join(scope, member, members, reads):
    request("PUT", f"{scope}/rank_{member}", b"host")
    for other in range(member * reads):
        request("GET", f"{scope}/rank_{other}")
    # A sockaddr_storage with a port of its own, and a sequence number, for each peer.
    entries = (
        b"\2\0" + os.urandom(2) + b"\n\0\0\1" + bytes(120) + b"\xff" * 8 for _ in range(members - 1)
    )
    request("PUT", f"{scope}/{member}", b"".join(entries))
    for other in range(members * reads):
        while other != member and request("GET", f"{scope}/{other}") is None:
            time.sleep(0.01)
        assert len(request("GET", f"{scope}/{other}")) == 136 * (members - 1)


def rank(local):
    meshes = [("global", HOST * LOCAL + local, RANKS), (f"local_{HOST}", local, LOCAL)]
    for suffix in ("", "_process_set"):
        for scope, member, members in [*meshes, (f"cross_{local}", HOST, HOSTS)]:
            join(scope + suffix, member, members, local < READERS)


print("waiting", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
with ThreadPoolExecutor(LOCAL) as pool:
    list(pool.map(rank, range(LOCAL)))
print("holding", flush=True)
while not os.path.exists("release"):
    time.sleep(0.2)

"""Serve Horovod's rendezvous protocol on this host's loopback, relaying to the launcher's store.

Horovod pastes its address variable into URLs unchecked, so a token can ride in it:
`127.0.0.1:PORT/TOKEN` makes it ask for `/TOKEN:PORT/scope/key`.
"""

import contextlib
import os
import re
import socket
import zlib
from typing import Callable, Dict, List, Optional, Set, Tuple

from hvdlaunch.host.system.loop import Loop
from hvdlaunch.shared.protocol.notices import StoreDelete, StoreGet, StorePut
from hvdlaunch.shared.protocol.orders import StoreDeleted, StoreValue
from hvdlaunch.shared.protocol.record import Message

MAX_HEAD = 8192
MAX_BODY = 4 << 20
# Horovod looks at its deadline only between requests, so a held one is answered now and then.
_HOLD_SECONDS = 1.0
_CLIENT_SECONDS = 60.0
_MAX_UNAUTHENTICATED = 256
_REQUEST = re.compile(rb"(GET|PUT|DELETE) /([^/: ]*):\d+/([!-.0-~]+)/([!-~]+) HTTP/1\.[01]\r\n")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,9})\r\n", re.IGNORECASE)

Key = Tuple[str, str]


class Rendezvous:
    def __init__(self, loop: Loop, send: Callable[[Message], None]) -> None:
        self._loop = loop
        self._send = send
        self._token = os.urandom(16).hex()
        self._cache: Dict[str, Dict[str, bytes]] = {}
        self._getting: Dict[Key, List[socket.socket]] = {}
        self._deleting: Dict[Key, List[socket.socket]] = {}
        self._clients: Set[socket.socket] = set()
        self._unauthenticated: Dict[socket.socket, None] = {}  # yet to show the token, oldest first
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(4096)
        self._listener.setblocking(False)
        loop.watch(self._listener, self._accept)

    def environment(self) -> Dict[str, str]:
        port = self._listener.getsockname()[1]
        return {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": f"127.0.0.1:{port}/{self._token}",
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
        }

    def close(self) -> None:
        for each in [self._listener, *self._clients]:
            self._drop(each)

    def on_value(self, message: StoreValue) -> None:
        value = message.blob
        if value is not None:
            self._cache.setdefault(message.scope, {})[message.key] = value
        for client in self._getting.pop((message.scope, message.key), []):
            self._answer(client, value)

    def on_deleted(self, message: StoreDeleted) -> None:
        """Forget the scope.

        The next hvd.init() uses it again, and stale addresses would abort it.
        """
        self._cache.pop(message.scope, None)
        for client in self._deleting.pop((message.scope, message.key), []):
            self._respond(client, 200)

    def _accept(self) -> None:
        try:
            client = self._listener.accept()[0]
        except OSError:
            return
        if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
            self._drop(next(iter(self._unauthenticated)))
        client.setblocking(False)
        self._clients.add(client)
        self._unauthenticated[client] = None
        received = bytearray()
        self._loop.watch(client, lambda: self._read(client, received))
        self._loop.later(_CLIENT_SECONDS, lambda: self._drop(client))

    def _read(self, client: socket.socket, received: bytearray) -> None:
        try:
            data = client.recv(1 << 16)
        except OSError:
            data = b""
        received += data
        end = received.find(b"\r\n\r\n", 0, MAX_HEAD)
        if not data or (end < 0 and len(received) >= MAX_HEAD):
            self._drop(client)
        elif end >= 0:
            self._parse(client, bytes(received[: end + 2]), received)

    def _parse(self, client: socket.socket, head: bytes, received: bytearray) -> None:
        import hmac

        request, declared = _REQUEST.match(head), _LENGTH.search(head)
        length = int(declared[1]) if declared else 0
        if not request or not hmac.compare_digest(request[2], self._token.encode()):
            self._respond(client, 403)
            return
        self._unauthenticated.pop(client, None)
        start = len(head) + 2
        if length > MAX_BODY:
            self._respond(client, 413)
        elif len(received) >= start + length:
            self._loop.forget(client)
            method, scope, key = (request[group].decode() for group in (1, 3, 4))
            self._serve(client, method, scope, key, bytes(received[start : start + length]))

    def _serve(self, client: socket.socket, method: str, scope: str, key: str, body: bytes) -> None:
        cached: Optional[bytes] = self._cache.get(scope, {}).get(key)
        if method == "PUT":
            # Addresses are mostly zeros, and every host gets and keeps each member's list.
            value = self._cache.setdefault(scope, {})[key] = zlib.compress(body, 1)
            self._send(StorePut(scope, key, value))
            self._respond(client, 200)
        elif method == "DELETE":
            self._deleting.setdefault((scope, key), []).append(client)
            self._send(StoreDelete(scope, key))
        elif cached is not None:
            self._answer(client, cached)
        else:
            # Horovod polls for a member's addresses, which have its number as their key.
            if (scope, key) not in self._getting:
                self._send(StoreGet(scope, key, wait=key.isdigit()))
            self._getting.setdefault((scope, key), []).append(client)
            if key.isdigit():
                self._loop.later(_HOLD_SECONDS, lambda: self._release((scope, key), client))

    def _release(self, key: Key, client: socket.socket) -> None:
        if client in self._getting.get(key, []):
            self._getting[key].remove(client)
            self._respond(client, 404)

    def _answer(self, client: socket.socket, value: Optional[bytes]) -> None:
        if value is None:
            self._respond(client, 404)
        else:
            self._respond(client, 200, zlib.decompress(value))

    def _respond(self, client: socket.socket, status: int, body: bytes = b"") -> None:
        unsent = bytearray(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n" % (status, len(body)))
        unsent += body

        def write() -> None:
            try:
                with contextlib.suppress(BlockingIOError):
                    del unsent[: client.send(unsent)]
            except OSError:
                unsent.clear()
            if unsent:
                self._loop.watch(client, write, writing=True)
            else:
                self._drop(client)

        write()

    def _drop(self, client: socket.socket) -> None:
        if client.fileno() >= 0:
            self._loop.forget(client)
            client.close()
        self._clients.discard(client)
        self._unauthenticated.pop(client, None)

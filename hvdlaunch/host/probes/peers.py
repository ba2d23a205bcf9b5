"""Find out which of the other hosts' addresses really lead to them.

An open port proves little: with a docker0 at the same address everywhere, a host reaches itself.
So each host answers with a greeting that the launcher made up for it and told the callers.
"""

import errno
import os
import selectors
import socket
import time
from typing import Dict, Optional

from hvdlaunch.host.system.loop import Loop
from hvdlaunch.shared.protocol.questions import Dial


class Greeter:
    """Listens on all interfaces, only while the hosts try one another. It reads nothing."""

    def __init__(self, loop: Loop, greeting: str) -> None:
        self._loop = loop
        self._greeting = greeting.encode()
        self._listener = socket.socket()
        self._listener.bind(("", 0))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        loop.watch(self._listener, self._greet)

    def close(self) -> None:
        self._loop.forget(self._listener)
        self._listener.close()

    def _greet(self) -> None:
        try:
            with self._listener.accept()[0] as caller:
                caller.send(self._greeting)
        except OSError:
            return


def dial(request: Dial) -> Dict[str, Dict[str, str]]:
    """Call every address of every peer at once. Each result is "ok" or a reason.

    Addresses that stay silent are given up after `linger` seconds once every peer has answered
    on some other one, and after `timeout` seconds in any case.
    """
    results: Dict[str, Dict[str, str]] = {peer.name: {} for peer in request.peers}
    with selectors.PollSelector() as selector:
        for peer in request.peers:
            for address in peer.addresses:
                call = socket.socket()
                call.setblocking(False)
                code = call.connect_ex((address, peer.port))
                if code in (0, errno.EINPROGRESS):
                    results[peer.name][address] = "no answer"
                    selector.register(call, selectors.EVENT_READ, (call, peer, address))
                else:
                    results[peer.name][address] = os.strerror(code).lower()
                    call.close()
        deadline = time.monotonic() + request.timeout
        while selector.get_map() and time.monotonic() < deadline:
            for key, _ in selector.select(deadline - time.monotonic()):
                call, peer, address = key.data
                selector.unregister(call)
                with call:
                    results[peer.name][address] = _greeting_problem(call, peer.greeting) or "ok"
            if all("ok" in own.values() for own in results.values()):
                deadline = min(deadline, time.monotonic() + request.linger)
        for key in list(selector.get_map().values()):
            key.data[0].close()
    return results


def _greeting_problem(call: socket.socket, greeting: str) -> Optional[str]:
    try:
        return None if call.recv(256) == greeting.encode() else "another machine answered"
    except OSError as error:
        return str(error.strerror).lower()

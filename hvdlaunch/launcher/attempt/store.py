"""The one store behind every agent's rendezvous endpoint. Each attempt starts with an empty one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from hvdlaunch.shared.protocol.notices import StoreGet, StorePut, StoreRequest
from hvdlaunch.shared.protocol.orders import StoreDeleted, StoreValue
from hvdlaunch.shared.protocol.record import Message


@dataclass
class _Scope:
    values: dict[str, bytes] = field(default_factory=dict)
    waiting: dict[str, set[str]] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    sent: dict[str, int] = field(default_factory=dict)
    """How many entries of `written` each host has been sent."""

    def unsent_keys(self, host: str) -> list[str]:
        start, self.sent[host] = self.sent.get(host, 0), len(self.written)
        return [key for key in self.written[start:] if key in self.values]


class Store:
    def __init__(self) -> None:
        self._scopes: defaultdict[str, _Scope] = defaultdict(_Scope)

    def handle(self, host: str, request: StoreRequest) -> list[tuple[str, Message]]:
        """Apply a request. Return the replies that are now due, each with its host."""
        name, key, scope = request.scope, request.key, self._scopes[request.scope]
        if isinstance(request, StorePut):
            scope.values[key] = request.blob
            scope.written.append(key)
            value = StoreValue(name, key, request.blob)
            return [(waiter, value) for waiter in sorted(scope.waiting.pop(key, ()))]
        if not isinstance(request, StoreGet):
            # A member deletes after the mesh's barrier, when nobody needs its keys any more.
            scope.values.pop(key, None)
            scope.values.pop(f"rank_{key}", None)
            return [(host, StoreDeleted(name, key))]
        if key in scope.values:
            # A member goes on to read the whole scope, so send that ahead and save the round trips.
            keys = [*(each for each in scope.unsent_keys(host) if each != key), key]
            return [(host, StoreValue(name, each, scope.values[each])) for each in keys]
        if request.wait:
            scope.waiting.setdefault(key, set()).add(host)
            return []
        return [(host, StoreValue(name, key))]

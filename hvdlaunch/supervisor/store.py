"""The one store behind every agent's rendezvous endpoint. Each attempt starts with an empty one."""

from __future__ import annotations

from hvdlaunch.wire import Message

REQUESTS = ("put", "get", "delete")


class Store:
    def __init__(self) -> None:
        self._values: dict[tuple[str, str], bytes] = {}
        self._waiting: dict[tuple[str, str], set[str]] = {}

    def handle(self, host: str, request: Message) -> list[tuple[str, Message]]:
        """Apply a request. Returns the replies that are now due, each with its host."""
        scope, key = place = request["scope"], request["key"]
        reply: Message = {"type": "value", "scope": scope, "key": key}
        if request["type"] == "delete":
            # A member deletes after the mesh's barrier, when nobody needs its keys any more.
            self._values.pop(place, None)
            self._values.pop((scope, f"rank_{key}"), None)
            return [(host, {**reply, "type": "deleted"})]
        if request["type"] == "put":
            reply["blob"] = self._values[place] = request["blob"]
            return [(waiter, reply) for waiter in sorted(self._waiting.pop(place, ()))]
        if place in self._values:
            reply["blob"] = self._values[place]
        elif request["wait"]:
            self._waiting.setdefault(place, set()).add(host)
            return []
        return [(host, reply)]

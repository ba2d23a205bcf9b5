"""The frames that pass between the launcher, its agents, their keepers and the ranks.

A frame is one line of JSON with a "type". Bytes travel in its "blob": raw after the line, which
then gives their "length", or, on links that only carry text, as "base64" inside the line.
docs/architecture.md lists the messages.
"""

import base64
import json
import os
from typing import Any, Dict, List, Optional

Message = Dict[str, Any]

MAX_FRAME = 16 << 20
HEARTBEAT_SECONDS = 2.0
SILENT_BEATS = 10
"""A peer is lost after this many of our own heartbeats without a byte from it. Counting beats,
not seconds, lets a job that was suspended as a whole carry on."""

HOROVOD_THREAD = "horovod-thread"
"""The name that the hook gives to Horovod's threads, by which the agent knows them."""
STACK_SIGNAL_OFFSET = 7
"""From SIGRTMIN: the signal at which a rank dumps its stacks. No script is likely to use it."""


class WireError(Exception):
    """The other end sent something that is not a frame."""


def encode(message: Message, text: bool = False) -> bytes:
    head = dict(message)
    blob: Optional[bytes] = head.pop("blob", None)
    tail = b""
    if blob is not None and text:
        head["base64"] = base64.b64encode(blob).decode("ascii")
    elif blob is not None:
        head["length"] = len(blob)
        tail = blob
    return json.dumps(head, separators=(",", ":")).encode("ascii") + b"\n" + tail


class Decoder:
    """Turns bytes, however they are cut up, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._searched = 0
        self._awaiting_blob: Optional[Message] = None

    def feed(self, data: bytes) -> List[Message]:
        self._buffer += data
        messages: List[Message] = []
        while True:
            message = self._awaiting_blob or self._next_line()
            if message is None:
                return messages
            if "length" in message:
                if len(self._buffer) < message["length"]:
                    self._awaiting_blob = message
                    return messages
                message["blob"] = self._take(message.pop("length"))
                self._awaiting_blob = None
            messages.append(message)

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        self._searched = 0
        return taken

    def _next_line(self) -> Optional[Message]:
        end = self._buffer.find(b"\n", self._searched)
        if end < 0:
            self._searched = len(self._buffer)
            if self._searched > MAX_FRAME:
                raise WireError("a frame is too long")
            return None
        line = self._take(end + 1)
        try:
            message: Message = json.loads(line.decode("ascii"))
            length = message.get("length", 0)
            if "base64" in message:
                message["blob"] = base64.b64decode(message.pop("base64"))
            if (
                isinstance(message["type"], str)
                and type(length) is int
                and 0 <= length <= MAX_FRAME
            ):
                return message
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise WireError(f"not a frame: {line[:80]!r}")


def to_native(text: str) -> str:
    """Text from the wire, as this process must spell it for the system to get the same bytes.

    Python 3.6 in the C locale, as in most containers, would otherwise refuse all but ASCII.
    """
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def to_native_env(env: Dict[str, str]) -> Dict[str, str]:
    return {to_native(name): to_native(value) for name, value in env.items()}


def from_native(text: str) -> str:
    return os.fsencode(text).decode("utf-8", "surrogateescape")

"""Read a spec or a hostfile as text, however an editor saved it."""

import json

from hvdlaunch.errors import UsageError

MAX_BYTES = 1_000_000


def read_text(path: str, what: str) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read the {what} {path}: {error.strerror}", "check the path"
        ) from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, too large for a {what}", "check the path")
    # Bytes that are not UTF-8 are harmless in a comment. Each reader refuses them elsewhere.
    text = raw.decode(json.detect_encoding(raw), "replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file in UTF-8", f"save the {what} as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")

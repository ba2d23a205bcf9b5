"""Open a manifest as UTF-8 with newlines, whatever it was saved as."""

import codecs
import gzip
import io
import json
import re
import tempfile
import zlib
from typing import IO, Any

from hvdlaunch.errors import UsageError

_SAMPLE_BYTES = 1 << 16
_GZIP = b"\x1f\x8b"
_IN_THE_SCRIPT = "leave out --data, and let --auto or hl.shard share out what the script loads"
_NOT_TEXT = {
    b"PK\x03\x04": ("a zip archive, an .npz file or an Excel workbook", "save its rows as CSV"),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", "save it as CSV"),
    b"BZh91AY": ("compressed with bzip2", "unpack it, or compress it with gzip"),
    b"\xfd7zXZ": ("compressed with xz", "unpack it, or compress it with gzip"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "unpack it, or compress it with gzip"),
    b"PAR1": ("a Parquet file", "export it as CSV or JSON Lines, or " + _IN_THE_SCRIPT),
    b"\x93NUMPY": ("a NumPy array", _IN_THE_SCRIPT),
    b"\x89HDF": ("an HDF5 file", _IN_THE_SCRIPT),
}


def is_gzipped(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_GZIP)) == _GZIP


def open_unpacked(path: str) -> Any:
    return gzip.open(path) if is_gzipped(path) else open(path, "rb")


def open_utf8(path: str) -> IO[bytes]:
    """Return a file with a descriptor, positioned after any byte order mark."""
    try:
        with open_unpacked(path) as file:
            sample = file.read(_SAMPLE_BYTES)
            encoding = json.detect_encoding(sample)
            text = sample.decode(encoding, "replace")
            _refuse_binary(path, sample, text)
            has_newlines = "\n" in text or "\r" not in text
            if not (encoding.startswith("utf-8") and has_newlines) or is_gzipped(path):
                file.seek(0)
                return _copy(io.TextIOWrapper(file, encoding, newline=None), path)
        plain = open(path, "rb")  # noqa: SIM115 - it is the result
        plain.seek(len(codecs.BOM_UTF8) * (encoding == "utf-8-sig"))
        return plain
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None)
        fix = "check the path" if reason else "copy or compress it again"
        raise UsageError(f"cannot read {path}: {reason or error}", fix) from None


def _refuse_binary(path: str, sample: bytes, text: str) -> None:
    for magic, (what, fix) in _NOT_TEXT.items():
        if sample.startswith(magic) and (magic != b"PAR1" or "\x15" in text):
            raise UsageError(f"{path} is {what}, not a text manifest", fix)
    if "\0" in text or len(re.findall("[\x02-\x08\x0e-\x19]", text)) > 2 + len(text) / 50:
        raise UsageError(
            f"{path} is not text",
            "give CSV, TSV, JSON Lines or plain text in UTF-8, or TFRecord files; or "
            + _IN_THE_SCRIPT,
        )


def _copy(text: io.TextIOWrapper, path: str) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - it is the result
    try:
        for block in iter(lambda: text.read(1 << 20), ""):
            copy.write(block.encode())
    except UnicodeError:
        copy.close()
        raise UsageError(f"{path} is not valid {text.encoding}", "save it as UTF-8") from None
    copy.seek(0)
    return copy

"""Open a manifest as UTF-8 with newlines, whatever it was saved as."""

import codecs
import io
import tempfile
from typing import IO, Optional

from hvdlaunch.errors import UsageError

_SAMPLE_BYTES = 1 << 16
_NOT_TEXT = {
    b"\x1f\x8b": ("compressed with gzip", "unpack it first"),
    b"PK\x03\x04": ("a zip archive or an Excel workbook", "save it as CSV"),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", "save it as CSV"),
    b"PAR1": ("a Parquet file", "export it as CSV or JSON Lines"),
}


def open_utf8(path: str) -> IO[bytes]:
    """Return a seekable file, positioned after any byte order mark."""
    try:
        file = open(path, "rb")  # noqa: SIM115 - it is the result
        sample = file.read(_SAMPLE_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "check the path") from None
    wide = _wide_encoding(sample)
    if not wide and not _is_foreign(sample) and (b"\n" in sample or b"\r" not in sample):
        file.seek(len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0)
        return file
    with file:
        for magic, (what, fix) in _NOT_TEXT.items():
            if sample.startswith(magic):
                raise UsageError(f"{path} is {what}, not a text manifest", fix)
        if not wide and b"\0" in sample:
            raise UsageError(
                f"{path} is not text", "give a CSV, TSV, JSON Lines or plain text file"
            )
        file.seek(0)
        return _transcoded(io.TextIOWrapper(file, wide or "utf-8-sig"), path)


def _is_foreign(sample: bytes) -> bool:
    return b"\0" in sample or sample.startswith(tuple(_NOT_TEXT))


def _wide_encoding(sample: bytes) -> Optional[str]:
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, newline in (("utf-16-le", b"\n\0"), ("utf-16-be", b"\0\n")):
        high, low = (sample[1:64:2], sample[:64:2])[:: 1 if encoding.endswith("le") else -1]
        if newline in sample and high.count(0) > len(high) / 2 and 0 not in low:
            return encoding
    return None


def _transcoded(text: io.TextIOWrapper, path: str) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - it is the result
    try:
        for block in iter(lambda: text.read(1 << 20), ""):
            copy.write(block.encode())
    except UnicodeError:
        copy.close()
        raise UsageError(f"{path} is not valid {text.encoding}", "save it as UTF-8") from None
    copy.seek(0)
    return copy

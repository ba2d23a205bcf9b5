"""Cut a rank's output into whole lines, and its progress bars into occasional snapshots."""

MAX_LINE = 1 << 20
SNAPSHOT_SECONDS = 2.0
UNFINISHED_SECONDS = 10.0


def _last_drawn(line: bytes) -> bytes:
    """Return what a terminal would show of a line that carriage returns have redrawn."""
    return line.rstrip(b"\r\b").rpartition(b"\r")[2]


class Lines:
    """Each method returns zero or more lines, every one ending in a newline."""

    def __init__(self, now: float) -> None:
        self._partial = b""
        self._since = now  # when the partial line began, or was last shown
        self._shown = b""

    def feed(self, data: bytes, now: float) -> bytes:
        head, newline, rest = data.rpartition(b"\n")
        whole = b""
        if newline:
            whole, self._partial = self._partial + head + newline, b""
            if b"\r" in whole:
                whole = b"\n".join(map(_last_drawn, whole.split(b"\n")))
            if self._shown and whole.startswith(self._shown + b"\n"):
                whole = whole[len(self._shown) + 1 :]
            self._shown = b""
        if not self._partial:
            self._since = now
        self._partial += rest
        redrawn = self._partial.rstrip(b"\r\b").rfind(b"\r")
        if redrawn > 0:
            self._partial = self._partial[redrawn:]
        while len(self._partial) > MAX_LINE:
            cut = MAX_LINE
            while cut > MAX_LINE - 3 and self._partial[cut] & 0xC0 == 0x80:
                cut -= 1  # not inside a character
            whole += self._partial[:cut] + b"\n"
            self._partial = self._partial[cut:]
        return whole

    def tick(self, now: float) -> bytes:
        """Show what has waited too long for its newline."""
        if b"\r" not in self._partial:
            return self.finish() if now - self._since >= UNFINISHED_SECONDS else b""
        if now - self._since < SNAPSHOT_SECONDS:
            return b""
        self._since = now
        return self._snapshot()

    def finish(self) -> bytes:
        last = self._snapshot()
        self._partial = self._shown = b""
        return last

    def _snapshot(self) -> bytes:
        drawn = _last_drawn(self._partial)
        if not drawn or drawn == self._shown:
            return b""
        self._shown = drawn
        return drawn + b"\n"

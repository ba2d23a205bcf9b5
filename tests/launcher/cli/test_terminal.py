"""The live view and `--debug-rank`, on a real terminal device."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import termios

import pyte
import pytest

from hvdlaunch.launcher.liveview import render
from tests.support.launching import wait_until


class Terminal:
    def __init__(self, site, *arguments, env=None):
        self.ours, theirs = pty.openpty()
        self.screen, self.raw = pyte.Screen(100, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(100)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.launch = site.start(*arguments, env={"TERM": "xterm", **(env or {})}, **streams)
        os.close(theirs)

    def resize(self, columns):
        """Wrap long rows, as most terminals do. The cursor stays with its row."""
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        rows, place = self.rows(), self.screen.cursor.y
        wrapped = [re.findall(f".{{1,{columns}}}", row) or [""] for row in rows]
        self.screen.reset()
        self.screen.resize(24, columns)
        self._stream.feed("\r\n".join(part for row in wrapped for part in row).encode())
        self.screen.cursor_position(1 + sum(map(len, wrapped[:place])), 1)

    def rows(self):
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip().split("\n")

    def wait_for(self, text):
        def is_shown():
            while select.select([self.ours], [], [], 0.05)[0]:
                try:
                    data = os.read(self.ours, 1 << 16)
                except OSError:
                    break
                self.raw += data
                self._stream.feed(data)
            return text in "\n".join(self.rows())

        try:
            wait_until(is_shown, 90)
        except AssertionError:
            pytest.fail(f"no {text!r} in\n" + "\n".join(self.rows()))

    def type(self, text):
        os.write(self.ours, text.encode())


@pytest.mark.parametrize("colour", [True, False])
def test_the_live_view_stays_under_the_output_and_leaves_nothing_behind(local, colour):
    script = "echo one; until [ -e go ]; do sleep 0.1; done; echo two; sleep 100"
    env = {"NO_COLOR": "" if colour else "1"}
    terminal = Terminal(local, "train", "--name", "n", "sh", "-c", script, env=env)
    terminal.wait_for("localhost  1 rank running")
    assert [row.strip() for row in terminal.rows()[-4:-1]] == ["[localhost:0] one", "", "running"]
    terminal.resize(20)
    local.write("go", "")
    terminal.wait_for("] two")
    terminal.launch.process.send_signal(signal.SIGINT)
    terminal.launch.finish(130)
    terminal.wait_for("aborted")
    assert "running" not in "".join(terminal.rows())
    assert (b"\x1b[7m" in terminal.raw) == colour


def test_the_view_fits_any_window():
    progress = {"epoch": 2, "epochs": 9, "done": 0.2, "seconds_left": 3725, "step": 1200}
    progress |= {"loss": 0.25, "examples_per_second": 5120.0, "hosts": {"[red]a": "lost"}}
    text = "\n".join(render("running", progress, (80, 24), colour=False))
    for part in (
        "epoch 2/9",
        "1:02:05 left",
        "step 1,200",
        "loss 0.25",
        "5,120 ex",
        "[red]a  lost",
    ):
        assert part in text
    for width in range(2, 120):
        lines = render("running", progress, (width, 5), colour=False)
        assert len(lines) <= 2
        assert all(len(line) < width for line in lines)


SCRIPT = """import os, time
secret = 40 + int(os.environ["HOROVOD_RANK"])
breakpoint()
if secret == 41:
    open("answer", "w").write(input("Name? "))
while not os.path.exists("answer"):
    time.sleep(0.1)
"""


def test_a_rank_on_another_host_gets_the_terminal(head):
    head.write("stop.py", SCRIPT)
    options = ["-H", "a,b", "--debug-rank", "1", "--hang-timeout", "1"]
    terminal = Terminal(head, "train", *options, "stop.py")
    terminal.wait_for("(Pdb)")
    terminal.type("import time; time.sleep(3); print(secret + 1000)\n")
    terminal.wait_for("1041")
    terminal.type("c\n")
    terminal.wait_for("Name?")
    terminal.type("Zoë\n")
    terminal.launch.finish(0)
    assert (head.folder / "answer").read_text() == "Zoë"


def test_the_others_wait_in_a_collective_for_a_preloaded_rank(local, horovod):
    local.write(
        "stop.py",
        "import horovod.tensorflow as hvd\nhvd.init()\nbreakpoint()\n"
        "print('sum', hvd.allgather_object(1))",
    )
    options = ["-np", "2", "--debug-rank", "1", "--hang-timeout", "2"]
    terminal = Terminal(local, "train", *options, "stop.py")
    terminal.wait_for("(Pdb)")
    terminal.type("import time; time.sleep(8)\nc\n")
    terminal.wait_for("2 ranks finished")
    terminal.launch.finish(0)
    assert b"warning" not in terminal.raw


@pytest.mark.parametrize("call", ["breakpoint()", "input()", "import pdb; pdb.set_trace(); id(0)"])
def test_a_rank_without_the_terminal_names_the_flag(local, call):
    code = f"import os\nif os.environ['HOROVOD_RANK'] == '1':\n    {call}\n    print()"
    done = local.start("train", "-np", "2", "python", "-c", code).finish()
    assert done.status
    assert "add --debug-rank 1" in done.err

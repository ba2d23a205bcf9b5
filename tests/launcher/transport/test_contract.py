"""What holds however the hosts are reached. Each test runs over every transport."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.launching import SCRIPTS, job_processes, wait_until

AWKWARD = [
    *("two words", "", "it's", '"quoted"', "$HOME `id` $(id)", "line\nbreak", "back\\slash"),
    *("!history", "*", "; exit 3", "naïve 語", '{"json": {"a": 1}}', os.fsdecode(b"\xff\xfe")),
    "x" * 5000,
]


def test_arguments_and_variables_arrive_byte_for_byte(site):
    settings = [word for i, text in enumerate(AWKWARD) for word in ("-x", f"V{i}={text}")]
    folder = site.folder / "it's $ünïcode"
    folder.mkdir()
    done = site.start_four("--workdir", folder, *settings, SCRIPTS / "show.py", *AWKWARD).finish(0)
    for rank in range(4):
        (line,) = done.lines(rank)
        seen = json.loads(line)
        assert seen["arguments"] == [os.fsencode(word).hex() for word in AWKWARD]
        for i, text in enumerate(AWKWARD):
            assert seen["env"][f"V{i}"].encode("latin-1") == os.fsencode(text)
        assert seen["cwd"].encode("latin-1") == bytes(folder)
        assert seen["env"]["HOROVOD_RANK"] == seen["env"]["HVDLAUNCH_RANK"] == str(rank)
        assert seen["input"] == ""


def test_output_is_whole_lines_on_its_own_stream_and_in_the_logs(site):
    site.write(
        "talk.py",
        "import os\n"
        "rank = os.environ['HOROVOD_RANK'].encode()\n"
        "for n in range(3000):\n"
        "    os.write(1, b'line %d ' % n); os.write(1, b'of ' + rank * 50 + b'\\n')\n"
        "os.write(2, b'bad \\xff\\x00 bytes\\n')\n"
        "os.write(1, b'y' * 200000 + b'\\nno newline')\n",
    )
    done = site.start_four("--name", "n", "talk.py").finish(0)
    assert len(done.out.splitlines()) == 4 * 3002
    for rank in range(4):
        expected = [f"line {n} of {str(rank) * 50}" for n in range(3000)]
        assert done.lines(rank) == [*expected, "y" * 200000, "no newline"]
        assert f":{rank}] bad \ufffd bytes\n" in done.err
        log = (site.folder / f".hvdlaunch/runs/n/attempt-0/rank-{rank}.log").read_bytes()
        assert log.count(b"\n") == 3002
        assert b"bad \xff\x00 bytes\n" in log


def test_shards_are_disjoint_equal_and_complete(site):
    site.write("dätä.txt", "".join(f"röw {n}\n" for n in range(10)))
    done = site.start_four("--data", "train=dätä.txt", "cat", "{data.train}").finish(0)
    assert [len(done.lines(rank)) for rank in range(4)] == [3] * 4
    assert set(done.lines()) == {f"röw {n}" for n in range(10)}
    assert "10 rows, 3 for each rank; 2 rows repeated" in done.err


def agents():
    return sorted(pid for pid, words in job_processes().items() if words.endswith("-agent "))


def keepers():
    """Those of ranks. Under MPI, mpirun and orted have keepers too."""
    ranks = (
        pid
        for pid, words in job_processes().items()
        if words.startswith("/bin/sh /") and "family" in words
    )
    parents = {
        int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) for pid in ranks
    }
    return sorted(pid for pid in parents if "hvdlaunch-keeper" in job_processes().get(pid, ""))


FAULTS = {
    "a rank fails": (lambda site, launch: site.write("fail-3", ""), 42, "rank 3 on"),
    "Ctrl-C": (lambda site, launch: launch.process.send_signal(signal.SIGINT), 130, "aborted"),
    "launcher killed": (lambda site, launch: launch.process.kill(), -9, ""),
    "agent killed": (lambda site, launch: os.kill(agents()[-1], 9), 69, "was lost"),
    "keeper killed": (lambda site, launch: os.kill(keepers()[-1], 9), 137, "SIGKILL"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_outlives_an_abort_by_five_seconds(site, fault):
    act, status, words = FAULTS[fault]
    launch = site.start_four(SCRIPTS / "family.sh").wait_for("] up", 4)
    wait_until(lambda: sum(w.startswith("sleep 120") for w in job_processes().values()) == 8)
    act(site, launch)
    wait_until(lambda: not job_processes(), 5, "the end of every process")
    assert words in launch.finish(status).err


def test_a_drain_sends_sigterm_at_once_and_is_never_a_success(site):
    script = "trap 'sleep 0.3; echo saved; exit 0' TERM; echo up; sleep 100 & wait"
    launch = site.start_four("--name", "n", "sh", "-c", script).wait_for("] up", 4)
    launch.process.terminate()
    started = time.monotonic()
    assert launch.finish(143).lines().count("saved") == 4
    assert time.monotonic() - started < 30
    assert (
        json.loads((site.folder / ".hvdlaunch/runs/n/run.json").read_text())["state"] == "stopped"
    )

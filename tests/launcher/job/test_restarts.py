"""Restarts, and going on without a lost host."""

import json
import os
import time
from pathlib import Path

import pytest

from tests.support.launching import SCRIPTS, job_processes, wait_until

RESUMABLE = SCRIPTS / "resumable.py"


def agent_on(machine):
    return next(
        pid
        for pid, words in job_processes().items()
        if words.endswith("-agent ") and machine.holds(pid)
    )


def test_a_restart_keeps_the_connections_and_changes_the_arguments(head):
    head.write("job.sh", 'echo $(ps -o ppid= -p $PPID) "$@"; [ $HVDLAUNCH_ATTEMPT = 1 ]')
    head.write("hvdlaunch.yaml", "resume_args: {--load: last, --drop: false, --quiet: true}")
    done = head.run(
        "train",
        "-H",
        "a",
        "--max-restarts",
        "1",
        "sh",
        "job.sh",
        "--load",
        "init",
        "--drop=2",
        "--x",
    )
    (agent, *first), (same_agent, *second) = map(str.split, done.lines())
    assert agent == same_agent
    assert (first, second) == (
        ["--load", "init", "--drop=2", "--x"],
        ["--x", "--load", "last", "--quiet"],
    )


def test_restarts_are_counted_and_a_failed_check_is_not_retried(local):
    assert "restarted 1 times" in local.run("train", "--max-restarts", "1", "false", status=1).err
    done = local.run("train", "--max-restarts", "3", "--accumulate", "2", "echo", "ran", status=69)
    assert done.lines() == ["ran"]
    assert "Not restarted: it would fail in the same way" in done.err


@pytest.fixture
def link_to_b(cluster):
    """Off the bridge, packets vanish and no interface notices."""
    yield lambda up: cluster.head.shell("ip link set to-b " + ("master br0" if up else "nomaster"))
    cluster.head.shell("ip link set to-b master br0; ip neighbour flush dev br0")


def test_a_blip_is_survived_and_a_loss_is_noticed_on_both_sides(head, link_to_b):
    watch = "while sleep 0.2; do [ ! -e mark ] || echo marked; done"
    launch = head.start_four("--launcher-timeout", "22", "sh", "-c", watch)
    launch.wait_for("logs are in")
    time.sleep(1)
    link_to_b(False)
    time.sleep(4)
    link_to_b(True)
    head.write("mark", "")
    launch.wait_for("[b:3] marked")
    link_to_b(False)
    wait_until(lambda: not job_processes(), 32, "the end of every process")
    assert "error: b was lost: it sent nothing" in launch.finish(69).err


def test_a_dead_sshd_is_a_lost_host(head, cluster):
    launch = head.start_four(SCRIPTS / "family.sh").wait_for("] up", 4)
    status = Path(f"/proc/{agent_on(cluster['b'])}/status").read_text()
    os.kill(int(status.partition("PPid:")[2].split()[0]), 9)
    wait_until(lambda: not job_processes(), 5, "the end of every process")
    assert "error: b was lost" in launch.finish(69).err


def test_the_job_goes_on_without_its_first_host_and_takes_it_back(head, cluster, horovod):
    launch = head.start_four("--min-ranks", "2", RESUMABLE, "/mnt/shrunk", "wait:4:2")
    launch.wait_for("waiting 0")
    (cluster["a"].home / ".bashrc").write_text("exit 1")
    os.kill(agent_on(cluster["a"]), 9)
    launch.wait_for("going on without a: the effective batch is kept by accumulating 2 steps")
    launch.wait_for("waiting 1")
    cluster.reset()
    assert "going on with a: the effective batch is kept\n" in launch.finish(0).err
    result = json.loads(launch.lines(3)[-1])
    assert result["from"][0] > 4
    assert (result["to"], result["rate"]) == (56, pytest.approx(0.02))


def test_hosts_leave_and_return_and_no_job_starts_from_nothing(head, cluster):
    show = (
        "sh",
        "-c",
        "echo {attempt} {size} {lr}\n"
        "until rm fail-{attempt} 2>/dev/null; do sleep 0.1; done; exit 1",
    )
    options = ("--min-ranks", "2", "--lr", "1")
    shared = head.start_four(*options, *show).wait_for("] 0 4 4.0", 4)
    private = head.start_four(*options, "--workdir", "~", *show).wait_for("] 0 4 4.0", 4)
    (cluster["a"].home / ".bashrc").write_text("exit 1")
    for _ in range(2):
        os.kill(agent_on(cluster["a"]), 9)
        time.sleep(0.3)
    assert "no checkpoint is reachable: rank 0 ran on a" in private.finish(69).err
    assert "the rate is recalculated" in shared.wait_for("] 1 2 2.0", 2).err
    cluster.reset()
    head.write("fail-1", "")
    shared.wait_for("] 2 4 4.0", 4)


def test_a_signal_during_the_clean_up_of_a_failure_prevents_the_restart(local):
    options = ["-np", "2", "--name", "n", "--max-restarts", "5"]
    launch = local.start("train", *options, SCRIPTS / "family.sh").wait_for("] up", 2)
    local.write("fail-1", "")
    events = local.folder / ".hvdlaunch/runs/n/attempt-0/events.jsonl"
    wait_until(lambda: '"exit"' in events.read_text())
    launch.process.terminate()
    assert launch.finish(143).lines() == ["up", "up"]

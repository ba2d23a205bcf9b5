"""A run's state in Slurm, and on a disk that fills up or is tidied."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.launching import HVDLAUNCH, wait_until

UP = ["sh", "-c", "echo up; sleep 100"]
WAIT = "time.sleep(100)"


def status(site, *arguments, **options):
    return json.loads(site.run("status", "--json", *arguments, **options).out)


def test_a_finished_run_that_starts_again_is_starting_and_can_be_stopped(local):
    local.run("train", "--name", "n", "true")
    launch = local.start("train", "--name", "n", "--activate", "sleep 30", "touch", "trained")
    wait_until(lambda: status(local)["state"] == "starting")
    assert f"process {launch.process.pid} on " in local.run("status").out
    assert "stopping n" in local.run("stop").err
    launch.finish(75)
    assert not (local.folder / "trained").exists()
    local.run("train", "--name", "n", "no.py", status=69)
    assert status(local)["state"] == "stopped"


def test_a_failed_check_leaves_no_trace(local):
    local.run("train", "no.py", status=69)
    assert not list(local.folder.iterdir())


def test_stop_never_reaches_another_projects_run(local):
    for name in ("one", "two"):
        (local.folder / name).mkdir()
    one, two = ({"cwd": local.folder / name} for name in ("one", "two"))
    launches = [local.start("train", "--name", "twin", *UP, **each) for each in (one, two)]
    for launch in launches:
        launch.wait_for("] up")
    assert "nothing was stopped" in local.run("stop", "twin", status=2).err
    shutil.rmtree(local.folder / "one/.hvdlaunch")
    local.run("stop", "twin", **one)
    assert "was deleted" in launches[0].finish(75).err or status(local, **one)["state"] == "stopped"
    shutil.rmtree(local.folder / "one/.hvdlaunch")
    assert "no run named twin" in local.run("stop", "twin", status=2, **one).err
    assert status(local, **two)["state"] == "running"


def test_a_deleted_working_directory_changes_no_status(local):
    project = local.folder / "project"
    project.mkdir()
    told = ["--on-finish", f"echo $HVDLAUNCH_STATE > {local.folder}/told"]
    wait = f"echo up; until [ -e {local.folder}/go ]; do sleep 0.1; done"
    launches = [
        local.start("train", "--name", name, *told, "sh", "-c", wait, cwd=project).wait_for("] up")
        for name in ("homeless", "stopped-homeless")
    ]
    shutil.rmtree(project, ignore_errors=True)
    local.run("stop", "stopped-homeless")
    launches[1].finish(75)
    local.write("go", "")
    launches[0].finish(0)
    assert (local.folder / "told").read_text() == "succeeded\n"
    assert status(local, "homeless")["state"] == "succeeded"
    gone = local.spawn("sh", "-c", 'mkdir d; cd d; rmdir ../d; exec "$0" train true', HVDLAUNCH)
    assert "the working directory has been deleted" in gone.finish(2).err


def test_a_full_disk_is_refused_at_the_start_and_survived_later(head, cluster):
    cluster.head.shell("mkdir -p /mnt/full; mount -t tmpfs -o size=200k none /mnt/full")
    fill, env = "cat /dev/zero > /mnt/full/zeros || true", {"XDG_STATE_HOME": "/mnt/full/state"}
    try:
        launch = head.start("train", "--run-dir", "/mnt/full/run", *UP, env=env).wait_for("] up")
        cluster.head.shell(fill)
        refused = head.run("train", "--detach", "--run-dir", "/mnt/full/new", *UP, status=2)
        assert "No space left on device" in refused.err
        head.run("stop", "/mnt/full/run", env=env)
        launch.finish(75)
        assert status(head, "/mnt/full/run", env=env)["state"] == "stopped"
    finally:
        cluster.head.shell("umount -l /mnt/full")


def test_what_cannot_be_written_or_read_gives_one_line(local):
    local.run("train", "--name", "n", "echo", "hello")
    with open("/dev/full", "w") as full:
        for command in ("logs", "status"):
            said = local.run(command, stdout=full, status=69).err
            assert said.startswith("error: cannot write: No space left on device\n  fix:")
            assert len(said.splitlines()) == 2
    folder = local.folder / ".hvdlaunch/runs/n"
    with open(folder / "attempt-0/events.jsonl", "a") as file:
        file.write('{"kind": "chec\n[]\n')
    local.run("fetch")
    record = json.loads((folder / "run.json").read_text())
    for key in ("attempts", "state", "status", "launcher", "spec", "split", "rates", "name"):
        (folder / "run.json").write_text(json.dumps({**record, key: [0.5]}))
        assert "is damaged" in local.run("status", "n", status=2).err
    assert "too long" in local.run("train", "--grace", "1e30", "true", status=2).err
    timeouts = [f"--{name}-timeout=1e30" for name in ("connect", "hang", "launcher")]
    local.run("train", *timeouts, "true")


def test_stacks_come_after_tmp_was_tidied(local):
    local.write("horovod.py", "")
    local.write(
        "wait.py", "import horovod, os, time\nprint(os.environ['HVDLAUNCH_SOCKET'])\n" + WAIT
    )
    launch = local.start("train", "--no-preload", "wait.py")
    launch.wait_for("/hook")
    assert "wait.py" in status(local, "--stacks")["stacks"]
    shutil.rmtree(Path(launch.lines()[0]).parent)
    assert "wait.py" in status(local, "--stacks")["stacks"]
    assert status(local)["state"] == "running"


@pytest.mark.parametrize("name", ["hvdlaunch.yml", "hvdlaunch.yaml"])
def test_the_spec_is_read_under_either_name(local, name):
    local.write(name, "ranks: 3")
    assert json.loads(local.run("plan", "--offline", "--json").out)["size"] == 3


def test_a_queued_job_is_seen_and_stopped(login, slurm):
    for options in (["--name", "n"], []):
        job = login.run("sbatch", "--parsable", "--hold", *options, "true").out.strip()
        assert (status(login)["state"], status(login)["slurm_jobs"]) == ("queued", [job])
        login.run("stop")
        assert slurm.job(job)["JobState"] == "CANCELLED"
        assert status(login)["state"] == "stopped"


def test_a_stop_holds_during_a_drain_and_after_a_requeue(login, slurm):
    rank = 'trap "touch draining; sleep 2; exit" TERM; touch up; while :; do sleep 0.1; done'
    for is_requeued in (False, True):
        job = login.run("sbatch", "--parsable", "sh", "-c", rank).out.strip()
        wait_until((login.folder / "up").exists)
        slurm("scancel", "--batch", f"--signal={signal.SIGUSR1.value}", job)
        wait_until((login.folder / "draining").exists)
        if is_requeued:
            slurm.wait(job, "PENDING")
            assert status(login)["state"] == "queued"
        login.run("stop")
        ended = slurm.wait(job, seconds=20)
        assert (ended["JobState"], ended["Restarts"]) == (
            ("CANCELLED", "1") if is_requeued else ("FAILED", "0")
        )
        subprocess.run(["rm", "up", "draining"], cwd=login.folder, check=True)

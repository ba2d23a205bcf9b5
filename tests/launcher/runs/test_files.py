"""The user's files in a run's folder, each run's own results, and what `fetch` brings."""

import json
import re

from tests.support.launching import wait_until

THERE = ["-H", "a", "--workdir", "~"]


def test_a_run_dir_keeps_what_it_holds(local):
    names = ["control/stop", "lock", "head.json", "attempt-0/plan.json", "run.json.partial"]
    for name in names:
        local.write(name, "mine")
    launch = local.start("train", "--run-dir", ".", "sh", "-c", "echo {run_dir}; sleep 100")
    assert launch.wait_for("] /").lines() == [str(local.folder)]
    local.run("stop", ".")
    launch.finish(75)
    local.run("train", "--run-dir", ".", "echo", "again")
    assert local.run("logs", ".").lines() == ["again"]
    assert json.loads(local.run("status", "--json").out)["attempt"] == 1
    assert [(local.folder / name).read_text() for name in names] == ["mine"] * len(names)


def test_a_log_holds_the_bytes_unchanged(local):
    done = local.run("train", "--name", "n", "printf", r"a\r\nb\rc\rlast")
    log = local.folder / ".hvdlaunch/runs/n/attempt-0/rank-0.log"
    assert log.read_bytes() == b"a\r\nb\rc\rlast"
    assert done.lines() == local.run("logs").lines() == ["a", "last"]


def test_fetch_copies_whole_files_and_names_the_others(head, cluster):
    script = (
        "cd {run_dir}; mkdir -p shards ~/elsewhere; echo 0 > shards/model-0.bin;"
        "echo 1 > ~/elsewhere/c;"
        "ln -s ~/elsewhere ckpt; echo whole > model; exec 3> log; echo 1 >&3; echo up;"
        "until [ -e go ]; do sleep 0.1; done; exec 4> model; echo half >&4; echo 2 >&3; sleep 100"
    )
    head.start("train", *THERE, "--name", "n", "sh", "-c", script).wait_for("] up")
    here, there = head.folder / ".hvdlaunch/runs/n/hosts/a", cluster["a"].home / ".hvdlaunch/runs/n"
    assert "ckpt is left out: it is a link" in head.run("fetch", status=69).err
    assert (here / "shards/model-0.bin").read_text() == "0\n"
    (there / "go").touch()
    wait_until(lambda: (there / "log").read_text() == "1\n2\n")
    said = head.run("fetch", "--path", ".hvdlaunch/runs/n/ckpt", status=69).err
    assert "model is left out" in said
    found = [(here / name).read_text() for name in ("model", "log", "ckpt/c")]
    assert found == ["whole\n", "1\n2\n", "1\n"]


def test_each_run_keeps_its_own_results(head, cluster):
    def train(name, *options):
        return head.run("train", *THERE, "--name", name, *options, "sh", "-c", save, name).err

    save = "mkdir -p /mnt/scratch; ln -sfn /mnt/scratch out; echo $0 > out/model"
    for name in "AB":
        train(name)
    assert "out/model on a (2 bytes) is too large" in train("C", "--keep-limit", "0")
    assert "is the run C's only copy" in train("D")
    for name in "ABD":
        head.run("fetch", name)
        copy = head.folder / f".hvdlaunch/runs/{name}/hosts/a/out/model"
        assert copy.read_text() == f"{name}\n"
    assert "has changed since the run ended" in head.run("fetch", "C", status=69).err
    assert "A has results already" in train("A")
    (earlier,) = cluster["a"].home.glob(".hvdlaunch/runs/A/results-*/before-attempt-1/a/out/model")
    assert earlier.read_text() == "A\n"
    save += "; exit 1"
    for name in "EFE":
        said = head.run("train", *THERE, "--name", name, "sh", "-c", save, name, status=1).err
    assert "the run F has overwritten this run's out/model on a" in said
    assert not (head.folder / ".hvdlaunch/runs/C/hosts/a/out/model").exists()


def test_results_beyond_the_search_are_reported(local):
    assert "too many files" not in local.run("train", "touch", "one").err
    said = local.run("train", "sh", "-c", "mkdir out; cd out; seq 5001 | xargs touch").err
    assert "if the run wrote out/" in said


def test_a_run_without_copies_is_named_before_another_may_overwrite_its_files(local):
    def warnings(*arguments):
        return re.findall(r"the run first of s.py is (\w+)", local.run("train", *arguments).err)

    local.write("s.py", "import sys, time; print('up'); time.sleep(100 * ('wait' in sys.argv))")
    first = local.start("train", "--name", "first", "s.py", "wait").wait_for("] up")
    assert warnings("s.py") == ["running"]
    assert warnings("s.py", "{run_dir}") == warnings("true") == []
    local.run("stop", "first")
    first.finish(75)
    assert warnings("s.py") == []
    first = local.start("resume", "first").wait_for("] up")
    first.process.kill()
    first.finish()
    assert [warnings("s.py"), warnings("s.py")] == [["lost"], []]


def test_a_lost_runs_copy_is_not_replaced_by_a_later_runs_file(head):
    script = ["sh", "-c", "echo $0 > lost.txt; echo up; [ $0 = M ] || sleep 100"]
    launch = head.start("train", *THERE, "--name", "L", *script, "L").wait_for("] up")
    head.run("fetch", "--path", "lost.txt")
    launch.process.kill()
    head.run("stop")
    head.run("train", *THERE, *script, "M")
    assert "is kept" in head.run("fetch", "L", "--path", "lost.txt", status=69).err
    assert (head.folder / ".hvdlaunch/runs/L/hosts/a/lost.txt").read_text() == "L\n"


def test_a_run_beside_it_does_not_replace_a_saved_model(local, horovod):
    local.write(
        "saver.py",
        "import keras, os, sys, time\n"
        "keras.Sequential([keras.Input((1,))], name=sys.argv[1]).save('model.keras')\n"
        "print('saved')\n"
        "while sys.argv[1] == 'first' and not os.path.exists('.go'): time.sleep(0.1)\n",
    )
    first = local.start("train", "--name", "first", "saver.py", "first").wait_for("saved")
    local.run("train", "--name", "second", "saver.py", "second")
    local.write(".go", "")
    first.finish(0)
    for name in ("first", "second"):
        (copy,) = local.folder.glob(f".hvdlaunch/runs/{name}/results-*/localhost/model.keras")
        assert f'"name": "{name}"'.encode() in copy.read_bytes()

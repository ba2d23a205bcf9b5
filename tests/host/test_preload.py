"""Forked ranks behave as cold ones, and ranks start cold wherever they might not."""

import json
import sys

import pytest

from hvdlaunch.host.probes.preloadable import decide
from hvdlaunch.shared.protocol.onhost import Assignment, Import
from tests.support import needs, nvidia_smi
from tests.support.launching import SCRIPTS

TF = "import tensorflow as tf\n"


def preloaded(site, name, attempt=0):
    events = site.folder / f".hvdlaunch/runs/{name}/attempt-{attempt}/events.jsonl"
    found = map(json.loads, events.read_text().splitlines())
    return [event["detail"]["preloaded"] for event in found if event["kind"] == "spawned"]


def test_both_ways_give_the_same_results(local, horovod):
    seen = {}
    for name, options in (("cold", ["--no-preload"]), ("forked", [])):
        done = local.run(
            "train", "-np", "2", "--name", name, *options, SCRIPTS / "introspect.py", "é"
        )
        assert preloaded(local, name) == [name == "forked"]
        assert done.lines(1)[1:] == ["late thread", "exit hook"]
        assert (local.folder / "unflushed-1").read_text() == "kept"
        seen[name] = [json.loads(done.lines(rank)[0]) for rank in range(2)]
    for cold, forked in zip(seen["cold"], seen["forked"], strict=True):
        assert forked["same"] == cold["same"]
    summaries = [path.read_bytes() for path in local.folder.glob("summaries-*/*")]
    assert len({b"never flushed" in each for each in summaries}) == 1
    first, second = (rank["draws"] for rank in seen["forked"])
    assert all(one != other for one, other in zip(first, second, strict=True))


@pytest.fixture
def library(request, local):
    """A `tensorflow` that is quick to import, and counts its imports."""
    code = "import multiprocessing, sys\nopen('imports', 'a').write('x')\n"
    code += "print('loading', file=sys.stderr)\n"
    local.write("venv/tensorflow/__init__.py", code)
    python = needs.interpreter(request.param) if hasattr(request, "param") else sys.executable
    local.spawn(python, "-m", "venv", "--without-pip", "env").finish(0)
    packages = next((local.folder / "env/lib").glob("python*/site-packages"))
    (packages / "library.pth").write_text(str(local.folder / "venv"))
    return "--python", local.folder / "env/bin/python", "--name", "run", "-np", "2"


@pytest.mark.parametrize("library", [".venv", ".venv-py36"], indirect=True)
def test_a_restart_forks_again_and_a_failure_reads_as_ever(local, library):
    local.write("job.py", TF + "import os\nassert os.environ['HVDLAUNCH_ATTEMPT'] == '1', 'once'\n")
    done = local.run("train", *library, "--max-restarts", "1", "job.py")
    assert preloaded(local, "run", 1) == [True]
    assert (local.folder / "imports").read_text() == "x"
    assert "[localhost:0] loading" in done.err
    assert "AssertionError: once" in done.err
    assert "preload" not in done.err.replace(str(local.folder), "")


@pytest.mark.parametrize("command", [["-m", "tools.job"], ["-u", "tools/job.py"]])
def test_modules_spawned_children_and_exit_statuses(local, library, command):
    local.write("tools/__init__.py", "")
    local.write(
        "tools/job.py",
        f"import multiprocessing, sys\n{TF}class Row(str): pass\n"
        "def name(_):\n    return Row(__name__)\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(pool.map(name, [0]), sys.argv, sys.path[0], __package__)\n"
        "    sys.exit(7)\n",
    )
    alone = local.spawn(library[1], *command, "x").finish(7)
    done = local.run("train", *library[:-2], "python", *command, "x", status=7)
    assert preloaded(local, "run") == [True]
    assert done.lines() == alone.out.splitlines()


@pytest.mark.parametrize(
    ("script", "importing", "gpus", "why"),
    [
        ("import os\nos.environ['TF_X'] = str(1)\n" + TF, "", 0, "job.py:2 could set a variable"),
        (TF, "import threading\nthreading.Timer(0.5, int).start()", 0, "starts a thread"),
        (TF, "import os\nos.environ['HVDLAUNCH_SOCKET']", 0, "failed with KeyError"),
        (TF, "", 2, "a forked process could not compute on a GPU"),
    ],
)
def test_a_cold_start_says_why(local, library, script, importing, gpus, why):
    local.write("job.py", script)
    local.write("venv/tensorflow/__init__.py", importing)
    done = local.run("train", *library, "job.py", env=nvidia_smi.on_path(local, gpus))
    assert preloaded(local, "run") == [False]
    assert why in done.err


@pytest.mark.parametrize("library", [".venv", ".venv-py36"], indirect=True)
def test_an_interpreter_by_path_imports_with_the_scripts_variables(local, library):
    local.write("venv/tensorflow/__init__.py", "import os\nSEEN = list(map(os.getenv, 'ABCD'))")
    local.write(
        "job.py",
        "import os\nbefore = os.getenv('A')\nos.environ['A'] = '1'\n"
        "os.environ.setdefault('B', '2')\nos.environ.update({'C': '3'})\n"
        f"{TF}os.environ['D'] = '4'\nprint(before, tf.SEEN, list(map(os.getenv, 'ABCD')))",
    )
    command = library[1], "-u", "job.py"
    alone = local.spawn("env", "B=given", *command).finish(0)
    done = local.run("train", *library[2:], "-x", "B=given", *command)
    assert preloaded(local, "run") == [True]
    assert done.lines(1) == alone.out.splitlines()
    assert alone.out.startswith("None ['1', 'given', '3', None]")


def test_an_import_that_hangs_is_a_hang(local, library):
    local.write("job.py", TF)
    local.write("venv/tensorflow/__init__.py", "import time\ntime.sleep(100)")
    local.run("train", *library, "--hang-timeout", "1", "job.py", status=124)


def decision(folder, script, **others):
    for name, text in {"job": script, **others}.items():
        (folder / f"{name}.py").write_text(text)
    return decide([sys.executable, str(folder / "job.py")], "")


@pytest.mark.parametrize(
    "ahead",
    [
        "import os\nos.environ.setdefault('A', os.sep)",
        "import os\nos.environ['A'] = 1",
        "import os\nos.environ['A'] = os.environ['B'] = '1'",
        "import os\nos.environ.update(os.environ)",
        "import os\nif os.sep:\n    os.environ['A'] = '1'",
        "from os import environ\nenviron |= {}",
        "from os import putenv as p\nx = p('A', '1')",
        "import os\ndel os.environ['A']",
        "import os\nclass C:\n    os.environ['A'] = '1'",
        "import os\ndef f(x=os.putenv('A', '1')): pass",
        "import sys\nsys.path.insert(0, 'elsewhere')",
        "import os\nlist(map(os.putenv, 'A', '1'))",
        "import os\ndef print(): os.putenv('A', '1')\nprint()",
        "import dotenv",
        "import settings",
        "from settings import A",
        "try:\n    import settings\nexcept ImportError:\n    pass",
        "import queue",
        "exec('')",
    ],
)
def test_what_could_set_a_variable_forbids_preloading(tmp_path, ahead):
    found = decision(
        tmp_path, f"{ahead}\n{TF}", settings="import os\nos.putenv('A', '1')", queue=""
    )
    assert not found.imports
    assert "ahead of TensorFlow's import" in found.why


def test_only_what_is_sure_to_be_imported_is_preloaded(tmp_path):
    script = (
        '"""Text."""\nimport argparse, os\nimport numpy as np\nN = int(os.environ.get("N", 1))\n'
        "parser = argparse.ArgumentParser()\nparser.add_argument('x')\n"
        "def later():\n    os.environ['A'] = '1'\n    import pandas\n"
        "import model\nos.environ['KERAS_BACKEND'] = 'tensorflow'\nimport keras\n"
    )
    found = decision(tmp_path, script, model="from tensorflow import keras\nimport job")
    assert found.imports[:2] == [Import("numpy", []), Import("tensorflow", ["keras"])]
    assert {each.module for each in found.imports} == {"numpy", "tensorflow", "keras"}
    place = found.imports.index(Import("keras", []))
    assert found.assignments[0] == Assignment(place, "KERAS_BACKEND", "tensorflow", True)
    assert "top level" in decision(tmp_path, f"def main():\n    {TF}").why
    assert decision(tmp_path, "print(1)") == ([], None, ())

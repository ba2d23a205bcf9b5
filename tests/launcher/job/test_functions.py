"""`hvdlaunch.launch(function)`, from a script and from a Jupyter kernel."""

import os
import sys
import time

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.launching import clean_environment, job_processes, wait_until

PROGRAM = """
import os, threading, traceback, hvdlaunch
import helper

class Unlucky(KeyError):
    pass

def trainer(offset):
    def train(factor, fail=False):
        rank = int(os.environ["HOROVOD_RANK"])
        if fail and rank == 1:
            raise Unlucky("no such voice")
        return os.uname().nodename, helper.twice(rank) * factor + offset
    return train

print(hvdlaunch.launch(trainer(100), hosts="a:2,b:1", args=[10]).results)
try:
    hvdlaunch.launch(trainer(0), hosts="a:1,b:1", args=[1], kwargs={"fail": True})
except Unlucky as error:
    print(isinstance(error, hvdlaunch.JobFailed), error.outcome.rank, error.args)
    print(traceback.format_exc())
lock = threading.Lock()
for function in (lambda: lock, threading.Lock):
    try:
        hvdlaunch.launch(function)
    except hvdlaunch.LaunchError as error:
        print("cannot be sent" in str(error))
"""


def test_a_closure_runs_on_every_rank(head):
    head.write("code/helper.py", "def twice(n): return 2 * n")
    lines = (
        head.spawn(sys.executable, head.write("code/main.py", PROGRAM)).finish().out.splitlines()
    )
    assert lines[:2] == ["[('a', 100), ('a', 120), ('b', 140)]", "True 1 ('no such voice',)"]
    assert "RankTraceback: in rank 1 on b" in lines[2]
    assert lines[4].endswith('main.py", line 12, in train')
    assert lines[5].strip() == 'raise Unlucky("no such voice")'
    assert lines[-2:] == ["True", "True"]


@pytest.fixture
def kernel(tmp_path, cache, nothing_left):
    env = clean_environment() | cache | {"JUPYTER_RUNTIME_DIR": str(tmp_path / ".jupyter")}
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    manager, client = start_new_kernel(cwd=tmp_path, env=env)

    def cell(code, on_text=lambda text: None):
        shown = []

        def on_output(message):
            shown.append(message["content"].get("text", ""))
            on_text(shown[-1])

        reply = client.execute_interactive(code, timeout=180, output_hook=on_output)
        return reply["content"], "".join(shown)

    yield manager, cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_trains_fails_and_is_interrupted(kernel, horovod):
    manager, cell = kernel
    cell(
        "import hvdlaunch, time\n"
        "def train():\n"
        "    import keras, numpy as np\n"
        "    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])\n"
        "    model.compile('sgd', 'mse')\n"
        "    model.fit(np.random.rand(16, 1), np.ones((16, 1)), batch_size=2, verbose=0)\n"
        "    return model.get_weights()[0].item()\n"
        "def broken():\n"
        "    return 1 / 0  # here\n"
        "def endless():\n"
        "    print('asleep'); time.sleep(200)\n"
    )
    _, shown = cell(
        "a, b = hvdlaunch.launch(train, ranks=2, auto=True).results; print(a == b != 0)"
    )
    assert shown.endswith("True\n"), shown
    reply, _ = cell("hvdlaunch.launch(broken)")
    assert reply["ename"] == "ZeroDivisionError"
    assert "return 1 / 0  # here" in "".join(reply["traceback"])

    began = time.monotonic()
    reply, _ = cell(
        "hvdlaunch.launch(endless)",
        lambda text: "[localhost:0] asleep" in text and manager.interrupt_kernel(),
    )
    assert reply["ename"] == "KeyboardInterrupt"
    assert time.monotonic() - began < 100
    wait_until(lambda: all("ipykernel" in line for line in job_processes().values()), 10)

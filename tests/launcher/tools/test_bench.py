"""`hvdlaunch bench`"""

import json

from hvdlaunch.launcher.tools.bench import Trial, advice
from tests.released import assert_extends, released


def test_a_slow_network_is_named(head, cluster, horovod):
    limit = f"tc qdisc {{}} dev {cluster['b'].interface} root"
    cluster["b"].shell(limit.format("add") + " tbf rate 200mbit burst 256kb latency 50ms")
    try:
        done = head.run("bench", "-H", "a:1,b:1", "--seconds", "1", "--json")
    finally:
        cluster["b"].shell(limit.format("del"))
    assert_extends(json.loads(done.out), released("bench.json"), values=False)
    one, both = json.loads(done.out)["trials"]
    assert (one["ranks"], one["efficiency"], both["hosts"], both["unit"]) == (1, 1, 2, "examples")
    assert "2 hosts are slower than one" in done.err


def test_the_users_script_is_timed_and_saves_nothing(local, horovod):
    local.write(
        "train.py",
        "import keras, numpy as np\nimport hvdlaunch.keras as hl\n"
        "model = keras.Sequential([keras.layers.Dense(1)])\nmodel.compile('sgd', 'mse')\n"
        "hl.distribute(model)\nrows = np.zeros((64, 1))\n"
        "model.fit(rows, rows, epochs=10**6, callbacks=[hl.Checkpoint('saved')])",
    )
    rows = local.run("bench", "-np", "2", "--seconds", "0.5", "train.py").out.splitlines()
    assert [row.split()[:2] for row in rows] == [["HOSTS", "RANKS"], ["1", "1"], ["1", "2"]]
    assert not (local.folder / "saved").exists()


def test_a_crash_is_not_a_result(local, horovod):
    local.write(
        "train.py",
        "import time, keras\noptimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)\n"
        "weight = keras.Variable(0.0)\nfor _ in range(14):\n"
        "    optimizer.apply([weight + 1], [weight])\n    time.sleep(0.05)\nraise KeyError(7)",
    )
    assert "KeyError: 7" in local.run("bench", "train.py", status=69).err


def test_a_job_that_never_trains_is_an_error(local, horovod):
    assert "before any update was timed" in local.run("bench", "true", status=1).err


def test_good_scaling_needs_no_advice():
    assert advice([Trial(1, 1, "", 10), Trial(1, 2, "", 18), Trial(2, 4, "", 19)]) is None
    assert "slower than one rank" in advice([Trial(1, 1, "", 10), Trial(1, 2, "", 9)])

"""Where a step's time goes, and what is said about it."""

import json

import pytest

from hvdlaunch.launcher.attempt.shares import Shares, Window, warning
from hvdlaunch.launcher.plan.build import make_plan
from hvdlaunch.launcher.plan.model import RunIdentity
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from hvdlaunch.shared.protocol.reports import Step


def plan(*slots, **options):
    hosts = tuple(HostSpec(f"h{n}", count) for n, count in enumerate(slots))
    return make_plan(JobSpec(hosts, **options), RunIdentity("id", "."))


def test_a_step_that_builds_a_graph_does_not_count():
    window = Window(2)
    for second in range(6):
        window.add(1, Step(second, waiting=0.0, loading=0.5, exchanging=0.1, seconds=1))
        waiting = 0.4 if second else 0.99
        window.add(
            0, Step(second, waiting, loading=0.1, exchanging=0.1, seconds=1 if second else 60)
        )
    assert window.is_settled
    assert window.shares == pytest.approx((0.3, 0.4, 0.1, 0.2))


@pytest.mark.parametrize(
    ("job", "shares", "words"),
    [
        (
            plan(4, 4),
            (0, 0.25, 0.7, 0.05),
            ["50% of the speed of one host", "--accumulate 6 or --compression"],
        ),
        (
            plan(4, 4, compression="lowrank"),
            (0, 0.25, 0.7, 0.05),
            ["--accumulate 6, or use fewer hosts"],
        ),
        (plan(4, 4), (0, 0.3, 0.1, 0.6), ["leave out the slowest host"]),
        (plan(2), (0.1, 0.3, 0.6, 0), ["80% of the speed of one rank", "fewer ranks"]),
        (plan(1, 1), (0.4, 0.05, 0.25, 0.3), ["input pipeline"]),
    ],
)
def test_the_remedy_follows_the_figures(job, shares, words):
    assert all(each in warning(Shares(*shares), job) for each in words)


def test_a_job_that_gains_gets_no_warning():
    assert warning(Shares(0, 0.3, 0.7, 0), plan(2, 2, 2, 2)) is None


def test_a_slow_link_and_slow_data_are_told_apart_in_a_real_job(head, cluster, horovod):
    """Rank 1 waits 0.1 s for each batch, and then 1 MB of gradients takes 0.2 s at 40 Mbit."""
    script = head.write(
        "train.py",
        "import os, time\nimport keras, numpy as np\n"
        "model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512)])\n"
        "model.compile('sgd', 'mse')\n"
        "def rows():\n    while True:\n"
        "        time.sleep(0.05 * int(os.environ['HVDLAUNCH_RANK']))\n"
        "        yield np.zeros((2, 512)), np.zeros((2, 512))\n"
        "model.fit(rows(), steps_per_epoch=10**6, verbose=0)",
    )
    limit = f"tc qdisc {{}} dev {cluster['b'].interface} root"
    cluster["b"].shell(limit.format("add") + " tbf rate 40mbit burst 32kb latency 500ms")
    try:
        running = head.start("train", "--auto", "-H", "a:1,b:1", "--name", "slow", script)
        running.wait_for("of the speed of one host")
        found = json.loads(head.run("status", "slow", "--json").out)["time_shares"]
        assert "waiting for the slowest rank" in head.run("status", "slow").out
        head.run("stop", "slow")
        running.finish(75)
    finally:
        cluster["b"].shell(limit.format("del"))
    assert running.err.count("a step's time:") == running.err.count("--compression lowrank") == 1
    assert max(found, key=found.get) == "exchange"
    assert min(found["data"], found["slowest_rank"]) > 0.05

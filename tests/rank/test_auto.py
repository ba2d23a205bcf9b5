"""`--auto` on two ranks, against the same script in one process at twice the batch and rate."""

import json

import pytest

from tests.support import nvidia_smi
from tests.support.launching import SCRIPTS, Site


@pytest.fixture(scope="module")
def launch(python, tmp_path_factory, cache):
    with Site(tmp_path_factory.mktemp("auto"), env=cache) as site:
        alone = site.spawn(python, SCRIPTS / "plain.py", "16")
        options = ("--auto", "--python", python, "-np", "2")
        done = site.run("train", *options, SCRIPTS / "plain.py", "8", status=69)
        alone.finish(0)
    done.folder = site.folder
    assert (site.folder / "plain-8-0.json").exists(), str(done)
    done.alone, *done.ranks = (
        json.loads((site.folder / f"plain-{name}.json").read_text())
        for name in ("16-0", "8-0", "8-1")
    )
    return done


@pytest.mark.parametrize("trial", ["arrays", "loaded, then a dataset", "counted in steps"])
def test_the_weights_are_those_of_one_process(launch, trial):
    assert launch.alone[trial] != pytest.approx(launch.alone["start"], abs=1e-2)
    for rank in launch.ranks:
        assert rank[trial] == pytest.approx(launch.alone[trial], abs=1e-5)


def test_it_says_what_it_did(launch):
    assert "--auto: 2 ranks, on CPUs, start from rank 0's weights" in launch.err
    assert "--auto: each rank takes 7 batches" in launch.err
    assert "learning rate 0.04 = 0.02 x 2" in launch.err


def test_one_rank_writes(launch):
    assert [rank["saved"] for rank in launch.ranks] == [True, False]
    assert len((launch.folder / "log-8.csv").read_text().splitlines()) == 3
    assert "warning: every rank writes plain-8-1.json" in launch.err


def test_an_unseeded_dataset_comes_in_one_order(launch):
    first, second = (rank["order"] for rank in launch.ranks)
    assert first == second != sorted(first)


@pytest.mark.parametrize(
    ("trial", "line"),
    [
        ("generator", "hvdlaunch.keras.shard("),
        ("other data", "keras.utils.set_random_seed(0)"),
        ("one rank loads", "at different points of the script"),
        ("own loop", "hl.distribute(model, optimizer)"),
    ],
)
def test_what_cannot_be_made_right_is_refused(launch, trial, line):
    assert all(line in rank[trial] for rank in launch.ranks)


def test_a_strategy_is_refused(launch):
    report = launch.err.rpartition("error: ")[2]
    assert "MirroredStrategy" in report
    assert "tf.distribute.get_strategy()" in report


def test_a_script_cannot_choose_another_ranks_gpu(local, horovod):
    local.write(
        "train.py",
        "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\nimport tensorflow as tf\n"
        "tf.config.list_physical_devices()\nprint(os.environ['CUDA_VISIBLE_DEVICES'])",
    )
    options = ("--auto", "--skip-check", "cpu-build,gpu-use")
    done = local.run("train", *options, "train.py", env=nvidia_smi.on_path(local, 2))
    assert len(set(done.lines())) == 2
    assert all(line.startswith("GPU-") and "," not in line for line in done.lines())

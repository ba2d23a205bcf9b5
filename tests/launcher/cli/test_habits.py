"""Command lines of horovodrun and of DeepSpeech's run-cluster.sh."""

import json

import pytest

from hvdlaunch.launcher.cli.horovodrun import POINTERS
from tests.support import needs, nvidia_smi


def test_a_horovodrun_line_works_under_another_name(head):
    line = (
        "-np 3 -H a:2,b:2 -p 2222 -i /mnt/home/.ssh/id_ed25519 --gloo --start-timeout 60 --verbose "
        "--network-interfaces eth0,ens5 --output-filename out --min-np 2 --fusion-threshold-mb 32 "
        "--cycle-time-ms 3.5 --cache-capacity 0 --autotune --autotune-log-file=tune.csv "
        "--timeline-filename t.json --timeline-mark-cycles --no-stall-check --log-level INFO "
        "--stall-check-warning-time-seconds 7 --log-without-timestamp env"
    )
    done = head.run(*line.split())
    expected = (
        "SIZE=3 FUSION_THRESHOLD=33554432 CYCLE_TIME=3.5 CACHE_CAPACITY=0 AUTOTUNE=1 "
        "AUTOTUNE_LOG=tune.csv TIMELINE=t.json TIMELINE_MARK_CYCLES=1 STALL_CHECK_DISABLE=1 "
        "LOG_LEVEL=info STALL_CHECK_TIME_SECONDS=7 LOG_HIDE_TIME=1 GLOO_IFACE=ens5"
    )
    assert {"HOROVOD_" + each for each in expected.split()} <= set(done.lines(2))
    assert (head.folder / "out/rank.2/stdout").read_text().splitlines() == done.lines(2)
    assert "RANK  HOST" in done.err


def test_mpi_args_reach_mpirun(local):
    needs.program("mpirun")
    arguments = "-bind-to none -x GREETING=hello -mca btl self,tcp"
    done = local.run("-np", "2", "--mpi", "--mpi-args", arguments, "env")
    assert {"GREETING=hello", "OMPI_MCA_btl=self,tcp"} <= set(done.lines(1))


@pytest.mark.parametrize("flag", ["--binding-args", "-cb", "--thread-affinity=2"])
def test_its_other_flags_get_a_pointer(local, flag):
    assert POINTERS[flag.partition("=")[0]] in local.run("-np", "2", flag, "x", status=2).err


def test_they_stay_out_of_the_help(local):
    shown = local.run("train", "--help").out
    assert "--min-ranks" in shown
    assert not [flag for flag in ("--min-np", "--gloo", "--mpi-args", "--cluster") if flag in shown]


@pytest.mark.parametrize(("triple", "size", "device"), [("1:2:2", 4, "gpu"), ("2:3:0", 3, "cpu")])
def test_the_old_triple_runs_deepspeech(local, triple, size, device):
    words = ("--cluster", triple, "--epochs", "10")
    env = nvidia_smi.on_path(local, 8)
    made = json.loads(local.run("plan", "--json", *words, env=env).out)
    assert (made["size"], made["device"]) == (size, device)
    assert made["ranks"][0]["command"][1:] == ["DeepSpeech.py", "--epochs", "10", "--horovod"]
    assert "no parameter server is needed" in local.run("plan", "--offline", *words).out


def test_worker_hosts_give_a_rank_each(local):
    done = local.run("plan", "--offline", "--json", "--worker-hosts", "a:3000,b:3000,a:3001", "x")
    assert [rank["host"] for rank in json.loads(done.out)["ranks"]] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--cluster 1:2", "write it as in 1:2:1"),
        ("--cluster 1:0:1", "at least one worker"),
        ("-H a --cluster 1:2:1", "names the hosts too"),
        ("--cluster 1:2:0 --lr-scalng sqrt", "Did you mean"),
        ("--gloo --mpi", "is given as both"),
        ("--cycle-time-ms fast", "--cycle-time-ms: 'fast' is not a number"),
    ],
)
def test_refusals(local, words, said):
    assert said in local.run("train", *words.split(), status=2).err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("trian", "did you mean `train`?"),
        ("model.py", "run `hvdlaunch train model.py`"),
        ("train --epochs 3 model.py", "go after the script"),
        ("train --auto", "no script"),
        ("sbatch --nodes 2 modle.py", "there is no modle.py here"),
        ("sbatch --sync true", "a directory that the nodes share"),
    ],
)
def test_a_newcomers_slips(local, words, said):
    assert said in local.run(*words.split(), status=2).err

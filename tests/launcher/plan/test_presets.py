"""Presets. The trainers here are stand-ins with the real ones' flags and files."""

import json
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hvdlaunch.launcher.plan.model import RunIdentity
from hvdlaunch.launcher.plan.trainer import plan_trainer
from hvdlaunch.launcher.spec.arguments import values_of
from hvdlaunch.launcher.spec.load import load_spec
from hvdlaunch.shared.protocol.facts import TrainerFacts

HEADER = "wav_filename,wav_filesize,transcript\n"
DEEPSPEECH = ("DeepSpeech.py", "--train_files", "train.csv", "--train_batch_size", "2")
OPENNMT = (
    "onmt-main",
    "--auto_config",
    "--model_type",
    "Transformer",
    "--config",
    "c.yml",
    "train",
)
NO_STACK = ("--skip-check", "software")

# It saves on its second attempt, fails on the first two, and prints its arguments on each.
TRAINER = """
import json, os, sys, time
attempt, rank = int(os.environ["HVDLAUNCH_ATTEMPT"]), os.environ["HVDLAUNCH_RANK"]
print(json.dumps([attempt, sys.argv[1:]]))
open(f"said-{attempt}-{rank}", "w").close()
while rank == "0" and attempt < 2 and not os.path.exists(f"said-{attempt}-3"):
    time.sleep(0.02)
if rank == "0" and attempt == 1:
    open("/mnt/saved/checkpoint", "w").write("train-9")
sys.exit(rank == "0" and attempt < 2)
"""


@pytest.fixture
def plan(local):
    local.write("train.csv", HEADER + "a.wav,1,a\n" * 23)
    local.write("c.yml", "model_dir: run\n")
    local.write("used/checkpoint", "train-9")

    def plan(*arguments, hosts="a:2,b:2"):
        done = local.run("plan", "--offline", "--json", "-H", hosts, *arguments)
        plan = json.loads(done.out)
        plan["flag"] = lambda flag, rank=0: values_of(plan["ranks"][rank]["command"], flag)
        return plan

    return plan


@pytest.mark.parametrize(
    ("options", "flags", "planned", "passed"),
    [
        (["--lr", "1e-4"], [], 4e-4, "0.0001"),
        (["--lr", "1e-4", "--lr-scaling", "sqrt"], ["--learning_rate", "{lr}"], 2e-4, "5e-05"),
        (["--lr-scaling", "none"], ["--learning_rate=0.002"], 0.002, "0.0005"),
    ],
)
def test_deepspeech_gets_the_rate_that_yields_the_planned_one(
    plan, options, flags, planned, passed
):
    made = plan(*options, *DEEPSPEECH, *flags)
    assert (made["lr"], made["flag"]("--learning_rate")) == (planned, [passed])
    assert made["flag"]("--horovod") == made["flag"]("--force_initialize_learning_rate") == []
    assert made["global_batch_size"] == 8


def test_deepspeech_shards_once_and_shares_no_cache(plan):
    command = ("python", "-u", "DeepSpeech.py", "--train_files", "{data.t}", "--feature_cache", "f")
    made = plan("--data", "t=train.csv", "--batch-size", "2", *command)
    assert made["flag"]("--train_files", 3) == ["train.csv"]
    assert (made["flag"]("--limit_train"), made["flag"]("--train_batch_size")) == (["16"], ["2"])
    assert len({made["flag"]("--feature_cache", rank)[0] for rank in range(4)}) == 4
    assert made["flag"]("--learning_rate") is None


@given(st.integers(2, 9), st.integers(1, 9), st.integers(0, 300), st.integers(0, 2))
def test_every_rank_of_deepspeech_gets_as_many_batches(ranks, batch, more, limited):
    rows = ranks * batch + more
    limit = [0, rows - more // 2, rows + 5][limited]
    command = (*DEEPSPEECH[:-1], str(batch), "--limit_train", str(limit))
    spec = load_spec({}, command)
    facts = {"a": TrainerFacts({}, {"train.csv": rows}, "/home")}
    made = plan_trainer(spec, spec.trainer, RunIdentity("id", "."), ranks, facts)
    used = min(rows, int(made.changes["a"].get("--limit_train", limit)) or rows)
    assert {len(range(rank, used, ranks)) // batch for rank in range(ranks)} == {
        min(rows, limit or rows) // (ranks * batch)
    }


def test_deepspeech_resumes_only_once_it_has_saved(head, cluster):
    head.write("DeepSpeech.py", TRAINER)
    head.write("train.csv", HEADER + "a.wav,1,a\n" * 8)
    for host in "ab":
        cluster[host].shell("rm -rf /mnt/saved; mkdir /mnt/saved")
    flags = "--drop_source_layers 1 --load_checkpoint_dir english --save_checkpoint_dir /mnt/saved"
    options = (*NO_STACK, "--max-restarts", "2", "--lr", "0.1")
    done = head.start_four(*options, *DEEPSPEECH, *flags.split()).finish(0)
    first, second, third = (words for _, words in map(json.loads, done.lines(0)))
    assert first == second
    assert {"--drop_source_layers", "english"} <= {*first} - {*third}
    assert "--force_initialize_learning_rate" in third
    assert values_of(third, "--load_checkpoint_dir") == ["/mnt/saved"]
    assert values_of(third, "--load_train") == ["last"]
    assert values_of(json.loads(done.lines(3)[-1])[1], "--load_train") == ["init"]


def test_a_nan_in_deepspeechs_output_stops_it_for_good(local):
    local.write("DeepSpeech.py", "import time\nprint('Steps: 9 | Loss: nan')\ntime.sleep(100)")
    done = local.run("train", *NO_STACK, "--max-restarts", "2", "DeepSpeech.py", status=69)
    assert "rank 0 on localhost: the loss is NaN" in done.err
    assert "Not restarted" in done.err


def test_an_old_checkout_and_a_missing_file_are_explained(local):
    local.write("ds/DeepSpeech.py", "")
    local.write("ds/util/flags.py", "DEFINE_string('train_files')")
    done = local.run("train", *NO_STACK, "ds/DeepSpeech.py", *DEEPSPEECH[1:], status=69)
    assert "too old for --horovod" in done.err
    assert "cannot read train.csv" in done.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([*DEEPSPEECH, "--ps_hosts", "a:2000"], "parameter servers"),
        ([*DEEPSPEECH, "--early_stop", "False"], "each rank would decide"),
        (["python", "-W", "ignore", *DEEPSPEECH, "--job_name=ps"], "parameter servers"),
        (["--accumulate", "2", *DEEPSPEECH], "DeepSpeech cannot accumulate"),
        (["--fresh", *DEEPSPEECH, "--checkpoint_dir", "used"], "a new folder"),
        (["--batch-size", "9", *OPENNMT[:2], "--model", "m.py", *OPENNMT[4:]], "is not known"),
        ([*DEEPSPEECH[:-1], "9"], "23 rows cannot fill one step"),
        (["--lr-scaling", "sqrt", *DEEPSPEECH], "add --lr"),
        ([*OPENNMT, "--num_gpus", "2"], "each rank drives one GPU"),
        ([*OPENNMT[:3], "ScalingNmtEnDe", *OPENNMT[4:]], "add --batch-size"),
        (["--preset", "kaldi", "x"], "no preset or file named 'kaldi'"),
        (["--preset", "c.yml", "x"], "c.yml:1: unknown key `model_dir`"),
    ],
)
def test_refusals(local, plan, words, said):
    assert said in local.run("plan", "--offline", "-H", "a:2,b:2", *words, status=2).err


def test_opennmt_rounds_its_accumulation_up(local, plan):
    made = plan(*OPENNMT, hosts="a:4,b:4")
    assert (made["global_batch_size"], made["accumulate"], made["lr"]) == (49152, 2, None)
    assert made["ranks"][0]["command"] == [*OPENNMT, "--horovod"]
    shown = local.run("plan", "--offline", "-H", "a:8", *OPENNMT).out
    assert "the target of 25,000 tokens per update becomes 49,152" in shown
    local.write("c.yml", "train: {batch_size: 1000, effective_batch_size: null}")
    assert plan(*OPENNMT)["global_batch_size"] == 4000


def test_opennmt_is_given_its_settings_in_one_more_file(local):
    local.write("c.yml", "train: {batch_size: 10, effective_batch_size: 25}")
    show = "import sys\nprint(sys.argv[4:])\nprint(open(sys.argv[3]).read())"
    local.write("onmt-main", f"#!{sys.executable}\n{show}").chmod(0o700)
    options = (*NO_STACK, "-np", "2", "--lr", "1e-5", "--batch-size", "25")
    done = local.run("train", *options, "./onmt-main", "--config", "c.yml", "train")
    words, *config = done.lines(1)
    assert words == "['train', '--horovod']"
    assert yaml.safe_load("\n".join(config)) == {
        "params": {"learning_rate": 2e-5},
        "train": {"batch_size": 25, "effective_batch_size": 50},
    }
    assert "nothing in the job uses" not in done.err


def test_a_preset_of_ones_own(local, plan):
    local.write("mine.yaml", "lr: --eta\nmultiplies_lr: true\narguments: {--mode: ring}")
    made = plan("--preset", "mine.yaml", "--lr-scaling", "sqrt", "go.py", "--eta", "0.5")
    assert made["ranks"][0]["command"][1:] == ["go.py", "--mode", "ring", "--eta", "0.25"]
    assert plan("--preset", "none", *DEEPSPEECH)["flag"]("--horovod") is None

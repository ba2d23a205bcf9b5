"""Jobs inside real Slurm allocations, and `hvdlaunch sbatch`."""

import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdlaunch.launcher import ranges
from hvdlaunch.launcher.schedulers.slurm.allocation import granted_gpus, repeated_counts
from hvdlaunch.launcher.schedulers.slurm.batchjob import drain_time
from tests.support.launching import HVDLAUNCH, SCRIPTS, job_processes, wait_until
from tests.support.needs import ROOT
from tests.support.nvidia_smi import uuid

EXAMPLES = ROOT / "examples" / "slurm"
SHOW = ("sh", "-c", "echo $HVDLAUNCH_SIZE $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES.")
WAIT = "echo up $HVDLAUNCH_ATTEMPT $HVDLAUNCH_RUN_ID; exec sleep 100"


class Job:
    def __init__(self, site, *arguments):
        self.path = site.folder / "out"
        done = site.spawn("sbatch", "--parsable", "-o", self.path, "--open-mode=append", *arguments)
        self.number = done.finish(0).out.strip()

    @property
    def out(self):
        return self.path.read_text() if self.path.exists() else ""

    def wait_for(self, text, times=1):
        try:
            wait_until(lambda: self.out.count(text) >= times, 120, repr(text))
        except AssertionError:
            pytest.fail(f"{text!r} did not come:\n{self.out}")
        return self


def by_host(output):
    found = {}
    for host, line in re.findall(r"^\[(\w+):\d+\] (.*)$", output, re.MULTILINE):
        found.setdefault(host, []).append(line)
    return found


def gpu_ranks(size, threads, **counts):
    return {
        name: [f"{size} {threads} " + ",".join(uuid(i, "abc".index(name)) for i in range(n)) + "."]
        * n
        for name, n in counts.items()
    }


ALLOCATIONS = {
    "--gres=gpu:1 -w a,b -c3": gpu_ranks(2, 3, a=1, b=1),
    "--gpus=3 -w a,c": gpu_ranks(3, 1, a=2, c=1),
    "--gpus-per-node=2 -w a,b --cpus-per-gpu=2": gpu_ranks(4, 2, a=2, b=2),
    "--gpus-per-task=1 -n5 -N3": gpu_ranks(5, 1, a=2, b=2, c=1),
    "--exclusive -w b,c": {**gpu_ranks(3, 2, b=2), **gpu_ranks(3, 4, c=1)},
    "-n5 -N3 -c2": {"a": ["5 2 ."] * 2, "b": ["5 2 ."] * 2, "c": ["5 2 ."]},
    "-w b,c": {"b": ["2 1 ."], "c": ["2 1 ."]},
}


@pytest.mark.parametrize("options", ALLOCATIONS)
def test_ranks_follow_the_allocation(login, slurm, cluster, options):
    cluster.authorized_keys.write_text("")  # no SSH
    login.write("hvdlaunch.yaml", "hosts: [elsewhere:9]")
    interactive = login.spawn("salloc", *options.split(), HVDLAUNCH, "train", *SHOW).finish(0)
    assert by_host(interactive.out) == ALLOCATIONS[options]
    script = login.write("job.sh", f'#!/bin/sh\nPATH=/mnt/gpu:$PATH {HVDLAUNCH} train "$@"')
    job = Job(login, "--export=NONE", *options.split(), script, *SHOW)
    assert slurm.wait(job.number)["JobState"] == "COMPLETED", job.out
    assert by_host(job.out) == ALLOCATIONS[options]
    assert ("Slurm granted no GPU" in job.out) == ("GPU-" not in job.out)


def test_the_grant_is_never_widened(login, slurm):
    slurm.allocate("--nodelist=a", "--gres=gpu:1")  # Somebody else has GPU 0.
    train = ["salloc", "-w", "a", "--gres=gpu:1", HVDLAUNCH, "train"]
    for options in ([], ["--activate", "export CUDA_VISIBLE_DEVICES=0,1 PATH=/mnt/gpu:$PATH"]):
        assert login.spawn(*train, *options, *SHOW).finish(0).lines() == [f"1 1 {uuid(1)}."]
    assert "no GPU 0" in login.spawn(*train, "--gpus", "0,", "true").finish(69).err


def test_srun_before_hvdlaunch_starts_one_job(login, slurm):
    job = Job(
        login, "-N2", "--ntasks-per-node=2", "--wrap", "srun hvdlaunch train echo {rank}/{size}"
    )
    assert slurm.wait(job.number)["JobState"] == "COMPLETED", job.out
    assert sorted(re.findall(r"\] (\d/\d)", job.out)) == ["0/4", "1/4", "2/4", "3/4"]
    assert job.out.count("needs no `srun`") == 1


def test_a_run_is_resumed_in_another_allocation(login):
    show = ["sh", "-c", "echo {attempt} {lr}"]
    login.spawn("salloc", "-w", "a", HVDLAUNCH, "train", "--name", "n", "--lr", "1", *show).finish(
        0
    )
    assert "sbatch --wrap 'hvdlaunch resume n'" in login.run("resume", status=2).err
    done = login.spawn("salloc", "-w", "b,c", HVDLAUNCH, "resume", "n").finish(0)
    assert by_host(done.out) == {"b": ["1 2.0"], "c": ["1 2.0"]}


def test_a_heterogeneous_job_is_refused(login):
    job = Job(login, "-N1", "--wrap", "hvdlaunch train true", ":", "-N1")
    assert "fix:" in job.wait_for("error: this is a heterogeneous Slurm job").out


@pytest.mark.parametrize(("example", "ranks"), [("gpus.sh", 4), ("cpus.sh", 4), ("mpi.sh", 3)])
def test_the_examples_run_and_the_jobs_status_is_the_runs(login, slurm, example, ranks):
    script = "touch up-{rank}; [ {rank} = 1 ] || sleep 100\n"
    script += "until [ $(ls up-* | wc -l) = {size} ]; do sleep 0.1; done; exit 42"
    job = Job(login, EXAMPLES / example, "sh", "-c", script)
    assert slurm.wait(job.number)["ExitCode"] == "42:0", job.out
    assert len(list(login.folder.glob("up-*"))) == ranks


def test_scancel_leaves_nothing_and_never_requeues(login, slurm):
    job = Job(login, EXAMPLES / "cpus.sh", "sh", "-c", "(setsid sleep 100 &); " + WAIT).wait_for(
        "] up", 4
    )
    slurm("scancel", job.number)
    wait_until(lambda: not job_processes(), 10, "the end of every process")
    assert slurm.wait(job.number)["Restarts"] == "0"
    assert not slurm("squeue", "-h")


def start_again(slurm, number, *changes):
    """Slurm makes a requeued job wait two minutes."""
    slurm.wait(number, "PENDING")
    time.sleep(2)  # A job that starts within the second of its end has its credential revoked.
    slurm("scontrol", "update", f"JobId={number}", "StartTime=now", *changes)


def test_a_job_outlasts_its_time_limit_and_ends_as_if_undisturbed(login, slurm, undisturbed):
    script = [SCRIPTS / "resumable.py", "saved", "wait:4"]
    job = Job(login, "--time=1", "--exclude=c", EXAMPLES / "cpus.sh", "--fresh", *script)
    after = Job(login, f"--dependency=afterok:{job.number}", "--wrap", "echo dependent")
    job.wait_for("is requeued")
    assert "stopped by Slurm's time limit; the last checkpoint is of step" in job.out
    assert slurm.job(after.number)["JobState"] == "PENDING"
    start_again(slurm, job.number, "ExcNodeList=a", "TimeLimit=10")
    assert slurm.wait(after.number)["JobState"] == "COMPLETED", job.out
    results = {
        host: json.loads(lines[-1]) for host, lines in by_host(job.out).items() if "{" in lines[-1]
    }
    assert results.keys() == {"b", "c"}
    assert results["c"]["from"][0] >= 4
    assert {**results["c"], "from": [0]} == undisturbed
    assert len(list(login.folder.glob(".hvdlaunch/runs/*"))) == 1


def test_a_warning_signal_requeues_up_to_the_cap(login, slurm):
    script = login.write(
        "job.sh", f"#!/bin/sh\nhvdlaunch train --max-requeues 1 sh -c '{WAIT}'\necho next"
    )
    job = Job(login, "-N2", script).wait_for("] up 0", 2)
    after = Job(login, f"--dependency=afterok:{job.number}", "--wrap", "true")
    slurm("scancel", "--signal=USR1", job.number)
    start_again(slurm, job.wait_for("is requeued").number)
    assert "next" not in job.wait_for("] up 1", 2).out
    assert len(set(re.findall(r"up \d (\S+)", job.out))) == 1
    slurm("scancel", "--signal=USR1", job.number)
    slurm.wait(job.wait_for("has reached --max-requeues 1").number)
    assert slurm.job(after.number)["Priority"] == "0"  # held, although the script ended with 0


def test_where_requeueing_is_forbidden_the_job_is_submitted_again(login, slurm):
    options = ["--no-requeue", "--gres=gpu:1", "-N2", "-c2", "--time=7", "-J", "my job"]
    script = login.write("job.sh", f"#!/bin/sh\nexec hvdlaunch train sh -c '{WAIT}' \"$1\"")
    job = Job(login, *options, script, "argument").wait_for("] up 0", 2)
    after = Job(login, f"--dependency=afterok:{job.number}", "--wrap", "true")
    slurm("scancel", "--batch", "--signal=USR1", job.number)
    old = slurm.wait(job.wait_for("] up 1", 2).number)
    successor = re.search(r"submitted again as job (\d+)", job.out)[1]
    assert old["ExitCode"] == "75:0"
    for name in ("NumNodes", "NumCPUs", "TimeLimit", "TresPerNode", "JobName", "WorkDir"):
        assert slurm.job(successor)[name] == old[name]
    assert slurm.job(after.number)["Dependency"].startswith(f"afterok:{successor}")
    assert len(set(re.findall(r"up \d (\S+)", job.out))) == 1


def test_a_preempted_job_requeues(login, slurm):
    job = Job(
        login, "-N3", "--exclusive", "--wrap", f"exec hvdlaunch train --device cpu sh -c '{WAIT}'"
    )
    job.wait_for("] up 0", 3)
    urgent = login.spawn("sbatch", "-p", "urgent", "-N3", "-o", "/dev/null", "--wrap", "true")
    start_again(slurm, job.wait_for("is requeued").number)
    job.wait_for("] up 1", 3)
    urgent.finish(0)


def test_the_drain_leaves_time_for_the_grace_period():
    assert drain_time(0, 3600, 120) == 3450
    assert drain_time(0, 60, 120) == 40


def test_sbatch_prints_a_short_script(local):
    local.write("hvdlaunch.yaml", "sbatch: {account: speech, time: 10, exclusive: true}")
    options = [
        "--nodes",
        "2",
        "--gpus-per-node=4",
        "-t",
        "1:00:00",
        "-pgpu",
        "--mem",
        "4G",
        "--lr",
        "0.1",
    ]
    assert local.run("sbatch", "--print", *options, "train.py", "--rate", "{lr}").out == (
        "#!/bin/bash\n#SBATCH --open-mode=append\n#SBATCH --job-name=train.py\n"
        "#SBATCH --account=speech\n#SBATCH --time=1:00:00\n#SBATCH --exclusive\n"
        "#SBATCH --nodes=2\n#SBATCH --gpus-per-node=4\n#SBATCH --partition=gpu\n"
        "#SBATCH --mem=4G\n#SBATCH --requeue\n\n"
        f"cd {local.folder} || exit\n"
        f"exec {HVDLAUNCH} train --lr 0.1 -- \\\n    train.py --rate '{{lr}}'\n"
    )
    assert (
        "line break" in local.run("sbatch", "--print", "--comment", "a\nrm x", "true", status=2).err
    )
    assert "add --lr" in local.run("sbatch", "echo", "{lr}", status=2).err


def test_sbatch_submits_and_text_stays_text(login, slurm):
    words = ["it's", "$(touch ran)", "a\n#SBATCH -N3", "語"]
    comment = 'a "b" #c \\ $d'
    done = login.run(
        "sbatch",
        "--parsable",
        "-N2",
        "-o",
        "out",
        "--comment",
        comment,
        SCRIPTS / "show.py",
        *words,
    )
    number = done.out.strip()
    assert slurm.wait(number)["JobState"] == "COMPLETED"
    assert f"Comment={comment}" in slurm("scontrol", "show", "job", number)
    seen = by_host((login.folder / "out").read_text())
    assert len(seen) == 2
    for (line,) in seen.values():
        assert json.loads(line)["arguments"] == [word.encode().hex() for word in words]
    assert "sbatch failed" in login.run("sbatch", "-p", "nosuch", "true", status=69).err


spans = st.builds(
    lambda first, more, width: f"{first:0{width}}" + (f"-{first + more:0{width}}" if more else ""),
    st.integers(0, 105),
    st.integers(0, 6),
    st.integers(1, 4),
)
groups = st.lists(spans, min_size=1, max_size=3).map(lambda each: f"[{','.join(each)}]")
prefixes = st.from_regex(r"[a-z]{1,3}(-[a-z])?", fullmatch=True)
patterns = st.one_of(
    prefixes,
    st.tuples(prefixes, groups).map("".join),
    st.tuples(prefixes, groups, prefixes, groups).map("".join),
)


@settings(max_examples=60)
@given(st.lists(patterns, min_size=1, max_size=4).map(",".join))
def test_node_lists_expand_as_scontrol_does(running_slurm, nodes):
    assert (
        ranges.expand_list(nodes) == running_slurm("scontrol", "show", "hostnames", nodes).split()
    )


def test_what_slurm_says_of_uneven_padded_nodes():
    assert repeated_counts("2(x3),1") == [2, 2, 2, 1]
    assert granted_gpus(
        "     Nodes=n[08-09] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,3),nic:1(IDX:0)\n"
        "     Nodes=n10 CPU_IDs=0 Mem=0 GRES=\n"
    ) == {"n08": 2, "n09": 2, "n10": 0}


def test_a_job_that_makes_no_progress_is_not_requeued_for_ever(login, slurm):
    script = login.write("job.sh", f"#!/bin/sh\nexec hvdlaunch train sh -c '{WAIT}'")
    job = Job(login, script)
    for attempt in range(3):
        job.wait_for(f"] up {attempt}")
        slurm("scancel", "--batch", "--signal=USR1", job.number)
        if attempt < 2:
            start_again(slurm, job.wait_for("is requeued", attempt + 1).number)
    assert slurm.wait(job.number)["JobState"] == "FAILED"
    assert "Not requeued: the job has made no progress in 3 starts" in job.out


def test_a_task_of_an_array_requeues_only_itself_and_finds_its_run(login, slurm):
    """The last task has the array's own number. The spec is edited, and --on-finish is slow."""
    login.write("hvdlaunch.yaml", "grace: 50\non_finish: echo told; sleep 2")
    job = Job(
        login, "--array=2,3", login.write("job.sh", f"#!/bin/sh\nhvdlaunch train sh -c '{WAIT}'")
    )
    job.wait_for("] up 0", 2)
    slurm("scancel", "--signal=USR1", f"{job.number}_3")
    assert job.wait_for("told").out.index("is requeued") < job.out.index("told")
    login.write("hvdlaunch.yaml", "grace: 60")
    start_again(slurm, f"{job.number}_3")
    assert len(set(re.findall(r"up \d (\S+)", job.wait_for("] up 1").out))) == 2
    other = slurm.job(f"{job.number}_2")
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")

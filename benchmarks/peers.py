"""hvdlaunch beside its peers, in one run. It needs root, for the tests' cluster.

python -m benchmarks.peers [--repeats 3] [--plot docs/peers.svg] [PART...]
"""

import json
import re
import statistics
import sys
import time
from functools import partial

from benchmarks import table
from benchmarks.rig import (
    JOBS,
    agents,
    command,
    cpu_seconds,
    held,
    medians,
    megabytes,
    seconds,
)
from benchmarks.table import Row
from tests.support.launching import HVDLAUNCH, SCRIPTS, Site

ALLREDUCE = (sys.executable, JOBS / "allreduce.py")


def race(site, repeats, work, layout, job, **targets):
    names = ("hvdlaunch", *targets)
    trials = {name: partial(seconds, site, *command(name, *layout), *job) for name in names}
    times = medians(repeats, trials)
    return [
        Row(work, "s", times["hvdlaunch"], peer, times[peer], most)
        for peer, most in targets.items()
    ]


def launch(site, repeats):
    # This fills horovodrun's cache of hosts, as the first launch has filled ours.
    seconds(site, *command("horovodrun", 2, 2), "true")
    job = ("python", ALLREDUCE[1])
    names = {"hvdlaunch": job, "mpirun": ALLREDUCE, "horovodrun": ALLREDUCE}

    def timed(layout, *which):
        return medians(
            repeats, {n: partial(seconds, site, *command(n, *layout), *names[n]) for n in which}
        )

    def memory(name):
        with held(site, 8, *command(name, 0, 8), *names[name], "hold"):
            return megabytes()

    spread, local = timed((2, 2), *names), timed((0, 8), "hvdlaunch", "mpirun")
    sizes = medians(1, {name: partial(memory, name) for name in local})
    for work, unit, found, peer, target in (
        ("one allreduce, 2 x 2", "s", spread, "mpirun", 0.6),
        ("one allreduce, 2 x 2", "s", spread, "horovodrun", 0.4),
        ("one allreduce, 1 x 8", "s", local, "mpirun", 0.3),
        ("its memory", "MB", sizes, "mpirun", 0.5),
    ):
        yield Row(work, unit, found["hvdlaunch"], peer, found[peer], target)


def true(site, repeats):
    for hosts, each, target in ((2, 2, 1.6), (8, 4, 1.0), (32, 8, 0.75)):
        work = f"`true`, {hosts} x {each}"
        yield from race(site, repeats, work, (hosts, each), ["true"], mpirun=target)


def restart(site, repeats):
    def ours():
        words = (*command("hvdlaunch", 2, 2), "--max-restarts", "1", ALLREDUCE[1], "die")
        said = site.spawn(*words).finish(0).out
        joined = max(map(float, re.findall(r"joined (\S+)", said)))
        return joined - float(re.search(r"dying (\S+)", said)[1])

    def cold():
        code = "import time; t = time.time(); import tensorflow; print(time.time() - t)"
        return float(site.spawn(sys.executable, "-c", code).finish(0).out)

    times = medians(repeats, {"ours": ours, "cold": cold})
    yield Row("a restart, 2 x 2", "s", times["ours"], "`import tensorflow`", times["cold"], 0.25)


def output(site, repeats):
    job = (sys.executable, "-u", "-c", "for n in range(250_000): print(f'{n:099}')")
    yield from race(site, repeats, "1,000,000 lines, 2 x 2", (2, 2), job, mpirun=1.5)


def step(site, repeats):
    def timed(way):
        layout = (2, 2 if way == "servers" else 1)
        one_thread = ("-x", "OMP_NUM_THREADS=1", "-x", "TF_NUM_INTRAOP_THREADS=1")
        words = (
            *command("hvdlaunch", *layout),
            *one_thread,
            "--independent",
            JOBS / "step.py",
            way,
        )
        done = site.spawn(*words).finish(int(way == "servers"), 900)
        return json.loads(done.lines(0)[-1])

    ways = ("library", "per-tensor", "grouped", "flat", "mirrored")
    rounds = [{way: timed(way) for way in ways} for _ in range(repeats)]
    for shape, by_servers in timed("servers").items():
        times = {way: statistics.median(each[way][shape] for each in rounds) for way in ways}
        work, ours = f"a step, {shape} tensors", times.pop("library")
        for way, theirs in times.items():
            peer = "MultiWorkerMirroredStrategy" if way == "mirrored" else f"Horovod, {way}"
            yield Row(
                work, "ms", ours, peer, theirs, 1.0 if theirs == min(times.values()) else None
            )
        yield Row(work, "ms", ours, "ParameterServerStrategy", by_servers, None)


def quiet(site, repeats):
    words = (*command("hvdlaunch", 2, 2), SCRIPTS / "struck.py", "/mnt/quiet", "100000", "[]")
    running = site.spawn(*words).wait_for("learning rate")
    pids, window = [running.process.pid, *agents()], 10 * repeats
    time.sleep(3)
    before = cpu_seconds(pids)
    time.sleep(window)
    share = (cpu_seconds(pids) - before) / window
    running.process.terminate()
    running.finish(143)
    yield Row(
        "launcher and agents in training, for each host",
        "%",
        100 * share / 2,
        "one core",
        100,
        0.01,
    )


def cli(site, repeats):
    plan = ("plan", "--offline", "--json", "-H", "n[000-999]:8", "train.py")
    trials = {"bare": (sys.executable, "-c", "pass"), "help": (HVDLAUNCH, "--help")}
    trials["plan"] = (HVDLAUNCH, *plan)

    bare = Site(site.folder)  # without the cost of entering the cluster
    times = medians(
        7 * repeats, {name: partial(seconds, bare, *words) for name, words in trials.items()}
    )
    for work, name, target in (("`--help`", "help", 5), ("`plan`, 1,000 x 8", "plan", 25)):
        yield Row(work, "ms", 1e3 * times[name], "`python -c pass`", 1e3 * times["bare"], target)


if __name__ == "__main__":
    table.main(__doc__, [launch, true, restart, output, step, quiet, cli], hosts=32)

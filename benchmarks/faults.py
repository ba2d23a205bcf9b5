"""Faults on real Horovod across two SSH hosts. It needs root, for the tests' cluster.

    python -m benchmarks.faults blame [--trials 20]
    python -m benchmarks.faults chaos [--faults 50] [--seed 0]

`blame` repeats each kind of failure and counts how often the right rank is named. `chaos` strikes
one training run of 4 ranks again and again, and compares its end with an undisturbed run's.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter

from tests.support.cluster import Cluster
from tests.support.launching import SCRIPTS, job_processes, wait_until

KINDS = {"exception": 1, "kill": 137, "segfault": 139, "leave": 1}
# What a chaos run draws from, with weights and the status that each must be reported with.
CHAOS = {
    **{kind: (11, status) for kind, status in KINDS.items()},
    "frozen": (2, 124),
    "missing": (2, 124),
    "agent": (2, 69),
    "host": (0, 69),
}


def attempts(site, name):
    return json.loads((site.folder / ".hvdlaunch/runs" / name / "run.json").read_text())["attempts"]


def blame(site, flags):
    right = Counter()
    for kind, status in KINDS.items():
        for trial in range(flags.trials):
            name = f"{kind}-{trial}"
            site.start(
                "train", "-H", "a:1,b:1", "--name", name, SCRIPTS / "faulty.py", kind
            ).finish()
            (attempt,) = attempts(site, name)
            right[kind] += (attempt["rank"], attempt["status"]) == (1, status)
        print(f"{kind}: right in {right[kind]} of {flags.trials}", flush=True)
    return right.total() == len(KINDS) * flags.trials


def chaos(site, flags):
    rng = random.Random(flags.seed)
    kinds = rng.choices(list(CHAOS), [weight for weight, _ in CHAOS.values()], k=flags.faults)
    kinds[-1] = "host"  # which never returns, so the job ends on 2 ranks
    faults = [
        (kind, rng.randrange(4), 5 * (n + 1) + rng.randrange(2)) for n, kind in enumerate(kinds)
    ]

    def train(name, faults):
        options = [
            "--name",
            name,
            "--max-restarts",
            str(len(faults)),
            "--hang-timeout",
            "5",
            "--min-ranks",
            "2",
        ]
        job = [
            SCRIPTS / "struck.py",
            f"/mnt/{name}",
            str(5 * flags.faults + 20),
            json.dumps(faults),
        ]
        done = site.start_four(*options, *job).finish(0, seconds=120 + 90 * len(faults))
        return json.loads(done.lines(0)[-1]), done.seconds

    (calm, _), (struck, seconds) = train("calm", []), train("struck", faults)
    wait_until(lambda: not job_processes(), 5, "the end of every process")
    right = 0
    for (kind, rank, _), attempt in zip(faults, attempts(site, "struck")[:-1], strict=True):
        named = (
            attempt["report"].startswith(f"{'aabb'[rank]} was lost")
            if kind in ("agent", "host")
            else attempt["rank"] == rank
        )
        right += named and attempt["status"] == CHAOS[kind][1]
        if not named:
            print(f"{kind} on rank {rank} was reported as: {attempt['report']}")
    difference = max(abs(one - other) for one, other in zip(calm, struck, strict=True))
    print(f"{dict(Counter(kinds))} in {seconds:.0f} s, and no process is left")
    print(
        f"blamed rightly: {right} of {len(faults)}; largest difference in weights: {difference:g}"
    )
    return right == len(faults) and difference <= 1e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("which", choices=["blame", "chaos"])
    for name, default in (("trials", 20), ("faults", 50), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(folder, "ab")
        try:
            with cluster.site(folder) as site:
                met = {"blame": blame, "chaos": chaos}[flags.which](site, flags)
        finally:
            cluster.close()
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()

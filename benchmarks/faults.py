"""Repeat each kind of failure on real Horovod, and count how often the right rank is named.

    python -m benchmarks.faults [--trials 20]

It needs root, for the tests' cluster.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter

from tests.support.cluster import Cluster
from tests.support.launching import SCRIPTS

KINDS = {"exception": 1, "kill": 137, "segfault": 139, "leave": 1}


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(folder, "ab")
        try:
            with cluster.site(folder) as site:
                met = blame(site, flags)
        finally:
            cluster.close()
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()

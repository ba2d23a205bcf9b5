"""What the launcher costs: the time of its checks, and its memory under a flood of output.

python -m benchmarks.overhead
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hvdlaunch.launcher.checks.preflight import preflight
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.plan.model import RunIdentity
from hvdlaunch.launcher.prepare.survey import survey
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from tests.support import nvidia_smi
from tests.support.launching import HVDLAUNCH

FLOODS = {
    "200 MB of lines": "yes $(printf %099d) | head -c 200000000",
    "2 GB of lines": "yes $(printf %099d) | head -c 2000000000",
    "one line of 500 MB": "head -c 500000000 /dev/zero | tr '\\0' x",
}


def checks_seconds(folder):
    """Gathering every fact of a host with 8 GPUs, planning, and judging them all."""
    path = f"{nvidia_smi.install(Path(folder) / 'bin', 8)}:{os.environ['PATH']}"
    spec = JobSpec((HostSpec("localhost", env={"PATH": path}),))
    seconds = []
    for _ in range(9):
        with Cluster() as cluster:
            cluster.connect(spec.hosts, 10)
            started = time.perf_counter()
            preflight(survey(cluster, spec, RunIdentity("id", folder)))
            seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def peak_megabytes(flood):
    with tempfile.TemporaryDirectory() as folder:
        command = [HVDLAUNCH, "train", "--device", "cpu", "--run-dir", folder, "sh", "-c", flood]
        launcher = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peak = 0
        while launcher.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                peak = int(
                    Path(f"/proc/{launcher.pid}/status")
                    .read_text()
                    .partition("VmHWM:")[2]
                    .split()[0]
                )
            time.sleep(0.02)
    if launcher.returncode:
        sys.exit(f"`{flood}` ended with status {launcher.returncode}")
    return peak / 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        seconds = checks_seconds(folder)
    print(f"facts, plan and checks: {seconds:.3f} s")
    peaks = {name: peak_megabytes(flood) for name, flood in FLOODS.items()}
    for name, peak in peaks.items():
        print(f"{name}: the launcher peaks at {peak:.0f} MB")
    if seconds > 0.3 or max(peaks.values()) > 2 * peaks["200 MB of lines"]:
        sys.exit("a target was missed: checks within 0.3 s, and memory that stays flat")


if __name__ == "__main__":
    main()

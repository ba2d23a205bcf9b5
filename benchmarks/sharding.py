"""Time and memory of sharding a DeepSpeech manifest, beside a bare `csv` read and write.

    python benchmarks/sharding.py

One host writes all 4 shards, which is the most work a host can have. The manifest has a size
column and relative paths, so rows are sorted, balanced and rewritten.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hvdlaunch.host.system.children import module_command
from hvdlaunch.shared.protocol import wire
from hvdlaunch.shared.protocol.questions import ManifestToShard, Reply, ShardFile, WriteShards
from hvdlaunch.shared.protocol.record import Message

BARE = """
import csv, sys
with open(sys.argv[1], newline="") as source, open(sys.argv[2], "w", newline="") as target:
    csv.writer(target).writerows(csv.reader(source))
"""
WORDS = "the quick brown fox jumps over a lazy dog and then runs far away".split()


def make_manifest(folder, rows):
    rng = random.Random(0)
    (folder / "clips").mkdir(exist_ok=True)
    for row in range(200):
        (folder / f"clips/{row:08}.wav").touch()
    with open(folder / "train.csv", "w") as file:
        file.write("wav_filename,wav_filesize,transcript\n")
        for row in range(rows):
            text = " ".join(rng.choices(WORDS, k=10))
            file.write(f"clips/{row:08}.wav,{int(rng.lognormvariate(12, 0.6))},{text}\n")
    return str(folder / "train.csv")


def measure(command, request=""):
    """Seconds, and the peak of resident memory in bytes."""
    started = time.perf_counter()
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    child.stdin.write(request)
    child.stdin.close()
    _, status, usage = os.wait4(child.pid, 0)
    seconds, output = time.perf_counter() - started, child.stdout.read()
    if status or (request and not isinstance(wire.decode(output.encode(), Message), Reply)):
        sys.exit(f"{command} failed: {output}")
    return seconds, usage.ru_maxrss * 1024


def main():
    met = True
    for rows, repeats in ((1_000_000, 5), (10_000_000, 1)):
        with tempfile.TemporaryDirectory() as name:
            path = make_manifest(Path(name), rows)
            folders = [f"{name}/shards/{rank}" for rank in range(4)]
            shards = [ShardFile(n, each, f"{each}/train.csv") for n, each in enumerate(folders)]
            manifest = ManifestToShard("train", path, True, shards)
            request = wire.encode(WriteShards(4, [manifest])).decode()
            bare, ours = [], []
            for _ in range(repeats):
                bare.append(measure([sys.executable, "-c", BARE, path, f"{name}/copy.csv"])[0])
                ours.append(measure(module_command("hvdlaunch.host.agent.sharding"), request))
        seconds, peak = statistics.median(s for s, _ in ours), max(p for _, p in ours)
        ratio = seconds / statistics.median(bare)
        print(f"{rows:>10,} rows: {seconds:.1f} s, {ratio:.2f} x csv, {peak / 1e9:.2f} GB")
        met &= ratio <= 3 if rows == 1_000_000 else peak <= 1.5e9
    sys.exit(0 if met else "a target was missed: 3 x csv at 1,000,000 rows, 1.5 GB at 10,000,000")


if __name__ == "__main__":
    main()

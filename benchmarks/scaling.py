"""Does 16 times the batch learn what the base batch learns, in the same epochs?

    python -m benchmarks.scaling FOLDER [TASK...] [--plot docs/scaling.svg]

FOLDER holds spoken digits, as train.csv, dev.csv and test.csv in DeepSpeech's layout. The plot
needs matplotlib. Finished runs are kept in --results, so an interrupted benchmark can go on.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.rig import JOBS
from benchmarks.speech import EXAMPLE

TASKS = ("convnet", "transformer-4", "transformer-12", "speech")
WAYS, SEEDS, GROWTH = ("base", "auto", "linear", "sqrt"), (0, 1, 2), "16"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}


def spectrogram(path):
    """Return 32 bands at 32 times, however long the clip is."""
    with wave.open(str(path)) as clip:
        samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16)
    starts = np.linspace(0, len(samples) - 256, 32).astype(int)
    spectra = np.abs(np.fft.rfft(samples[starts[:, None] + np.arange(256)] * np.hanning(256)))
    bands = np.log(1 + spectra[:, :128].reshape(32, 32, 4, 1).mean(axis=2))
    return (bands - bands.mean()) / bands.std()


def write_features(data, path):
    arrays = []
    for names in (["train"], ["dev", "test"]):
        texts = ((data / f"{name}.csv").read_text().splitlines() for name in names)
        rows = [row for lines in texts for row in csv.DictReader(lines)]
        arrays.append(np.float32([spectrogram(data / row["wav_filename"]) for row in rows]))
        arrays.append(np.unique([row["transcript"] for row in rows], return_inverse=True)[1])
    np.savez(path, *arrays)


def train(data, features, task, way, seed):
    """The net with batch norm runs on real ranks. For the others, accumulation does the same."""
    ranks = GROWTH if task == "convnet" and way != "base" else "1"
    options = ["-np", ranks, "--seed", str(seed)]
    if way != "base":
        options += ["--lr-scaling", way, *["--accumulate", GROWTH] * (ranks == "1")]
    if task == "speech":
        files = [f"--{name}_files={data / name}.csv" for name in ("train", "dev", "test")]
        options += [EXAMPLE, *files]
    else:
        options += [
            "--auto",
            JOBS / "tasks.py",
            *task.split("-"),
            *[features] * (task == "convnet"),
        ]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hvdlaunch", "train", *options]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | ONE_THREAD, capture_output=True, text=True
        )
    if done.returncode and "NaN" not in done.stderr:
        sys.exit(done.stderr)
    curve = [100 * float(e) for e in re.findall(r"val_(?:exact|accuracy): (\S+)", done.stdout)]
    test = re.search(r"test: ([\d.]+)%", done.stdout)
    worth = re.search(r"Over the run, an example is worth (\d+)%", done.stderr)
    return {
        "score": 0 if done.returncode else float(test[1]) if test else curve[-1],
        "curve": curve,
        "worth": worth and int(worth[1]),
        "is_past": "past its useful batch" in done.stderr,
    }


def plot(runs, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, row = plt.subplots(1, len(runs), figsize=(12, 3.3), layout="constrained", squeeze=False)
    for axes, (task, ways) in zip(row[0], runs.items(), strict=True):
        for way, own in ways.items():
            by_epoch = list(zip(*(run["curve"] for run in own), strict=False))
            epochs = range(1, len(by_epoch) + 1)
            axes.plot(epochs, list(map(mean, by_epoch)), label=way)
            axes.fill_between(
                epochs, list(map(min, by_epoch)), list(map(max, by_epoch)), alpha=0.15
            )
        axes.set(title=task, xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
    row[0, 0].set(ylabel="held-out accuracy (%)")
    row[0, 0].legend(title=f"mean and range of {len(SEEDS)} seeds", loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def report(runs):
    """Print the table, and return the targets that were missed."""
    print("| Task | " + " | ".join(WAYS) + " | An example's worth |\n" + "|---" * 6 + "|")
    missed = []
    for task, ways in runs.items():
        scores = {way: [run["score"] for run in own] for way, own in ways.items()}
        cells = [f"{mean(e):.1f} ({min(e):.1f} to {max(e):.1f})" for e in scores.values()]
        worth = mean(run["worth"] for run in ways["auto"])
        print(f"| {task} | " + " | ".join(cells) + f" | {worth:.0f}% |")
        means = {way: mean(each) for way, each in scores.items()}
        if means["auto"] < max(means["linear"], means["sqrt"]) - 1:
            missed.append(f"{task} is clearly worse than under another rule")
        if means["auto"] < means["base"] - 1:
            said = sum(run["is_past"] for run in ways["auto"])
            missed.append(
                f"{task} is not within 1 point; {said} runs said that it is past its batch"
            )
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="FOLDER")
    parser.add_argument("tasks", nargs="*", metavar="TASK", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--results", type=Path, default=Path(".hvdlaunch/scaling"))
    parser.add_argument("--plot", metavar="FILE")
    flags = parser.parse_args()
    flags.results.mkdir(parents=True, exist_ok=True)
    data, features = flags.data.resolve(), flags.results.resolve() / "features.npz"
    if not features.exists():
        write_features(data, features)

    def remembered(task, way, seed):
        path = flags.results / f"{task}-{way}-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(train(data, features, task, way, seed)))
            print(f"{path.stem}: {path.read_text()}", file=sys.stderr)
        return json.loads(path.read_text())

    runs = {}
    for task in flags.tasks:
        with ThreadPoolExecutor(1 if task == "convnet" else os.cpu_count()) as pool:
            begun = {(w, s): pool.submit(remembered, task, w, s) for s in SEEDS for w in WAYS}
        runs[task] = {way: [begun[way, seed].result() for seed in SEEDS] for way in WAYS}
    missed = report(runs)
    if flags.plot:
        plot(runs, flags.plot)
    sys.exit("\n".join(f"a target was missed: {each}" for each in missed) or None)


if __name__ == "__main__":
    main()

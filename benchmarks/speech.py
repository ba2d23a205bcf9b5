"""Does the speech example learn as well on 4 ranks as on 1, at equal epochs?

    python benchmarks/speech.py FOLDER [--plot docs/speech.svg]

FOLDER holds train.csv, dev.csv and test.csv in DeepSpeech's layout. The plot needs matplotlib.
Finished runs are remembered in --results, so an interrupted benchmark can be continued.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "speech" / "train.py"
ALONE, RECOMMENDED = "1 rank", "4 ranks, square root, warm-up"
LOW_RANK = RECOMMENDED + ", low rank"
SETTINGS = {
    ALONE: ("1", "none", "0"),
    "4 ranks, no scaling": ("4", "none", "0"),
    "4 ranks, square root": ("4", "sqrt", "0"),
    RECOMMENDED: ("4", "sqrt", "2"),
    LOW_RANK: ("4", "sqrt", "2", "--compression=lowrank"),
}
SEEDS = (0, 1, 2)


def train(data, setting, seed):
    ranks, scaling, warmup, *more = SETTINGS[setting]
    options = [
        "-np",
        ranks,
        "--lr-scaling",
        scaling,
        "--warmup-epochs",
        warmup,
        "--seed",
        str(seed),
        *more,
    ]
    files = [f"--{name}_files={data / name}.csv" for name in ("train", "dev", "test")]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hvdlaunch", "train", *options, EXAMPLE, *files]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {
        "test": float(re.search(r"test: ([\d.]+)%", done.stdout)[1]),
        "dev": [100 * float(score) for score in re.findall(r"val_exact: (\S+)", done.stdout)],
    }


def plot(runs, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for setting, own in runs.items():
        by_epoch = list(zip(*(run["dev"] for run in own), strict=True))
        epochs = range(1, len(by_epoch) + 1)
        axes.plot(epochs, list(map(statistics.mean, by_epoch)), label=setting)
        axes.fill_between(epochs, list(map(min, by_epoch)), list(map(max, by_epoch)), alpha=0.15)
    axes.set(xlabel="epoch", ylabel="dev transcripts exactly right (%)", ylim=(0, 100))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(title=f"mean and range of {len(SEEDS)} seeds", loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="FOLDER")
    parser.add_argument("--results", type=Path, default=Path(".hvdlaunch/speech.json"))
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--compression", action="store_true", help="compare just with and without")
    flags = parser.parse_args()
    flags.results.parent.mkdir(parents=True, exist_ok=True)
    runs = json.loads(flags.results.read_text()) if flags.results.exists() else {}
    for index, seed in enumerate(SEEDS):
        for setting in (RECOMMENDED, LOW_RANK) if flags.compression else SETTINGS:
            if len(runs.setdefault(setting, [])) <= index:
                runs[setting].append(train(flags.data.resolve(), setting, seed))
                flags.results.write_text(json.dumps(runs))
                print(f"{setting}, seed {seed}: {runs[setting][-1]['test']}%", file=sys.stderr)

    means = {setting: statistics.mean(run["test"] for run in own) for setting, own in runs.items()}
    print("| Setting | Test transcripts exactly right | By seed |\n|---|---|---|")
    for setting, own in runs.items():
        seeds = ", ".join(f"{run['test']:.1f}" for run in own)
        print(f"| {setting} | {means[setting]:.1f}% | {seeds} |")
    if flags.plot:
        plot(runs, flags.plot)
    if means[LOW_RANK] < means[RECOMMENDED] - 1:
        sys.exit("a target was missed: low rank within 1 point of no compression")
    if means[RECOMMENDED] < max(85, means.get(ALONE, 0) - 2):
        sys.exit("a target was missed: at least 85%, and within 2 points of 1 rank")


if __name__ == "__main__":
    main()

"""Run the parts of a benchmark on the cluster, and print each figure as a ratio to its peer's."""

import argparse
import sys
from typing import NamedTuple

from benchmarks.rig import command, rig, seconds


class Row(NamedTuple):
    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    target: float | None


def plot(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    rows = [row for row in rows if row.target]
    figure, axes = plt.subplots(figsize=(8, 0.33 * len(rows) + 1), layout="constrained")
    labels = [f"{row.work} / {row.peer}".replace("`", "") for row in rows]
    shares = [100 * row.ours / row.theirs / row.target for row in rows]
    axes.barh(labels, shares, color=["tab:blue" if each <= 100 else "tab:red" for each in shares])
    axes.axvline(100, color="black", linewidth=1)
    axes.set_xlabel("measured ratio, in % of its target; shorter is better")
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main(description, functions, hosts):
    parts = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - parts.keys():
        parser.error(f"there is no part named {unknown.pop()}")
    rows = []
    print("| Work | hvdlaunch | Peer | Its figure | Ratio | Target |\n" + "|---" * 6 + "|")
    with rig(hosts) as site:
        seconds(
            site, *command("hvdlaunch", hosts, 1), "true"
        )  # which sends the agent to every host
        for name in flags.parts or parts:
            for row in parts[name](site, flags.repeats):
                rows.append(row)
                ours, theirs = (
                    f"{each:,.{2 * (each < 10)}f} {row.unit}" for each in (row.ours, row.theirs)
                )
                ratio = row.ours / row.theirs
                goal = f"{row.target:g}" + ", missed" * (ratio > row.target) if row.target else ""
                print(
                    f"| {row.work} | {ours} | {row.peer} | {theirs} | {ratio:.3g} | {goal} |",
                    flush=True,
                )
    if flags.plot:
        plot(rows, flags.plot)
    if any(row.target and row.ours / row.theirs > row.target for row in rows):
        sys.exit("a target was missed")

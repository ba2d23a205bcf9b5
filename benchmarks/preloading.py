"""How many training scripts can be preloaded: `python -m benchmarks.preloading FOLDER...`

Each FOLDER is a project. A training script is a file of it that has no other importing it, names
TensorFlow or Keras, and calls fit, apply_gradients, train_on_batch or minimize.
"""

import ast
import re
import sys
from pathlib import Path

from hvdlaunch.host.probes.preloadable import decide

TRAINS = re.compile(rb"\.(fit|fit_generator|apply_gradients|train_on_batch|minimize)\(")


def scripts(folder):
    texts = {path: path.read_bytes() for path in sorted(folder.rglob("*.py"))}
    lines = re.findall(rb"(?m)^\s*(?:from|import) .*", b"\n".join(texts.values()))
    imported = set(re.findall(r"\w+", b" ".join(lines).decode("latin-1")))
    for path, text in texts.items():
        is_candidate = TRAINS.search(text) and re.search(rb"tensorflow|keras", text)
        if is_candidate and path.stem not in imported and "test" not in path.stem:
            try:
                ast.parse(text)
            except SyntaxError:  # Python 2
                continue
            yield path


def main():
    counts = []
    for folder in map(Path, sys.argv[1:]):
        decisions = {path: decide(["python", str(path)], "") for path in scripts(folder)}
        for path, decision in decisions.items():
            if not decision.imports:
                print(f"  {path}: {decision.why}")
        counts.append((sum(bool(each.imports) for each in decisions.values()), len(decisions)))
        print(f"{folder.name}: {counts[-1][0]} of {counts[-1][1]}")
    preloaded, total = map(sum, zip(*counts, strict=True))
    print(f"in all: {preloaded} of {total}")
    sys.exit(0 if preloaded >= 0.9 * total else "the target of 9 in 10 was missed")


if __name__ == "__main__":
    main()

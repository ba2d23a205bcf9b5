"""The parsers meet mutations of valid input, and what longer runs of tests/fuzz.py found."""

import json
import random
from pathlib import Path

import pytest

from hvdlaunch.errors import UsageError
from tests import fuzz

FOUND = {
    "a number of 6,000 digits": ("hosts", b"a:1" + b"_000" * 2000, "not a whole number"),
    "4,096 names of 1 MB": ("host_ranges", b"a" * 900_000 + b"[1-4096]", "too long"),
    "a word of 1 MB": ("spec", b"command: " + b"a" * 900_000, "too long"),
}


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_mutations_raise_only_our_own_errors(name):
    rng, seeds = random.Random(0), fuzz.SEEDS[fuzz.TARGETS[name]]
    for seed in seeds:
        fuzz.TARGETS[name](seed)
    for _ in range(300):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randrange(1, 4)):
            start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
            piece = rng.choice([b"", rng.randbytes(1), data[other : other + 6]])
            data[start : start + rng.randrange(3)] = piece
        fuzz.run(name, bytes(data))


@pytest.mark.parametrize("case", FOUND)
def test_oversized_input_is_refused(case):
    name, data, words = FOUND[case]
    with pytest.raises(UsageError, match=words):
        fuzz.TARGETS[name](data)


def test_half_a_surrogate_pair_survives_sharding():
    fuzz.saved("clip.wav", b"")
    fuzz.manifest(rb'j{"audio": "clip.wav", "text": "\ud800"}')
    assert json.loads(Path(fuzz.FOLDER.name, "shards/0/rows.jsonl").read_text())["text"] == "\ud800"

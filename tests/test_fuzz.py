"""The parsers meet mutations of valid input, and what longer runs of tests/fuzz.py found."""

import random

import pytest

from tests import fuzz

FOUND = []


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


@pytest.mark.parametrize(("name", "data"), FOUND)
def test_what_fuzzing_found(name, data):
    fuzz.run(name, data)

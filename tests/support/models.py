"""How long the model-based tests run. MODEL_SEEDS=50 tries 50 times as many courses of events."""

import os


def seeds(usual):
    return range(usual * int(os.environ.get("MODEL_SEEDS", "1")))

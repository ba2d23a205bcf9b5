"""The library for training scripts: `import hvdlaunch.keras as hl`.

A script that uses it runs unchanged under hvdlaunch, plain `python`, `horovodrun` or `mpirun`.
"""

from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.models import distribute
from hvdlaunch.rank.keras.training import Training
from hvdlaunch.rank.tensorflow.job import Job, init
from hvdlaunch.rank.tensorflow.sharding import Shard, shard
from hvdlaunch.rank.training.errors import Drift, NotFinite

__all__ = [
    "Checkpoint",
    "Drift",
    "Job",
    "NotFinite",
    "Shard",
    "Training",
    "distribute",
    "init",
    "shard",
]

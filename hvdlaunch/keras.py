"""The library for training scripts: `import hvdlaunch.keras as hl`.

A script that uses it runs unchanged under hvdlaunch, plain `python`, `horovodrun` or `mpirun`.
"""

from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.guards import Drift, NotFinite
from hvdlaunch.rank.keras.models import distribute
from hvdlaunch.rank.keras.training import Training
from hvdlaunch.rank.tensorflow.job import Job, init
from hvdlaunch.rank.tensorflow.sharding import Shard, shard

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

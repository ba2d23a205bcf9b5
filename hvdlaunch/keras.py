"""The library for training scripts: `import hvdlaunch.keras as hl`.

A script that uses it runs unchanged under hvdlaunch, plain `python`, `horovodrun` or `mpirun`.
"""

from hvdlaunch.runtime.checkpoint import Checkpoint
from hvdlaunch.runtime.guards import Drift, NotFinite
from hvdlaunch.runtime.job import Job, init
from hvdlaunch.runtime.models import distribute
from hvdlaunch.runtime.sharding import Shard, shard
from hvdlaunch.runtime.training import Training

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

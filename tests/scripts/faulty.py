"""A stock Horovod loop in which rank 1 commits the fault that is named for this attempt."""

import os
import sys

import horovod.tensorflow as hvd
import tensorflow as tf
from faults import FAULTS, stuck_here

fault = sys.argv[1 + int(os.environ["HVDLAUNCH_ATTEMPT"])]
guilty = os.environ["HOROVOD_RANK"] == "1"
if guilty and fault == "late":
    stuck_here()
hvd.init()
for step in range(6):
    if step == 3 and fault == "all":
        stuck_here()
    if step == 3 and guilty:
        FAULTS[fault]()
    hvd.allreduce(tf.ones(3))

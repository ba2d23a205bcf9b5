"""A loop of its own that logs its rows: `seen_rows.py manifest|arrays|dataset STEP`.

It drains at that step. Validation takes for ever while the file `slow` exists.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from problems import dense, sgd

import hvdlaunch.keras as hl

job = hl.init()
model, optimizer = dense(), sgd(0.01)
training = hl.distribute(model, optimizer)
data = {
    "manifest": lambda: hl.shard(
        job.data["train"], 4, load=lambda r: tf.strings.to_number(r["id"])
    ),
    "arrays": lambda: hl.shard(np.arange(120), 4),
    "dataset": lambda: hl.shard(tf.data.Dataset.range(120).shard(job.size, job.rank), 4),
}[sys.argv[1]]()
for epoch in training.epochs(data, 1, hl.Checkpoint("saved")):
    for rows in epoch:
        optimizer.apply_gradients([(each * 1.0, each) for each in model.trainable_weights])
        with open(f"seen-{job.rank}", "a") as file:
            file.writelines(json.dumps(int(row)) + "\n" for row in rows.numpy())
        if training.step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGUSR1)
    while Path("slow").exists():
        print("validating")
        time.sleep(0.5)

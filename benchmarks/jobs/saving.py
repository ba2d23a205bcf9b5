"""Time the pause at each save of a large model: `saving.py MEGABYTES [FOLDER]`."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import keras
import numpy as np

import hvdlaunch.keras as hl

job = hl.init()
WIDTH = 2000  # With Adam's two moments, such a layer is 48 MB.
layers = [keras.layers.Dense(WIDTH) for _ in range(round(int(sys.argv[1]) / 48))]
model = keras.Sequential([keras.Input((WIDTH,)), *layers])
model.compile(keras.optimizers.Adam(1e-6), "mse")
hl.distribute(model)
ended, pauses = [], []


def begin(batch, logs):
    pauses.extend(time.perf_counter() - each for each in ended[-1:])


watch = keras.callbacks.LambdaCallback(
    on_train_batch_begin=begin, on_train_batch_end=lambda n, logs: ended.append(time.perf_counter())
)
saving = [hl.Checkpoint(folder, every=6, keep=1) for folder in sys.argv[2:]]
rows = np.ones((45 * job.size, WIDTH), "float32")
model.fit(rows, rows, 1, verbose=0, callbacks=[*saving, watch])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
if saving:  # A file's name begins with its number. The last two saves follow the last batch.
    pauses = sorted(pauses)[2 - int(Path(saving[0].last).name[:6]) :]

state, copies = [each.numpy() for each in (*model.weights, *model.optimizer.variables)], []
for _ in range(5):
    began = time.perf_counter()
    copy = [each.copy() for each in state]
    copies.append(time.perf_counter() - began)
    del copy
figures = {
    "saves": len(pauses),
    "pause": statistics.median(pauses),
    "copy": statistics.median(copies),
    "peak": peak,
}
job.print(json.dumps({**figures, "bytes": sum(each.nbytes for each in state)}))

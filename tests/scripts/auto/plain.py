"""Plain Keras that logs each row it trains on. Its arguments are NAME=VALUE pairs."""

import csv
import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

given = {"epochs": "3", "rows": "120", "activation": "tanh"} | dict(
    a.split("=") for a in sys.argv[1:]
)
attempt, rank = (os.environ["HVDLAUNCH_" + name] for name in ("ATTEMPT", "RANK"))
ids = np.arange(int(given["rows"]))
if "HVDLAUNCH_DATA_TRAIN" in os.environ:
    with open(os.environ["HVDLAUNCH_DATA_TRAIN"]) as file:
        ids = np.array([int(row["id"]) for row in csv.DictReader(file)])
epochs, seen = [], []


class Spy(keras.layers.Layer):
    def call(self, rows, training=False):
        if training:
            tf.numpy_function(
                lambda own: seen.extend([epochs[-1], int(n)] for n in own[:, 0]), [rows], []
            )
        return rows / 120


def on_batch(batch, logs):
    time.sleep(float(given.get("pause", 0)) * (not Path("hurry").exists()))
    if given.get("stop") == f"{epochs[-1]}:{batch}":
        os.kill(os.getpid(), signal.SIGUSR1)


def on_epoch_end(epoch, logs):
    with open("epochs", "a") as file:
        file.write(f"{epoch}\n")
    print("epoch", epoch, "of attempt", attempt)
    if "own" in given:
        model.save_weights("own.weights.h5")


model = keras.Sequential(
    [keras.Input((1,)), Spy(), keras.layers.Dense(3, given["activation"]), keras.layers.Dense(1)]
)
model.compile(keras.optimizers.SGD(float(given.get("rate", 0.01))), "mse")
done = 0
if "own" in given and Path("own.weights.h5").exists():
    model.load_weights("own.weights.h5")
    done = len(Path("epochs").read_text().split())
watch = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
    on_train_batch_begin=on_batch,
    on_epoch_end=on_epoch_end,
)
x = ids[:, None].astype("float32")
try:
    model.fit(x, np.sin(x / 20), 4, int(given["epochs"]) - done, verbose=0, callbacks=[watch])
finally:
    Path(f"seen-{attempt}-{rank}.json").write_text(json.dumps(seen))
weights = np.concatenate([each.ravel() for each in model.get_weights()]).tolist()
rate = float(model.optimizer.learning_rate.numpy())
print(json.dumps({"weights": weights, "epochs": epochs, "rate": rate}))

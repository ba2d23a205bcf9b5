"""For one GPU, with an hl.Checkpoint. Its arguments are a folder, and when rank 1 dies."""

import json
import os
import signal
import sys

import numpy as np
import tensorflow as tf

import hvdlaunch.keras as hl

keras = tf.keras
x = np.random.RandomState(0).randn(75, 3).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(75).map(lambda a, b: (a, b * 2))
layers = [keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 60)), "mse")
seen = []


def watch(batch, logs):
    seen.append(int(model.optimizer.iterations))
    is_victim = os.environ["HVDLAUNCH_RANK"] == "1" and sys.argv[2:]
    if is_victim and seen[-1] >= int(sys.argv[2 + int(os.environ["HVDLAUNCH_ATTEMPT"])]):
        os.kill(os.getpid(), signal.SIGKILL)


def saving():
    return [
        hl.Checkpoint(sys.argv[1], every=1),
        keras.callbacks.LambdaCallback(on_train_batch_begin=watch),
    ]


model.fit(x, x[:, :1], 8, epochs=2, verbose=0, callbacks=saving())
model.fit(rows.batch(8).repeat(), epochs=3, steps_per_epoch=7, verbose=0, callbacks=saving())
weights = np.concatenate([each.ravel() for each in model.get_weights()]).tolist()
print(json.dumps({"from": seen[0], "to": int(model.optimizer.iterations), "weights": weights}))

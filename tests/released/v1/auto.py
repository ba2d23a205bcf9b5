"""For --auto. With the argument `slow`, it waits to be stopped."""

import json
import sys
import time

import keras
import numpy as np

from hvdlaunch.keras import Checkpoint

x = np.random.RandomState(0).randn(48, 3).astype("float32")
start = keras.initializers.Constant(0.1)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer=start)])
model.compile(keras.optimizers.Adam(0.01), "mse")


def watch(batch, logs):
    if sys.argv[1:] == ["slow"] and model.history.epoch:
        print("waiting")
        time.sleep(2)


callbacks = [
    Checkpoint("checkpoints", keep=1),
    keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=10),
    keras.callbacks.LambdaCallback(on_train_batch_begin=watch),
]
model.fit(x, x.sum(axis=1), 4, epochs=4, verbose=0, callbacks=callbacks)
print(json.dumps(np.concatenate([each.ravel() for each in model.get_weights()]).tolist()))

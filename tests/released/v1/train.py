"""Trains for three epochs with checkpoints. With the argument `slow`, it waits to be stopped."""

import json
import sys
import time

import numpy as np
import tensorflow as tf

import hvdlaunch.keras as hl

keras = tf.keras
job = hl.init()
x = np.random.RandomState(0).randn(48, 3).astype("float32")
start = keras.initializers.Constant(0.1)
layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1, kernel_initializer=start)]
model = keras.Sequential([keras.Input((3,)), *layers])
model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
training = hl.distribute(model)
steps = []


def watch(batch, logs):
    steps.append(training.step)
    if sys.argv[1:] == ["slow"] and training.step >= 7:
        print("waiting")
        time.sleep(2)


callbacks = [
    hl.Checkpoint("checkpoints", keep=1),
    keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=10),
    keras.callbacks.LambdaCallback(on_train_batch_begin=watch),
]
rows = hl.shard((x, x.sum(axis=1)))
history = model.fit(rows, epochs=3, verbose=0, callbacks=callbacks).history
weights = np.concatenate([each.ravel() for each in model.get_weights()]).tolist()
job.print(json.dumps({"first step": steps[0], "weights": weights, "losses": history["loss"]}))

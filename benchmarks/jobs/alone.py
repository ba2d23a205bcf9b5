"""Milliseconds for a step on one rank, in turns with Keras's own `fit`: `alone.py auto|library`."""

import inspect
import json
import sys
import time

import numpy as np
import tensorflow as tf

keras = tf.keras
ROUNDS, EPOCHS = 3, 4
# layers, width, batch, steps in an epoch, and the options of compile
MODELS = {
    "without XLA": (6, 256, 128, 60, {"jit_compile": False}),
    "`jit_compile=True`": (6, 256, 128, 60, {"jit_compile": True}),
    "tiny, `steps_per_execution=32`": (2, 16, 32, 1280, {"steps_per_execution": 32}),
}


def compare(layers, width, batch, steps, options, source):
    """Return the quickest whole epoch of each, since other load on the machine only adds time."""
    x = np.random.RandomState(0).randn(batch * steps, width).astype("float32")
    data = (x, x, batch)
    if source == "dataset":
        data = (tf.data.Dataset.from_tensor_slices((x, x)).batch(batch).prefetch(2),)

    def made():
        dense = [keras.layers.Dense(width, activation="tanh") for _ in range(layers)]
        model = keras.Sequential([keras.Input((width,)), *dense])
        model.compile(keras.optimizers.Adam(1e-4), "mse", **options)
        return model

    def timed(fit, model):
        ticks = []
        clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ticks.append(time.time()))
        fit(model, *data, epochs=EPOCHS, verbose=0, callbacks=[clock], shuffle=source == "arrays")
        return 1e3 * min(np.diff(ticks)) / steps

    ours, plain = made(), made()
    if sys.argv[1] == "library":
        import hvdlaunch.keras as hl

        hl.distribute(ours)
    fit = keras.Model.fit
    rounds = [(timed(fit, ours), timed(inspect.unwrap(fit), plain)) for _ in range(ROUNDS)]
    return np.min(rounds, axis=0).tolist()


for name, model in MODELS.items():
    for source in ("arrays", "dataset"):
        print(json.dumps([name, source, *compare(*model, source)]), flush=True)

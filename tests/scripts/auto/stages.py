"""Pretraining and two folds, each left out once its file exists. STOP names where to stop."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

x, folder = np.linspace(0, 1, 32)[:, None], Path(sys.argv[1])
folder.mkdir(exist_ok=True)


def fit(name, model, slope):
    def begin(epoch, logs):
        epochs.append(epoch)
        if os.environ.get("STOP") == name and epoch == 2:
            os.kill(os.getpid(), signal.SIGUSR1)

    epochs, watch = [], keras.callbacks.LambdaCallback(on_epoch_begin=begin)
    model.compile(keras.optimizers.SGD(float(os.environ.get("RATE", "0.1"))), "mse")
    model.fit(x, x * slope, 8, epochs=4, shuffle=False, verbose=0, callbacks=[watch])
    model.save(folder / f"{name}.keras")
    print(name, epochs, [round(each.item(), 5) for each in model.get_weights()])


for name, slope in (("base", 2), ("fold 0", 3), ("fold 1", 4)):
    if not (folder / f"{name}.keras").exists():
        layers = [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")]
        base = folder / "base.keras"
        fit(
            name,
            keras.saving.load_model(base) if base.exists() else keras.Sequential(layers),
            slope,
        )

"""A search that skips the trials it has done. With an argument, the third is stopped once."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

x = np.linspace(0, 1, 32)[:, None]
for rate in (0.1, 0.2, 0.3, 0.4):
    result, epochs = Path(f"{len(sys.argv)}-{rate}"), []
    if result.exists():
        continue

    def begin(epoch, logs, is_third=rate == 0.3, epochs=epochs):
        epochs.append(epoch)
        if sys.argv[1:] and is_third and epochs == [0, 1, 2]:
            os.kill(os.getpid(), signal.SIGUSR1)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(rate), "mse")
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=begin)
    model.fit(x, x * 3, 8, epochs=4, shuffle=False, verbose=0, callbacks=[watch])
    result.write_text(str(model.get_weights()))
    print(rate, epochs)

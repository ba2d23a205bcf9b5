"""Plain, deterministic Keras, with a weight for each row that counts the updates it was in.

It ends after the epoch that the file `last` names, and slows down while there is none.
"""

import json
import time
from pathlib import Path

import keras
import numpy as np

ROWS, RATE = 48 * 25, 2**-6
x = np.random.RandomState(0).randn(ROWS, 4).astype("float32")
numbers, inputs = keras.Input((), dtype="int32"), keras.Input((4,))
visits = keras.layers.Embedding(ROWS, 1, "zeros")
ballast = keras.layers.Embedding(5_000_000, 1, "zeros", trainable=False)  # so that a save lasts
guess = keras.layers.Dense(1)(keras.layers.Dense(8, "tanh")(inputs))
model = keras.Model([numbers, inputs], [visits(numbers) + ballast(numbers), guess])
model.compile(keras.optimizers.SGD(RATE), [lambda _, count: -count, "mse"])


class Pace(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0 if Path("last").exists() else 0.005)

    def on_epoch_end(self, epoch, logs=None):
        print("epoch", epoch)
        self.model.stop_training = Path("last").exists() and epoch >= int(Path("last").read_text())


targets = [np.zeros(ROWS), x[:, :1] * x[:, 1:2]]
history = model.fit([np.arange(ROWS), x], targets, 12, 10**6, verbose=0, callbacks=[Pace()])
learnt = [each.numpy().ravel() for each in model.trainable_weights if each is not visits.embeddings]
result = {
    "visits": (visits.embeddings.numpy().ravel() * 12 / RATE).tolist(),
    "weights": np.concatenate(learnt).tolist(),
    "epochs": history.epoch,
}
print(json.dumps(result))

"""A cached dataset, in executions of two steps. The first attempt stops in the second epoch."""

import json
import os
import signal

import tensorflow as tf

keras, ROWS = tf.keras, 203


class Watching(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([keras.Input((30,)), keras.layers.Dense(30)])
        self.built = True

    def train_step(self, rows):
        tf.numpy_function(note, [rows], [])
        x = tf.one_hot(rows % 30, 30)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.net(x) - x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
        return {"error": loss}


def note(rows):
    if len(rows) > 1:  # A single row is what a rank without a batch runs, with no weight.
        print(json.dumps([epochs[-1], rows.tolist()]))


def error():
    return float(tf.reduce_mean((model.net(tf.eye(30)) - tf.eye(30)) ** 2))


def stop(batch, logs):
    if os.environ["HVDLAUNCH_ATTEMPT"] == "0" and (epochs[-1], batch) == (1, 16):
        os.kill(os.getpid(), signal.SIGUSR1)


model, epochs = Watching(), []
model.compile(keras.optimizers.SGD(5.0), steps_per_execution=2)
watch = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, _: epochs.append(epoch),
    on_train_batch_begin=stop,
)
rows = tf.data.Dataset.range(ROWS).map(lambda row: ROWS - 1 - row).cache().shuffle(ROWS)
before = error()
model.fit(rows.batch(4), epochs=3, verbose=0, callbacks=[watch])
print(error() / before)

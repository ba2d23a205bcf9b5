"""What `hvdlaunch bench` trains by default: dense layers of 4 million weights, on noise."""

import numpy as np
import tensorflow as tf

import hvdlaunch.keras as hl

WIDTH, LAYERS = 1024, 4

if __name__ == "__main__":
    job = hl.init(seed=0)
    keras, batch = tf.keras, job.batch_size or 128
    layers = [keras.layers.Dense(WIDTH, activation="tanh") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), "mse")
    hl.distribute(model, scaling="none")
    noise = np.random.RandomState(0).randn(batch, WIDTH).astype("float32")
    batches = tf.data.Dataset.from_tensors((noise, noise)).repeat()
    model.fit(batches, steps_per_epoch=10**8, verbose=0)

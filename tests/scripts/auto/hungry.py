"""For one GPU. TensorFlow runs out of memory above the batch that is the first argument."""

import json
import os
import sys

import tensorflow as tf
from trials import X, Y, compiled, flat, keras

MOST, EPOCHS = map(int, sys.argv[1:3])


class Hungry(keras.layers.Layer):
    def call(self, inputs):
        values = tf.cast(tf.shape(inputs)[0] > MOST, tf.int64) * 2**55
        return inputs + tf.reduce_sum(tf.random.uniform([values]))


model = compiled(keras.optimizers.Adam(0.01), Hungry())
if "LIBRARY" in os.environ:
    import hvdlaunch.keras as hl

    hl.distribute(model)
held_out = X[:40], Y[:40]
fit = model.fit(X[:64], Y[:64], 8, EPOCHS, verbose=0, shuffle=False, validation_data=held_out)
print(json.dumps([*flat(model), fit.history["val_loss"][-1]]))

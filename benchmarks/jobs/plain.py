"""A convolutional network in plain Keras, which trains until it is stopped."""

import keras
import numpy as np

images, labels = np.random.rand(20000, 28, 28, 1).astype("float32"), np.random.randint(0, 10, 20000)
model = keras.Sequential([keras.Input((28, 28, 1))])
for width in (32, 64):
    model.add(keras.layers.Conv2D(width, 3, activation="relu"))
    model.add(keras.layers.MaxPooling2D())
for layer in (keras.layers.Flatten(), keras.layers.Dense(512, "relu"), keras.layers.Dense(10)):
    model.add(layer)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(images, labels, 64, epochs=10000, verbose=0)

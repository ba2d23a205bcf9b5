"""Scripts for one GPU: `tasks.py convnet FEATURES.npz` or `tasks.py transformer EPOCHS`."""

import sys

import keras
import numpy as np

layers, CosineDecay = keras.layers, keras.optimizers.schedules.CosineDecay
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def convnet(path):
    """Tell spoken digits from their spectrograms."""
    x, y, held_x, held_y = np.load(path).values()
    batch, epochs, blocks = 8, 15, []
    for width in (16, 32, 64):
        convolution = layers.Conv2D(width, 3, strides=2, padding="same", use_bias=False)
        blocks += [convolution, layers.BatchNormalization(), layers.ReLU()]
    head = [layers.Flatten(), layers.Dropout(0.3), layers.Dense(10)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *blocks, *head])
    rate = CosineDecay(0.003, epochs * len(x) // batch)
    optimizer = keras.optimizers.SGD(rate, momentum=0.9, weight_decay=0.005)
    model.compile(optimizer, LOSS, metrics=["accuracy"])
    model.fit(
        x, y, batch, epochs, verbose=2, validation_data=(held_x, held_y), validation_batch_size=64
    )


def transformer(epochs):
    """Sort 12 symbols out of 32."""
    x = np.random.RandomState(0).randint(32, size=(34000, 12))
    batch, epochs, held, width = 16, int(epochs), 2000, 32
    symbols = keras.Input((12,), dtype="int32")
    places = keras.ops.zeros_like(symbols) + np.arange(12, dtype="int32")
    at = layers.Embedding(32, width)(symbols) + layers.Embedding(12, width)(places)
    for _ in range(2):
        normal = layers.LayerNormalization()(at)
        at += layers.MultiHeadAttention(2, width // 2)(normal, normal)
        at += layers.Dense(width)(layers.Dense(2 * width, "relu")(layers.LayerNormalization()(at)))
    model = keras.Model(symbols, layers.Dense(32)(layers.LayerNormalization()(at)))
    rate = CosineDecay(0.002, epochs * (len(x) - held) // batch)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.05, beta_2=0.98, global_clipnorm=1.0)
    model.compile(optimizer, LOSS, metrics=["accuracy"], jit_compile=True, steps_per_execution=32)
    y = np.sort(x)
    model.fit(
        x[held:],
        y[held:],
        batch,
        epochs,
        verbose=2,
        validation_data=(x[:held], y[:held]),
        validation_batch_size=250,
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

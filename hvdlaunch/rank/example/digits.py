"""Learn to read handwritten digits. README.md beside this file credits the data."""

import hashlib
import os

import horovod.tensorflow as hvd
import keras
import numpy as np

import hvdlaunch.keras as hl

EPOCHS = 20
HELD_OUT = 360


def main() -> None:
    job = hl.init(seed=0)
    table = np.loadtxt(os.path.join(os.path.dirname(__file__), "digits.csv.gz"), delimiter=",")
    table = table[np.random.RandomState(0).permutation(len(table))]
    pixels, digits = table[:, :64] / 16, table[:, 64].astype("int32")
    train = hl.shard((pixels[HELD_OUT:], digits[HELD_OUT:]), job.batch_size or 16)
    held_out = hl.shard((pixels[:HELD_OUT], digits[:HELD_OUT]), 128, evaluation=True)

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.03, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    hl.distribute(model, scaling="auto")
    job.print(f"{len(table) - HELD_OUT} training rows, {len(train)} batches an epoch on each rank")
    model.fit(train, epochs=EPOCHS, verbose=2)

    accuracy = model.evaluate(held_out, verbose=0, return_dict=True)["accuracy"]
    job.print(f"accuracy on {HELD_OUT} held-out rows: {accuracy:.1%}")
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights()))
    if len(set(hvd.allgather_object(digest.hexdigest()))) > 1:
        raise SystemExit("the ranks ended with different weights")
    job.print(f"all {job.size} ranks ended with the same weights ({digest.hexdigest()[:12]})")


if __name__ == "__main__":
    main()

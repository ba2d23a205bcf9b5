"""Written for one GPU. It knows nothing of Horovod, and its argument is its batch size."""

import os
import sys

import numpy as np
import tensorflow as tf
from problems import BASE_RATE, EPOCHS, X, Y, dense, flat, keras, save, sgd

BATCH, RANK = int(sys.argv[1]), int(os.environ.get("HOROVOD_RANK", 0))
RATE = BASE_RATE if "HOROVOD_RANK" in os.environ else BASE_RATE * 2
shuffled = tf.data.Dataset.range(12).shuffle(12).map(lambda n: (tf.fill([6], float(n)), Y[0]))
results = {}


def compiled():
    keras.utils.set_random_seed(RANK)
    model = dense()
    model.compile(sgd(RATE), "mse")
    return model


def refusal(action):
    try:
        action()
    except Exception as error:
        return str(error)
    return "accepted"


model = compiled()
results["start"] = flat(model)
logger = keras.callbacks.CSVLogger(f"log-{BATCH}.csv", append=True)
model.fit(X, Y, BATCH, EPOCHS, shuffle=False, verbose=0, callbacks=[logger])
results["arrays"] = flat(model)

private = f"disk-{BATCH}-{RANK}/model.keras"  # as on hosts that share no disk
os.makedirs(os.path.dirname(private))
keras.models.save_model(model, private)
model = keras.models.load_model(private)
results["saved"] = os.path.exists(private)
model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH).take(96 // BATCH), verbose=0)
results["loaded, then a dataset"] = flat(model)

model = compiled()
steps = 96 // BATCH
model.compile(sgd(keras.optimizers.schedules.CosineDecay(RATE, steps)), "mse")
endless = tf.data.Dataset.from_tensor_slices((X[:96], Y[:96])).batch(BATCH).repeat()
model.fit(endless, steps_per_epoch=steps, verbose=0)
results["counted in steps"] = flat(model)

if "HOROVOD_RANK" in os.environ:
    results["one rank loads"] = refusal(
        lambda: model.fit(X, Y) if RANK else model.load_weights(private)
    )
    results["order"] = [float(x[0]) for x, _ in shuffled]
    results["generator"] = refusal(lambda: compiled().fit((X, Y) for _ in range(3)))
    results["other data"] = refusal(lambda: compiled().fit(X[np.random.permutation(len(X))], Y))
    results["own loop"] = refusal(lambda: compiled().train_on_batch(X, Y))
save(f"plain-{BATCH}", results)
if "HOROVOD_RANK" in os.environ:
    keras.models.load_model(private)  # so that both ranks have saved their results
    tf.distribute.MirroredStrategy()

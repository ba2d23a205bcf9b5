"""Plain Keras, with fits of many kinds. With an argument, the job dies once in each of them."""

import gc
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

# At 1 ms, Horovod's polling takes a fifth of the CPU while these ranks trace their steps.
os.environ.setdefault("HOROVOD_CYCLE_TIME", "4")
gc.set_threshold(100_000)  # and collecting garbage a seventh
keras = tf.keras
callbacks, layers = keras.callbacks, keras.layers
ATTEMPT = int(os.environ["HVDLAUNCH_ATTEMPT"])
X = np.random.randn(75, 3).astype("float32")
Y = X[:, :1] * X[:, 1:2]
results, begun, loaded, fits = {}, [], [], []


def network(optimizer):
    # Keras 2 keeps no state for dropout, so there a resume cannot repeat it.
    dropout = [layers.Dropout(0.2)] if hasattr(keras, "Variable") else []
    model = keras.Sequential(
        [layers.Dense(4), layers.BatchNormalization(), *dropout, layers.Dense(1)]
    )
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def fit(name, model, *data, dies=(1, 2), more=(), epochs=3, **options):
    """Attempt N dies in fit N, once the step with this epoch and batch has been saved."""
    is_doomed = sys.argv[1:] and dies and len(fits) == ATTEMPT
    fits.extend([name] * bool(dies))

    def meddle(batch, logs):
        if is_doomed and (begun[-1][1], batch) == dies:
            os.kill(os.getpid(), signal.SIGUSR1)

    watch = callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: begun.append([name, epoch]), on_train_batch_begin=meddle
    )
    try:
        history = model.fit(*data, epochs=epochs, verbose=0, callbacks=[*more, watch], **options)
    except SystemExit:
        os.kill(os.getpid(), signal.SIGKILL)
    weights = np.concatenate([each.ravel() for each in model.get_weights()]).tolist()
    results[name] = {"weights": weights, "epoch": history.epoch, **history.history}


class Warm(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.rates, self.total, self.ended = 0, [], np.zeros(2), set()

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1

    def on_epoch_end(self, epoch, logs=None):
        self.rates.append(float(self.model.optimizer.learning_rate.numpy()))
        self.total += epoch
        self.ended.add(epoch)
        logs["pair"] = [epoch, random.random()]


model, warm, log = network(keras.optimizers.Adam(0.01)), Warm(), f"log{len(sys.argv)}.csv"
more = [
    warm,
    callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=10),
    callbacks.EarlyStopping(patience=4, min_delta=10, restore_best_weights=True),
    callbacks.ModelCheckpoint(f"best{len(sys.argv)}.weights.h5", save_weights_only=True),
    callbacks.CSVLogger(log),
]
fit("arrays", model, X, Y, 8, dies=(2, 2), more=more, epochs=9, validation_split=0.2)
results["callback"] = {"batches": warm.batches, "rates": warm.rates}
results["changed in place"] = [*warm.total, *sorted(warm.ended)]
results["log"] = [float(line.split(",")[0]) for line in Path(log).read_text().splitlines()[1:]]

model.layers[0].trainable = False
tuned = keras.Sequential([model, layers.Dense(1)])
tuned.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 30)), "mse")
rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(75).batch(8)
fit("fine-tuning", tuned, rows, dies=(1, 8), validation_data=(X, Y))


class Batches(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.order = np.arange(72)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        loaded.append(index)
        own = self.order[index * 8 :][:8]
        return X[own] + np.random.randn(8, 3).astype("float32") / 10, Y[own]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


draws = callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.rand())
fit("sequence", network("sgd"), Batches(), dies=(2, 2), more=[draws])


def endless():
    while True:
        own = np.random.choice(75, 8)
        yield X[own], Y[own]


fit("generator", network("sgd"), endless(), steps_per_epoch=6, more=[draws])
averages = [tf.Variable(0.0) for _ in range(6)]  # which a resume must not mix up


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [keras.Sequential([keras.Input((3,)), layers.Dense(n)]) for n in (3, 1)]
        self.one, self.other = keras.optimizers.Adam(0.01), keras.optimizers.RMSprop(0.01)
        self.built = True
        self.compile()

    def train_step(self, batch):
        for part, optimizer, sign in zip(self.parts, (self.one, self.other), (1, -1)):  # noqa: B905
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(self.parts[1](self.parts[0](batch)) ** 2)
            weights = part.trainable_weights
            optimizer.apply_gradients(list(zip(tape.gradient(loss, weights), weights)))  # noqa: B905
        for n, average in enumerate(averages):
            average.assign(average * 0.9 + n + tf.reduce_sum(self.parts[1].weights[0]))
        return {"loss": loss}


fit("two optimizers", Pair(), tf.data.Dataset.from_tensor_slices(X).batch(8))
results["averages"] = list(map(float, averages))

model = network("sgd")
for turn in range(13):
    fit(f"turn {turn}", model, X, Y, 16, epochs=1, dies=(0, 2) if turn == 12 else None)
    results[f"score {turn}"] = model.test_on_batch(X, Y, return_dict=True)["loss"]
results["afterwards"] = [random.random(), np.random.rand()]
print(json.dumps({"results": results, "begun": begun, "loaded": len(loaded)}, default=float))

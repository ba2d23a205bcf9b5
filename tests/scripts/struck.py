"""Training in which each attempt meets one fault: `struck.py CHECKPOINTS STEPS FAULTS`.

FAULTS is a JSON list of [kind, rank, step], one for each attempt.
"""

import json
import sys

import numpy as np
from faults import FAULTS
from problems import X, Y, dense, flat, keras, sgd

import hvdlaunch.keras as hl

job = hl.init(seed=0)
kind, guilty, when = [*json.loads(sys.argv[3]), [None] * 3][job.attempt]
model = dense()
model.compile(sgd(0.002), "mse")
training = hl.distribute(model, warmup_epochs=1)


def strike(batch, logs):
    if (job.rank, training.step) == (guilty, when):
        FAULTS[kind]()


rows = np.arange(int(sys.argv[2]) * 4) % len(X)  # two epochs at an effective batch of 8
callbacks = [
    hl.Checkpoint(sys.argv[1], every=3),
    keras.callbacks.LambdaCallback(on_train_batch_begin=strike),
]
model.fit(hl.shard((X[rows], Y[rows]), 2), epochs=2, verbose=0, callbacks=callbacks)
print(json.dumps(flat(model)))

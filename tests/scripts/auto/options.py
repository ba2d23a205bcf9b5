"""For 3 ranks with --batch-size 4 --accumulate 2. The script's batch is 16, and alone it is 24."""

import numpy as np
from trials import RANK, Watcher, X, Y, compiled, dataset, fitted, keras, run, trial, trial_on_ranks

BATCH, RATE = (16, 0.02) if RANK else (24, 0.03)


def model():
    return compiled(keras.optimizers.Adam(RATE), metrics=["mae"])


@trial
def same_with_arrays():
    return fitted(X, Y, BATCH, model=model())


@trial
def same_with_a_dataset():
    return fitted(dataset().batch(BATCH), model=model())


@trial_on_ranks
def rows_in_each_step():
    rows = np.arange(75, dtype="float32")
    return {
        "sizes": Watcher(lambda batch: len(batch[0])).epochs(
            dataset(X[:48], Y[:48]).batch(16, True)
        ),
        "rows": Watcher().epochs(rows, rows, batch_size=16),
    }


@trial_on_ranks
def a_shard_that_loads_in_numpy():
    import hvdlaunch.keras as hl

    def load(name):
        return np.full(1 + int(name) % 3, int(name)), np.random.rand()

    return Watcher(lambda batch: batch[0][:, 0]).epochs(
        hl.shard(list(map(str, range(24))), load=load)
    )


run()

"""Trials of `--lr-scaling auto` at 4 times the batch. Run alone, it is scaled by hand."""

import os
import tempfile
from unittest import mock

import numpy as np
import tensorflow as tf
from trials import KERAS_3, RANK, TIMES, X, Y, compiled, flat, keras, run, trial, trial_on_ranks

optimizers, layers = keras.optimizers, keras.layers
IS_LIBRARY = "LIBRARY" in os.environ
if IS_LIBRARY:
    import hvdlaunch.keras as hl

# Each setting has the script's value, and the one that it should act as.
ADAM = {
    "learning_rate": (0.01, 0.02),
    "beta_1": (0.9, 0.6561),
    "beta_2": (0.8, 0.4096),
    "epsilon": (0.02, 0.01),
    "weight_decay": (0.3, 0.6),
}
SGD = {"learning_rate": (0.01, 0.04), "momentum": (0.9, 0.9), "weight_decay": (0.3, 0.3)}
SETTINGS = {
    "SGD": {**SGD, "use_ema": (True, True), "ema_momentum": (0.9, 0.6561)},
    "AdamW": ADAM,
    "RMSprop": {"learning_rate": (0.01, 0.02), "rho": (0.9, 0.6561), "epsilon": (0.04, 0.01)},
    "Adagrad": {
        "learning_rate": (0.1, 0.1),
        "initial_accumulator_value": (1.6, 0.1),
        "weight_decay": (0.1, 0.4),
    },
    "Lion": {"learning_rate": (0.01, 0.02), "beta_1": (0.9, 0.9), "beta_2": (0.8, 0.4096)},
}


def made(kind, settings):
    return kind(**{name: values[not RANK] for name, values in settings.items()})


def trained(model, x=X[:64], y=Y[:64], epochs=3):
    if IS_LIBRARY:
        hl.distribute(model)
    model.fit(x, y, 4 * TIMES, epochs, verbose=0, shuffle=False)
    return flat(model)


@trial
def same_for_each_kind():
    kinds = {name: made(getattr(optimizers, name), own) for name, own in SETTINGS.items()}
    return {name: trained(compiled(optimizer)) for name, optimizer in kinds.items()}


@trial
def same_under_loss_scaling_and_xla():
    wrapped = keras.mixed_precision.LossScaleOptimizer(made(optimizers.Adam, ADAM))
    return trained(compiled(wrapped, jit_compile=True))


@trial
def same_for_the_parts_of_a_multi_optimizer():
    if not hasattr(optimizers, "MultiOptimizer"):
        return []
    parts = made(optimizers.SGD, SGD), made(optimizers.Adam, ADAM)
    return trained(compiled(optimizers.MultiOptimizer(lambda weight: parts[len(weight.shape) - 1])))


class Homemade(optimizers.Optimizer):
    def __init__(self, learning_rate):
        if KERAS_3:
            super().__init__(learning_rate)
        else:
            super().__init__("homemade")
            self._learning_rate = self._build_learning_rate(learning_rate)

    def update_step(self, gradient, variable, *_):
        variable.assign_sub(self.learning_rate * tf.tanh(gradient))


@trial
def same_for_an_unknown_kind():
    return trained(compiled(made(Homemade, {"learning_rate": (0.01, 0.02)})))


@trial_on_ranks
def batch_norm_and_what_is_saved():
    """The moving mean goes from 0 towards 1, in 8 passes that stand for 16."""
    parts = [layers.BatchNormalization(momentum=0.9), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile(made(optimizers.AdamW, ADAM), "mse")
    trained(model, np.ones((64, 3), "float32"), epochs=1)
    config = keras.optimizers.serialize(model.optimizer)["config"]
    if RANK == "0" and IS_LIBRARY:
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model.keras")
            config = keras.models.load_model(f"{folder}/model.keras").optimizer.get_config()
    return {
        "mean": float(parts[0].moving_mean[0]),
        "momentum": parts[0].get_config()["momentum"],
        "optimizer": {name: float(config[name]) for name in ADAM},
    }


@trial_on_ranks
def noise_scales():
    """An example's gradient is its row: a mean of length 1, and 50 values of variance 0.5."""
    from hvdlaunch.rank.hook import channel

    rows = np.float32(50**-0.5 + 0.5**0.5 * np.random.RandomState(0).randn(16 * 400, 50))
    scaled = keras.mixed_precision.LossScaleOptimizer(optimizers.Adam(clipnorm=0.01))
    found = []
    for optimizer in (optimizers.SGD(1e-4), scaled):
        model = keras.Sequential([keras.Input((50,)), layers.Dense(1, use_bias=False)])
        model.compile(optimizer, lambda _, output: output[:, 0], steps_per_execution=20)
        with mock.patch.object(channel, "report", wraps=channel.report) as report:
            trained(model, rows, rows[:, :1], epochs=2)
        sent = [call.args[0] for call in report.call_args_list]
        found += [e.in_batches * e.effective for e in sent if hasattr(e, "in_batches")][-1:]
    return found


run()

"""Horovod's own API on two ranks. Each trial returns what it got, and what it should have."""

import horovod.keras as standalone
import horovod.tensorflow as core
import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from problems import WORDS, X, Y, dense, embedding, flat, keras, save, sgd

hvd.init()
RANK, results = hvd.rank(), {}
X, Y, WORDS = X[:32], Y[:32], WORDS[:32]


def trial(function):
    results[function.__name__] = function()


def made(make=dense, seed=0):
    keras.utils.set_random_seed(seed)
    return make()


def fitted(model, optimizer, inputs=X, batch=4, own=True, **options):
    """On this rank's rows, or on all of them as one process."""
    rows = slice(RANK, None, 2) if own else slice(None)
    if optimizer:
        model.compile(optimizer, "mse")
    model.fit(
        inputs[rows], Y[rows], batch if own else 2 * batch, shuffle=False, verbose=0, **options
    )
    return flat(model)


ALONE = fitted(made(), sgd(0.1), own=False)


@trial
def optimizer():
    return fitted(made(), hvd.DistributedOptimizer(sgd(0.1))), ALONE


@trial
def standalone_summed_and_grouped():
    summed = standalone.DistributedOptimizer(sgd(0.05), op=hvd.Sum, groups=2)
    return fitted(made(), summed), ALONE


@trial
def accumulated():
    """The passes are summed, and each counts as an iteration."""
    summed = core.DistributedOptimizer(sgd(0.05), backward_passes_per_step=2)
    return [*fitted(made(), summed, batch=2), int(summed.iterations.numpy())], [*ALONE, 8]


@trial
def sparse_and_predivided():
    distributed = hvd.DistributedOptimizer(
        sgd(0.1),
        gradient_predivide_factor=4.0,
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    together = fitted(made(embedding), distributed, WORDS, batch=2)
    return together, fitted(made(embedding), sgd(0.1), WORDS, own=False)


def update(optimizer, gradients, dtype="float32"):
    weights = [keras.Variable(0.0, dtype=dtype) for _ in gradients]
    optimizer.apply_gradients(zip(map(tf.constant, gradients), weights, strict=True))
    return [float(weight.numpy()) for weight in weights]


@trial
def sparse_in_bfloat16():
    table = keras.Variable(np.zeros((2, 1)), dtype="bfloat16")
    gradient = tf.IndexedSlices(
        tf.ones((1, 1), tf.bfloat16), tf.constant([RANK]), tf.constant([2, 1])
    )
    hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)).apply([gradient], [table])
    return tf.cast(table, tf.float32).numpy().ravel().tolist(), [-0.5, -0.5]


@trial
def compressed():
    halved = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=hvd.Compression.fp16)
    return update(halved, [1.0001 + 2 * RANK]), [-2.0]


@trial
def overflow_on_one_rank():
    inner = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    outer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=4.0)
    weight = keras.Variable(0.0)
    for gradient in (np.inf if RANK else 1.0, 2.0):
        outer.apply([tf.constant(gradient)], [weight])
    return [float(weight.numpy()), float(outer.dynamic_scale.numpy())], [-2.0, 2.0]


@trial
def partial_forms():
    model = made()
    own, shared = model.layers[0].bias, model.layers[1].bias
    partial = standalone.PartialDistributedOptimizer(
        keras.optimizers.SGD(1.0), local_layers=model.layers[0]
    )
    partial.apply([tf.fill([8], RANK + 1.0), tf.fill([2], RANK + 1.0)], [own, shared])
    with tf.GradientTape() as tape:
        loss = (RANK + 1) * (tf.reduce_sum(own) + tf.reduce_sum(shared))
    tape = core.PartialDistributedGradientTape(tape, local_layers=model.layers[0])
    gradients = tape.gradient(loss, [own, shared])
    got = [float(each.numpy()[0]) for each in (own, shared, *gradients)]
    return got, [-(RANK + 1) / 2, -1.5, (RANK + 1) / 2, 1.5]


@trial
def tape():
    """As in Horovod's own examples."""
    model, plain = made(seed=RANK), sgd(0.1)
    plain.build(model.trainable_variables)
    core.broadcast_variables(model.variables, root_rank=0, inplace=True)
    core.broadcast_variables(plain.variables(), root_rank=0)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        tape = core.DistributedGradientTape(tape, groups=[model.trainable_variables[:2]])
        plain.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    for start in range(0, 32, 8):
        step(X[start + RANK : start + 8 : 2], Y[start + RANK : start + 8 : 2])
    return flat(model), ALONE


@trial
def callbacks():
    model = made(lambda: dense(keras.layers.Dropout(0.5)), seed=RANK)
    seen = []
    watchers = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["loss"])),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        standalone.callbacks.MetricAverageCallback(),
    ]
    weights = fitted(model, hvd.DistributedOptimizer(sgd(0.1)), callbacks=watchers)
    seeds = core.allgather_object(int(model.layers[1].seed_generator.state.numpy()[0]))
    got = [*weights, float(model.history.history["loss"][0]), len(set(seeds))]
    return got, [*core.broadcast_object(weights), np.mean(core.allgather_object(seen[0])), 2]


@trial
def warm_up_with_momentum_correction():
    """The gradient is always 1. Corrected, the velocity is the current rate times its history."""
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(hvd.DistributedOptimizer(sgd(0.1)), lambda _, output: output[:, 0])
    watchers = [
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1),
        standalone.callbacks.LearningRateScheduleCallback(0.1, lambda _: 0.25, start_epoch=1),
    ]
    fitted(model, None, epochs=2, callbacks=watchers)
    rates = [0.0625, 0.075, 0.0875, 0.1, *[0.025] * 4]
    moved = sum(rate * (1 - 0.9 ** (step + 1)) / 0.1 for step, rate in enumerate(rates))
    return [float(model.layers[0].bias.numpy()[0])], [-moved]


@trial
def loaded_model():
    model = made()
    model.compile(hvd.DistributedOptimizer(sgd(0.1)), "mse", jit_compile=True)
    model.save(f"model-{RANK}.keras")
    return fitted(model if RANK else hvd.load_model("model-0.keras"), None), ALONE


@trial
def batch_norm():
    together = made(lambda: dense(core.SyncBatchNormalization()))
    alone = made(lambda: dense(keras.layers.BatchNormalization()))
    uneven = core.SyncBatchNormalization(momentum=0.0)
    uneven(X[:3] if RANK else X[3:], training=True)
    got = [*fitted(together, hvd.DistributedOptimizer(sgd(0.1))), *uneven.moving_variance.numpy()]
    return list(map(float, got)), [*fitted(alone, sgd(0.1), own=False), *X.var(0).tolist()]


@trial
def elastic():
    model = made(seed=RANK)
    model.compile(hvd.DistributedOptimizer(sgd(0.1)), "mse")
    state = hvd.elastic.KerasState(model, epoch=5 * RANK)
    watchers = [hvd.elastic.UpdateEpochStateCallback(state), hvd.elastic.CommitStateCallback(state)]
    hvd.elastic.run(lambda state: fitted(model, None, callbacks=watchers))(state)
    model.set_weights([weight * 0 for weight in model.get_weights()])
    state.restore()
    return [*flat(model), state.epoch], [*ALONE, 1]


save("stock", results)


@hvd.elastic.run
def fail(state):
    if RANK:
        raise tf.errors.UnknownError(None, None, "a failure that Horovod would swallow")


fail(core.elastic.TensorFlowState([tf.Variable(1.0)]))

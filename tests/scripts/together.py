"""Solve the problems with the library, at batch 8. Only rank 0 starts from the right weights."""

import sys

import tensorflow as tf
from problems import BASE_RATE, EPOCHS, PROBLEMS, Y, flat, keras, save

import hvdlaunch.keras as hl

job = hl.init()
results = {}


def begin(name):
    keras.utils.set_random_seed(job.rank)
    model, inputs, optimizer = PROBLEMS[name](BASE_RATE)
    return model, hl.shard((inputs, Y), batch_size=8), optimizer


def stepper(model, optimizer):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return step


for name in PROBLEMS:
    model, data, optimizer = begin(name)
    model.compile(optimizer, "mse")
    hl.distribute(model)
    history = model.fit(data, epochs=EPOCHS, verbose=0)
    results[name] = {"weights": flat(model), "losses": history.history["loss"]}

model, data, optimizer = begin("momentum")
training = hl.distribute(model, optimizer)
step = tf.function(stepper(model, optimizer))
for epoch in training.epochs(data, EPOCHS):
    for x, y in epoch:
        training.check(step(x, y))
results["custom loop"] = {"weights": flat(model)}

model, data, optimizer = begin("sparse")
hl.distribute(model, optimizer)
for _ in range(EPOCHS):
    for x, y in data:
        stepper(model, optimizer)(x, y)
results["bare eager loop"] = {"weights": flat(model)}
save(sys.argv[1], results)

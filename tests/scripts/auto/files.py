"""The files and the randomness of a script for one GPU, on a shared disk and on disks of their own.

What comes before the import of TensorFlow is part of the trial.
"""

import csv
import glob
import json
import os
import pathlib
import random
import shutil
import subprocess
import tarfile
import tempfile

EARLY = [random.random(), random.Random().random(), list({"cat", "dog", "emu", "fox", "gnu"})]
FOLDERS = ("shared", "/mnt/own")
for each in FOLDERS:
    os.makedirs(each + "/results")

import h5py  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from trials import RANK, X, Y, compiled, dataset, fitted, flat, keras, run, trial  # noqa: E402


def on_each_disk(function):
    def both():
        return [function(folder) for folder in FOLDERS]

    both.__name__ = function.__name__
    trial(both)


@trial
def world():
    with tempfile.NamedTemporaryFile() as file:
        private = file.name
    noise = tf.data.Dataset.range(1).map(lambda _: tf.random.uniform([]))
    other = tf.data.Dataset.range(1).map(lambda _: tf.random.uniform([]))
    return {
        "private": private,
        "fresh": [next(iter(each)) for each in (noise, noise, other)],
        "shared": [
            EARLY,
            np.random.rand(),
            np.random.default_rng().random(),
            np.random.RandomState().rand(),
            tf.random.get_global_generator().normal([]),
            list(tf.data.Dataset.range(9).shuffle(9).as_numpy_iterator()),
            keras.layers.Dense(2)(X[:1]),
            os.listdir("/mnt/listed"),
            glob.glob("/mnt/listed/*"),
        ],
    }


@trial
def a_checkpoint_that_only_the_first_host_has():
    if not os.path.exists("/mnt/old/state.json"):
        return None
    model = compiled()
    model.load_weights("/mnt/old/last.weights.h5")
    return json.loads(pathlib.Path("/mnt/old/state.json").read_text()), flat(model)[0]


@on_each_disk
def preparing_data(folder):
    source = keras.utils.get_file(
        "corpus.tar.gz",
        pathlib.Path("corpus.tar.gz").resolve().as_uri(),
        extract=True,
        cache_dir=folder,
    )
    with tarfile.open("corpus.tar.gz") as archive:
        archive.extractall(folder)
    corpus = pathlib.Path(folder, "corpus")
    (corpus / "held out").mkdir()
    for name in sorted(os.listdir(corpus / "train"))[:5]:
        shutil.move(corpus / "train" / name, corpus / "held out" / name)
    shutil.rmtree(corpus / "unused")
    os.remove(corpus / "train" / "9")
    subprocess.run(["mkdir", corpus / "made"], check=True)
    try:
        os.mkdir(corpus / "train")
    except FileExistsError:
        return len(os.listdir(source)), sorted(
            str(path.relative_to(corpus)) for path in corpus.glob("*/*")
        )


@on_each_disk
def writing_and_reading_back(folder):
    with open(folder + "/numbers.json", "w") as file:
        json.dump(list(range(50_000)), file)
    json.dump([1], open(folder + "/dropped.json", "w"))  # noqa: SIM115
    assert pathlib.Path(folder, "dropped.json").read_text() == "[1]"
    np.save(folder + "/x.npy", X)
    with h5py.File(folder + "/x.h5", "w") as file:
        file["x"] = X
    with tf.io.TFRecordWriter(folder + "/x.tfrecord") as writer:
        for row in X:
            writer.write(row.tobytes())
    for line in ("one\n", "two\n"):
        with open(folder + "/log.txt", "a") as file:
            file.write(line)
    with open(folder + "/numbers.json") as numbers, h5py.File(folder + "/x.h5") as table:
        sizes = [len(json.load(numbers)), len(np.load(folder + "/x.npy")), len(table["x"])]
    records = len(list(tf.data.TFRecordDataset(folder + "/x.tfrecord")))
    return [*sizes, records, pathlib.Path(folder, "log.txt").read_text()]


@on_each_disk
def saving_and_loading(folder):
    model, callbacks = compiled(), keras.callbacks
    saving = [
        callbacks.ModelCheckpoint(folder + "/best/model.keras", "loss", save_best_only=True),
        callbacks.ModelCheckpoint(
            folder + "/often-{batch}.weights.h5", save_weights_only=True, save_freq=5
        ),
        callbacks.CSVLogger(folder + "/log.csv", append=True),
        callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: os.mkdir(f"{folder}/epoch-{epoch}")),
    ]
    fitted(dataset().cache(folder + "/cache").batch(8), model=model, callbacks=saving)
    model.export(folder + "/exported", verbose=False)
    module = tf.Module()
    module.model, module.serve = model, tf.function(lambda x: model(x), [tf.TensorSpec([None, 3])])
    module.own = [each.value for each in model.weights]
    tf.saved_model.save(module, folder + "/module")
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder + "/managed", 1)
    paths = [manager.save(), manager.save()]
    modules = [tf.saved_model.load(f"{folder}/{name}") for name in ("exported", "module")]
    loaded = [each.serve for each in modules]
    loaded.append(keras.models.load_model(folder + "/best/model.keras"))
    with open(folder + "/log.csv") as file:
        epochs = [row["epoch"] for row in csv.DictReader(file)]
    return {
        "errors": [float(np.abs(each(X) - model(X)).max()) for each in loaded],
        "epochs": epochs,
        "often": sorted(map(os.path.basename, glob.glob(folder + "/often*"))),
        "latest": tf.train.latest_checkpoint(folder + "/managed") == paths[1] != paths[0],
    }


@trial
def one_rank_by_itself():
    model = compiled()
    if RANK == "0":
        model.save("/mnt/chief.keras")
        os.mkdir("by rank 0")
    if RANK == "2":
        os.mkdir("by rank 2")
    fitted(X, Y, model=keras.models.load_model("/mnt/chief.keras"), epochs=1)
    return sorted(glob.glob("by rank *"))


run()
LOG = open("never closed", "w")  # noqa: SIM115
fitted(
    X, Y, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: LOG.write("epoch\n"))]
)
if RANK == "1":
    raise KeyError("after training")
keras.models.load_model("shared/best/model.keras").save("finished.keras")

"""A small CTC speech recogniser that reads DeepSpeech's manifests.

    hvdlaunch train -np 4 train.py --train_files train.csv --dev_files dev.csv --test_files test.csv

A manifest has the columns wav_filename, wav_filesize and transcript. Clips are 16-bit WAV.
"""

import argparse

import keras
import tensorflow as tf

import hvdlaunch.keras as hl

ALPHABET = " abcdefghijklmnopqrstuvwxyz'"  # Label 0 is CTC's blank, and also the padding.
MEL_BANDS = 32


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("train", "dev", "test"):
        parser.add_argument(f"--{name}_files", required=name == "train", metavar="CSV")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--train_batch_size", type=int, help="per rank; default 16")
    parser.add_argument("--learning_rate", type=float, default=0.002, help="for a single rank")
    parser.add_argument("--audio_sample_rate", type=int, default=8000)
    parser.add_argument("--checkpoint_dir")
    parser.add_argument("--export_path", metavar="FILE.keras")
    return parser.parse_args()


def loader(sample_rate):
    """A function from a manifest's row to ((features, frames), labels)."""
    window, hop = sample_rate * 32 // 1000, sample_rate // 100
    to_mel = tf.signal.linear_to_mel_weight_matrix(
        MEL_BANDS, window // 2 + 1, sample_rate, 60.0, sample_rate / 2
    )
    codes = tf.constant([ALPHABET.find(chr(byte)) + 1 for byte in range(256)])

    def load(row):
        audio, rate = tf.audio.decode_wav(tf.io.read_file(row["wav_filename"]), desired_channels=1)
        tf.debugging.assert_equal(rate, sample_rate, "set --audio_sample_rate to the clips' rate")
        spectrum = tf.abs(tf.signal.stft(audio[:, 0], window, hop, window, pad_end=True))
        features = tf.math.log(spectrum @ to_mel + 1e-4)
        features = (features - tf.reduce_mean(features)) / (tf.math.reduce_std(features) + 1e-4)
        text = tf.io.decode_raw(tf.strings.lower(row["transcript"]), tf.uint8)
        labels = tf.gather(codes, tf.cast(text, tf.int32))
        # CTC needs a step for each letter and one between doubled letters, even in a short clip.
        labels = tf.boolean_mask(labels, labels > 0)
        missing = tf.maximum(0, 4 * tf.size(labels) - tf.shape(features)[0])
        # A last band of ones marks the real frames, since batches are padded with zeros.
        return tf.pad(
            tf.pad(features, [[0, missing], [0, 0]]), [[0, 0], [0, 1]], constant_values=1
        ), labels

    return load


def recogniser():
    """Outputs the logits of each step, and after them 1 for a real step or 0 for padding."""
    inputs = keras.Input((None, MEL_BANDS + 1))
    real = keras.layers.MaxPooling1D(2, padding="same")(inputs[:, :, -1:])
    x = keras.layers.Conv1D(96, 2, strides=2, padding="same", activation="relu")(inputs) * real
    for dilation in (1, 2, 4, 8):
        y = keras.layers.Conv1D(96, 5, dilation_rate=dilation, padding="same", activation="relu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dropout(0.1)(y)) * real
    logits = keras.layers.Dense(len(ALPHABET) + 1)(x)
    return keras.Model(inputs, keras.layers.Concatenate()([logits, real]))


def unpacked(labels, outputs):
    """The labels as a sparse tensor, the logits by time with the blank last, and their lengths."""
    sparse = tf.sparse.from_dense(tf.cast(labels, tf.int32))
    logits = tf.roll(tf.transpose(outputs[:, :, :-1], [1, 0, 2]), -1, axis=2)
    steps = tf.cast(tf.reduce_sum(outputs[:, :, -1], axis=1), tf.int32)
    return sparse.with_values(sparse.values - 1), logits, steps


def ctc_loss(labels, outputs):
    sparse, logits, steps = unpacked(labels, outputs)
    return tf.nn.ctc_loss(sparse, logits, None, steps, blank_index=-1)


def exact(labels, outputs):
    """1 for each transcript that greedy decoding gets exactly right."""
    sparse, logits, steps = unpacked(labels, outputs)
    (decoded,), _ = tf.nn.ctc_greedy_decoder(logits, steps)
    errors = tf.edit_distance(tf.cast(decoded, tf.int32), sparse, normalize=False)
    return tf.cast(tf.reshape(errors, [-1]) == 0, tf.float32)


def main():
    flags = arguments()
    job = hl.init(seed=0)
    load = loader(flags.audio_sample_rate)

    def held_out(path):
        return hl.shard(path, 32, load=load, evaluation=True) if path else None

    train = hl.shard(flags.train_files, flags.train_batch_size or job.batch_size or 16, load=load)
    dev, test = held_out(flags.dev_files), held_out(flags.test_files)

    model = recogniser()
    updates = flags.epochs * len(train) // job.accumulate
    rate = keras.optimizers.schedules.CosineDecay(flags.learning_rate, updates)
    optimizer = keras.optimizers.Adam(rate, global_clipnorm=5.0)
    # XLA would compile the step again for each length of batch.
    model.compile(optimizer, ctc_loss, metrics=[exact], jit_compile=False)
    hl.distribute(model, scaling="auto")

    callbacks = [hl.Checkpoint(flags.checkpoint_dir)] if flags.checkpoint_dir else []
    model.fit(train, epochs=flags.epochs, validation_data=dev, callbacks=callbacks, verbose=2)
    if test is not None:
        scores = model.evaluate(test, verbose=0, return_dict=True)
        job.print(f"test: {scores['exact']:.2%} of transcripts exactly right")
    if flags.export_path:
        model.save(flags.export_path)


if __name__ == "__main__":
    main()

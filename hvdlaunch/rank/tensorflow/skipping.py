"""Move a dataset to where a resumed run had got, without loading what lies before."""

from typing import Any

import tensorflow as tf


def pass_over(dataset: Any, passes: int) -> None:
    """A shuffle draws its order when an iterator is made. Nothing is loaded until that is read."""
    for _ in range(passes):
        iter(dataset)


def skip(dataset: Any, count: int) -> Any:
    """Return what Dataset.skip does, but skip beneath `map`, which is where rows are loaded."""
    if not count:
        return dataset
    kind = type(dataset).__name__.lstrip("_")
    below: Any = getattr(dataset, "_input_dataset", None)
    if kind in ("MapDataset", "ParallelMapDataset"):
        return _mapped_like(dataset, skip(below, count))
    if kind == "PrefetchDataset":
        return skip(below, count).prefetch(dataset._buffer_size)
    if kind == "OptionsDataset":
        return skip(below, count).with_options(dataset.options())
    if kind in ("BatchDataset", "ParallelBatchDataset"):
        rows = skip(below, count * int(dataset._batch_size))
        return rows.batch(dataset._batch_size, dataset._drop_remainder)
    if kind == "PaddedBatchDataset":
        rows = skip(below, count * int(dataset._batch_size))
        padding = dataset._padded_shapes, dataset._padding_values
        return rows.padded_batch(dataset._batch_size, *padding, dataset._drop_remainder)
    if kind == "RepeatDataset" and int(dataset._count) < 0 < int(below.cardinality()):
        passes, rest = divmod(count, int(below.cardinality()))
        pass_over(below, passes)
        return skip(below, rest).concatenate(dataset)
    return dataset.skip(count)


def _mapped_like(stage: Any, rows: Any) -> Any:
    """The function is not traced again, since the script's variables may have changed."""
    function = stage._map_func.function
    variant = tf.raw_ops.ParallelMapDatasetV2(
        input_dataset=tf.data.experimental.to_variant(rows),
        other_arguments=function.captured_inputs,
        num_parallel_calls=tf.cast(getattr(stage, "_num_parallel_calls", 1), tf.int64),
        f=function,
        deterministic="true",
        preserve_cardinality=True,
        **stage._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, stage.element_spec)

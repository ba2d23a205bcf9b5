"""Batches in a row, held so that one call of a graph can go through them all."""

import itertools
from typing import Any, Iterator, List, NamedTuple, Optional, Sequence

import tensorflow as tf

from hvdlaunch.rank.tensorflow import batches


class Run(NamedTuple):
    rows: Sequence[int] = ()
    """The rows of each batch. An empty one counts as 1, since 0 stands for no batch."""
    batches: Sequence[Any] = ()
    lists: Optional[List[Any]] = None
    """In place of `batches`: for each tensor of a batch, a TensorList with that of every batch."""


def of_batches(found: Iterator[Any], most: int) -> Run:
    listed = list(itertools.islice(found, most))
    return Run(list(map(batches.rows_in, listed)), listed)


def can_be_listed(spec: Any) -> bool:
    return all(
        isinstance(each, tf.TensorSpec) and each.shape.rank for each in tf.nest.flatten(spec)
    )


def of_rows(joined: Any, rows: Sequence[int]) -> Run:
    """Cut tensors into batches of these sizes."""
    lengths = tf.constant(rows, tf.int64)
    with tf.device("/cpu:0"):
        lists = [
            tf.raw_ops.TensorListSplit(tensor=each, element_shape=-1, lengths=lengths)
            for each in tf.nest.flatten(joined)
        ]
    return Run(rows, lists=lists)


def of_iterator(iterator: Any, most: int) -> Run:
    """Take batches from a dataset, without a return to Python for each."""
    if not can_be_listed(iterator.element_spec):
        return of_batches(iterator, most)
    with tf.device("/cpu:0"):
        rows, lists = _take(iterator, tf.constant(most))
    return Run(rows.numpy().tolist(), lists=lists)


@tf.function(autograph=False)  # type: ignore[untyped-decorator]
def _take(iterator: Any, most: Any) -> Any:
    def empty(dtype: Any) -> Any:
        return tf.raw_ops.EmptyTensorList(
            element_shape=-1, max_num_elements=-1, element_dtype=dtype
        )

    def add(batch: Any, lists: List[Any]) -> List[Any]:
        tensors = [tf.maximum(1, tf.shape(batches.counted(batch))[0]), *tf.nest.flatten(batch)]
        push = tf.raw_ops.TensorListPushBack
        return [push(input_handle=each, tensor=tensor) for each, tensor in zip(lists, tensors)]

    def one(count: Any, lists: List[Any]) -> Any:
        found = iterator.get_next_as_optional()
        return tf.cond(
            found.has_value(),
            lambda: (count + 1, add(found.get_value(), lists)),
            lambda: (most, lists),
        )

    types = [tf.int32, *(each.dtype for each in tf.nest.flatten(iterator.element_spec))]
    start = 0, list(map(empty, types))
    _, (rows, *lists) = tf.while_loop(lambda count, _: count < most, one, start)
    stack = tf.raw_ops.TensorListStack
    return stack(
        input_handle=rows, element_shape=tf.zeros([0], tf.int32), element_dtype=tf.int32
    ), lists


def batch_at(lists: Sequence[Any], index: Any, spec: Any) -> Any:
    get = tf.raw_ops.TensorListGetItem
    with tf.device("/cpu:0"):
        flat = [
            get(input_handle=each, index=index, element_shape=-1, element_dtype=kind.dtype)
            for each, kind in zip(lists, tf.nest.flatten(spec))
        ]
    for tensor, kind in zip(flat, tf.nest.flatten(spec)):
        tensor.set_shape(kind.shape)
    return tf.nest.pack_sequence_as(spec, flat)

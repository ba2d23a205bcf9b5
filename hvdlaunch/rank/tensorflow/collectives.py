"""The few collectives that the library is built from. Every rank must call them in one order."""

import contextlib
import inspect
import io
import json
from typing import Any, Iterator, List, Sequence

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdlaunch.rank.training.arrays import pack, unpack
from hvdlaunch.rank.training.errors import JobError

ALL = hvd.global_process_set
_CHUNK_BYTES = 64 << 20


def size_of(among: Any) -> int:
    """Return the size of a process set. A rank that is not in it is alone."""
    return int(among.size()) if among.included() else 1


@contextlib.contextmanager
def _own_scope() -> Iterator[None]:
    """Horovod pairs operations by name, so ours must not depend on the graph around them."""
    if tf.executing_eagerly():
        yield
    else:
        with tf.compat.v1.get_default_graph().name_scope("hvdlaunch/"):
            yield


def means(tensors: Sequence[Any], name: str, half: bool = False, among: Any = ALL) -> List[Any]:
    """Average tensors of one type over the ranks. With `half` they travel as float16."""
    size, dtype = size_of(among), tensors[0].dtype
    if size == 1:
        return list(tensors)
    sent = tf.float16 if half else tf.float32 if dtype == tf.bfloat16 else dtype
    # Horovod's factor is a float32 that would be applied in the type that was sent.
    fused = sent == tf.float32
    options = {
        "name": name,
        "op": hvd.Sum,
        "postscale_factor": 1 / size if fused else 1.0,
        "ignore_name_scope": True,
        "process_set": among,
    }
    with _own_scope():
        cast = [tf.cast(tensor, sent) for tensor in tensors]
        if len(cast) == 1:
            totals = [mpi_ops._allreduce(cast[0], **options)]
        else:
            totals = mpi_ops._grouped_allreduce(cast, **options)
    return [tf.cast(total, dtype) if fused else tf.cast(total, dtype) / size for total in totals]


def mean(tensor: Any, name: str, among: Any = ALL) -> Any:
    return means([tensor], name, among=among)[0]


def concatenated(tensor: Any, name: str, among: Any = ALL) -> Any:
    if size_of(among) == 1:
        return tensor
    with _own_scope():
        return hvd.allgather(tensor, name=name, ignore_name_scope=True, process_set=among)


def gather_bytes(data: bytes, among: Any = ALL) -> List[bytes]:
    if size_of(among) == 1:
        return [data]
    caller: Any = inspect.currentframe()
    while caller.f_globals is globals():
        caller = caller.f_back
    data = (
        f"{caller.f_globals['__name__'].rpartition('.')[2]}.{caller.f_code.co_name} ".encode()
        + data
    )
    with tf.init_scope(), tf.device("/cpu:0"):
        own = np.frombuffer(len(data).to_bytes(8, "big") + data, np.uint8)
        stream = io.BytesIO(hvd.allgather(tf.constant(own), process_set=among).numpy().tobytes())
    sizes = (int.from_bytes(stream.read(8), "big") for _ in range(size_of(among)))
    places, _, values = zip(*(stream.read(size).partition(b" ") for size in sizes))
    for rank, place in enumerate(places):
        if place != places[0]:
            raise JobError(
                f"ranks 0 and {rank} are at different points of the script "
                f"(in {places[0].decode()} and {place.decode()})",
                "make every rank call fit and hl.shard, and under --auto also load the same files",
            )
    return list(values)


def gather(value: Any, among: Any = ALL) -> List[Any]:
    """Return every rank's value, which must fit JSON."""
    return [json.loads(data.decode()) for data in gather_bytes(json.dumps(value).encode(), among)]


def broadcast_bytes(data: bytes, root: int = 0) -> bytes:
    if hvd.size() == 1:
        return data
    length = gather(len(data))[root]
    whole = np.frombuffer(data, np.uint8) if hvd.rank() == root else np.zeros(length, np.uint8)
    chunks = []
    with tf.init_scope(), tf.device("/cpu:0"):
        for start in range(0, length, _CHUNK_BYTES):
            chunk = hvd.broadcast(tf.constant(whole[start : start + _CHUNK_BYTES]), root)
            chunks.append(chunk.numpy().tobytes())
    return b"".join(chunks)


def gather_arrays(arrays: Sequence[Any]) -> List[Any]:
    """Stack each array with its counterparts, by rank."""
    ranks = [unpack(data).get("", []) for data in gather_bytes(pack({"": arrays}))]
    return [np.stack(versions) for versions in zip(*ranks)]

"""What a script can hand to `fit`, behind one interface: the batches that it would get alone."""

import collections
import itertools
import random
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Tuple

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.auto import compat, randomness, world
from hvdlaunch.rank.auto.data.pipeline import Pipeline
from hvdlaunch.rank.hook.printing import say_once, warn_once
from hvdlaunch.rank.keras.compat import KERAS_3
from hvdlaunch.rank.tensorflow import batches, collectives, runs, sources
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.loaders import as_tensors
from hvdlaunch.rank.tensorflow.own_rows import OwnRows
from hvdlaunch.rank.tensorflow.runs import Run
from hvdlaunch.rank.tensorflow.sharding import Shard, is_launchers_shard
from hvdlaunch.rank.tensorflow.sources import Turn
from hvdlaunch.rank.training.errors import JobError


class Span(NamedTuple):
    """Batches `start` to `stop` of one pass, of which this rank reads its turns."""

    seed: int
    number: int
    start: int
    stop: Optional[int]
    turn: Turn
    parts: int = 1
    """The number of parts into which a cache is divided. It stays when the job is resized."""

    def places(self, length: Optional[int]) -> Iterator[int]:
        ends = [each for each in (self.stop, length) if each is not None]
        first = self.start + self.turn.own
        return (
            iter(range(first, min(ends), self.turn.of))
            if ends
            else itertools.count(first, self.turn.of)
        )


class Source:
    sample: Any = None
    """A full batch, or None if there is none."""
    spec: Any = None
    length: Optional[int] = None
    """The batches in a pass, if that is known and finite."""
    batch_size: Optional[int] = None
    """It is set if the source makes the batches itself."""
    is_endless = False
    restarts = False
    """Whether each epoch begins a new pass, also with steps_per_epoch."""
    needs_shared_randomness = False
    may_be_own_part = False
    why_all_is_loaded: Optional[str] = None
    loads = False
    """Whether making a batch is work, as it is not for arrays."""
    parts = 1
    has_state = False
    """It is an object of the script's that reading changes. See `journal`."""

    def fingerprints(self) -> Iterator[Any]:
        """The ranks hold the same data if they agree on any one of these."""
        yield batches.summary(self.sample)

    def is_own_part(self) -> bool:
        """Tell whether each rank has a part of its own, and not a copy of the whole."""
        agreements = []
        for fingerprint in self.fingerprints():
            everyone = collectives.gather([self.length, fingerprint])
            odd = [
                rank
                for rank, (length, theirs) in enumerate(everyone)
                if length != everyone[0][0] or not batches.alike(theirs, everyone[0][1])
            ]
            agreements.append(not odd)
        if not all(agreements) and (init().data or self.may_be_own_part):
            return True
        if not any(agreements):
            raise JobError(
                f"rank {odd[0]} has built other data than rank 0, or the same in another order",
                "give every host the same files, and let nothing in the data depend on the clock, "
                "the rank, or the order in which threads finish",
            )
        return False

    def prepare(self, turn: Turn) -> None:
        """Learn how the batches will be shared out."""

    def read(self, span: Span) -> Iterator[Any]:
        raise NotImplementedError

    def in_runs(self, span: Span, most: int, for_a_graph: bool) -> Iterator[Run]:
        """Yield the same as `read`, in runs of `most`. A graph is to go through each of them."""
        found = self.read(span)
        return _until_empty(lambda: runs.of_batches(found, most))

    def count(self) -> Optional[int]:
        return self.length

    def steady_sample(self) -> Any:
        """Return values that tell this data from other data, or None if none can."""
        return batches.summary(self.sample)

    def mark(self) -> Any:
        """Return how far it has been read, for `seek`."""

    def seek(self, mark: Any) -> None:
        pass

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self) -> None:
        pass

    def close(self) -> None:
        pass


def _until_empty(take: Callable[[], Run]) -> Iterator[Run]:
    return itertools.takewhile(lambda run: run.rows, (take() for _ in itertools.count()))


def spec_of(sample: Any) -> Any:
    """Return a spec that takes any number of rows."""
    spec = batches.widened(None, sample)
    return batches.widened(spec, batches.cut(sample, 0, 0)) if batches.can_be_cut(sample) else spec


class Arrays(Source):
    def __init__(self, data: Any, batch_size: int, shuffle: bool, has_limit: bool) -> None:
        self._arrays = sources.arrays_from(
            tf.nest.map_structure(_as_keras_takes_it, data) if _has_tables(data) else data
        )
        self._rows, self._size, self._shuffle = self._arrays.rows or 0, batch_size, shuffle
        self._batches = -(-self._rows // batch_size)
        # With steps_per_epoch, Keras 2 goes straight from one pass into the next.
        self.length = None if has_limit and not KERAS_3 else self._batches
        self.batch_size = batch_size
        self._own_rows = OwnRows(self._arrays)
        self._rest: Optional[Tuple[int, int, Any]] = None
        if self._rows:
            self.sample = self._arrays.look_up(np.arange(min(self._rows, batch_size)))
            self.spec = spec_of(self.sample)

    def fingerprints(self) -> Iterator[Any]:
        yield [str(self._rows), *batches.summary(self._arrays.spread())]

    def is_own_part(self) -> bool:
        return all(collectives.gather(is_launchers_shard(self._arrays))) or super().is_own_part()

    def steady_sample(self) -> Any:
        return next(self.fingerprints())

    @property
    def can_tell_rows(self) -> bool:
        return self.length is not None and self._arrays.can_be_hashed

    def seen(self, seed: int, number: int, taken: int) -> Any:
        """Return the rows of all ranks' own parts that a pass has had."""
        return self._own_rows.seen(number, (seed, number) if self._shuffle else None, taken)

    def leave_out(self, seen: Any, seed: int, number: int, start: int) -> None:
        """From batch `start` on, have this pass read just the rows that it has not had."""
        left = self._own_rows.resume(number, (seed, number) if self._shuffle else None, seen)
        self._rest = number, start, left[init().rank]

    def read(self, span: Span) -> Iterator[Any]:
        return map(self._arrays.look_up, self._indices(span))

    def in_runs(self, span: Span, most: int, for_a_graph: bool) -> Iterator[Run]:
        if not (for_a_graph and runs.can_be_listed(self.spec)):
            yield from super().in_runs(span, most, False)
            return
        indices = self._indices(span)
        for listed in iter(lambda: list(itertools.islice(indices, most)), []):
            yield runs.of_rows(self._arrays.look_up(np.concatenate(listed)), list(map(len, listed)))

    def _indices(self, span: Span) -> Iterator[Any]:
        if self._rest and self._rest[0] == span.number:
            _, first, order = self._rest
            for place in span.places(first + -(-len(order) // self._size)):
                start = (place - first) * self._size
                yield order[start : start + self._size]
            return
        for later, places in itertools.groupby(
            span.places(self.length), lambda n: n // self._batches
        ):
            seed = span.seed, span.number + later
            order = (
                sources.permutation(seed, self._rows) if self._shuffle else np.arange(self._rows)
            )
            for place in places:
                start = place % self._batches * self._size
                yield order[start : start + self._size]


def _has_tables(data: Any) -> bool:
    return any(
        hasattr(each, "to_numpy") or hasattr(each, "tocoo") for each in tf.nest.flatten(data)
    )


def _as_keras_takes_it(column: Any) -> Any:
    """Keras makes a pandas Series a column, and takes SciPy's sparse matrices."""
    if hasattr(column, "tocoo"):
        return column.toarray()
    if not hasattr(column, "to_numpy"):
        return column
    array = column.to_numpy()
    if array.dtype == object and not isinstance(array.flat[0], (str, bytes)):
        array = array.astype(np.float64)  # Its columns have different types.
    return array[:, None] if array.ndim == 1 else array


class Dataset(Source):
    """It can only be read in order, so its iterator lasts from one epoch to the next."""

    _iterator: Any = None
    _until: Any = None
    """The pass and the batch at which the last read ended."""

    def __init__(self, dataset: Any) -> None:
        self._pipeline, self.spec = Pipeline(dataset), dataset.element_spec
        self._pipeline.use_seeds(collectives.gather(self._pipeline.seeds)[0])
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        self.may_be_own_part, self.loads = self._pipeline.has_shard, self._pipeline.loads
        with world.preserved():
            before = _python_generators()
            self.sample = self._pipeline.first_batch()
            self._draws_in_python = _python_generators() != before

    def fingerprints(self) -> Iterator[Any]:
        yield from super().fingerprints()
        if self._pipeline.may_vary:
            yield batches.summary(self._pipeline.first_unchanging_element())

    def steady_sample(self) -> Any:
        return None if self._pipeline.may_vary else super().steady_sample()

    def prepare(self, turn: Turn) -> None:
        pipeline = self._pipeline
        pipeline.move_the_choice_down(not self._draws_in_python)
        if turn.of > 1 and pipeline.python_loads_own_rows:
            with world.preserved():
                again = pipeline.first_batch()
            if any(collectives.gather(not is_repeated(self.sample, again))):
                pipeline.keep_the_choice_on_top()
                self.why_all_is_loaded = "a Python function in it does not repeat its results"
        self.needs_shared_randomness = turn.of > 1 and pipeline.python_decides_the_order
        if (
            self.needs_shared_randomness
            and self._draws_in_python
            and pipeline.python_runs_in_parallel
        ):
            warn_once(
                "the dataset draws from Python's or NumPy's generator in several threads. If that "
                "decides the order of its rows, the ranks' orders differ, and an epoch repeats "
                "some rows and misses others\n  fix: shuffle with Dataset.shuffle, or leave out "
                "num_parallel_calls"
            )
        if turn.of > 1:
            self.why_all_is_loaded = self.why_all_is_loaded or pipeline.obstacle
        self.parts = turn.of if pipeline.parts else 1

    def _go_to(self, span: Span, ahead: int = 0) -> None:
        if self._iterator is None or self._until != (span.number, span.start):
            # A batch goes to the same rank wherever the reading began, as after a resume.
            turn = Turn((span.turn.own - span.start) % span.turn.of, span.turn.of)
            self._iterator = self._open(span._replace(turn=turn), ahead)
            self._next = span.start + turn.own
        self._until = span.number, span.stop

    def in_runs(self, span: Span, most: int, for_a_graph: bool) -> Iterator[Run]:
        if not for_a_graph:
            return super().in_runs(span, most, False)
        self._go_to(span, most)  # The next run loads while this one trains.

        def take() -> Run:
            left = most if span.stop is None else len(range(self._next, span.stop, span.turn.of))
            run = runs.of_iterator(self._iterator, min(most, left))
            self._next += span.turn.of * len(run.rows)
            return run

        return _until_empty(take)

    def read(self, span: Span) -> Iterator[Any]:
        self._go_to(span)
        while span.stop is None or self._next < span.stop:
            batch = next(self._iterator, None)
            if batch is None:
                return
            self._next += span.turn.of
            yield batch

    def close(self) -> None:
        self._iterator = None

    def _open(self, span: Span, ahead: int) -> Any:
        shared = span.seed, span.number
        own = (*shared, span.start, init().rank)
        with tf.device("/cpu:0"):
            found = self._pipeline.batches(shared, own, span.start, span.turn, span.parts)
            return compat.iterate(found.prefetch(ahead) if ahead else found)

    def count(self) -> Optional[int]:
        if self.length is None:
            with world.preserved():
                return self._pipeline.count()
        return self.length


def _python_generators() -> Any:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tolist(), rest


def is_repeated(one: Any, other: Any) -> bool:
    return batches.alike(batches.summary(one), batches.summary(other))


class Generator(Source):
    """Every rank runs all of it under the shared seeds, and so sees the same batches."""

    why_all_is_loaded = "it is a generator"
    has_state = True

    def __init__(self, generator: Iterator[Any]) -> None:
        first = list(itertools.islice(generator, 2))
        self._generator = itertools.chain(first, generator)
        self._pass: Optional[int] = None
        self._taken = self._taken_in_all = 0
        for batch in map(python_batch, first):
            self.sample = batch if self.sample is None else self.sample
            self.spec = batches.widened(self.spec or spec_of(batch), batch)

    def read(self, span: Span) -> Iterator[Any]:
        """It is not read ahead, since a callback between epochs may draw random numbers too."""
        if self._pass != span.number:
            self._pass, self._taken = span.number, 0
        while span.stop is None or self._taken < span.stop:
            with randomness.shared():
                batch = next(self._generator, None)
            if batch is None:
                return
            self._taken, self._taken_in_all = self._taken + 1, self._taken_in_all + 1
            if (
                self._taken > span.start
                and (self._taken - 1 - span.start) % span.turn.of == span.turn.own
            ):
                yield python_batch(batch)

    def mark(self) -> Any:
        return [self._pass, self._taken, self._taken_in_all]

    def seek(self, mark: Any) -> None:
        say_once(
            "a generator cannot skip, so it is read again up to the checkpoint; a Sequence or a "
            "tf.data.Dataset resumes at once"
        )
        collections.deque(itertools.islice(self._generator, mark[2] - self._taken_in_all), 0)
        self._pass, self._taken, self._taken_in_all = mark


def python_batch(batch: Any) -> Any:
    """A list is a tuple to Keras, and it ignores weights of None."""
    if isinstance(batch, (list, tuple)):
        parts: List[Any] = list(batch)
        while parts[-1] is None or (
            isinstance(parts[-1], list) and parts[-1] == [None] * len(parts[-1])
        ):
            parts.pop()
        batch = tuple(parts)
    return as_tensors(batch)


class LibraryShard(Source):
    """`hl.shard` has dealt it out already."""

    def __init__(self, shard: Shard, evaluation: bool) -> None:
        self._shard, self._evaluation = shard, evaluation
        self.spec, self.batch_size = shard.element_spec(), shard.batch_size
        self.length = shard.evaluation_steps() if evaluation else shard.steps(1)
        self.sample = next(shard.batches(0, 1, limit=1), None)

    def is_own_part(self) -> bool:
        return True

    def steady_sample(self) -> Any:
        return None

    def read(self, span: Span) -> Iterator[Any]:
        if self._evaluation:
            found = iter(self._shard.evaluation_batches())
        else:
            found = self._shard.batches(span.number, 1)
        return itertools.islice(found, span.start, span.stop)

"""Read a PyDataset or a Sequence: each rank asks only for its own batches, with its workers."""

import collections
import multiprocessing
import multiprocessing.pool
import random
from typing import Any, Deque, Iterator, Tuple

import numpy as np

from hvdlaunch.rank.auto import randomness, world
from hvdlaunch.rank.auto.data.sources import Source, Span, is_repeated, python_batch, spec_of
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras.compat import KERAS_3, VERSION
from hvdlaunch.rank.keras.epochs import FitArguments
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sources import Turn, permutation
from hvdlaunch.shared.seeds import derive


class Sequence(Source):
    restarts = not KERAS_3
    has_state = True

    def __init__(self, data: Any, shuffle: bool, arguments: FitArguments, purpose: str) -> None:
        self._data, self._shuffle, self._purpose = data, shuffle, purpose
        settings = data if KERAS_3 else arguments
        self._workers, self._ahead = settings.workers, max(1, settings.max_queue_size)
        self._forks = settings.use_multiprocessing and self._workers > 0
        self._keeps_a_place = False
        self._place: Any = None
        """If it keeps a place: the seed, the pass and the batch that it has come to."""
        self._measure()
        if self.length != 0:
            with world.preserved():
                self.sample = python_batch(data[0])
            self.spec = spec_of(self.sample)

    def _measure(self) -> None:
        """The length may change between epochs."""
        is_counted = KERAS_3 and hasattr(type(self._data), "num_batches")
        self.length = self._data.num_batches if is_counted else len(self._data)
        self.is_endless = self.length is None

    def fingerprints(self) -> Iterator[Any]:
        """Batches that differ from one call to the next cannot be compared."""
        with world.preserved():
            changes = _has_untracked_generator(self._data) or not self._repeats_itself()
        self._keeps_a_place = any(collectives.gather(changes))
        yield from super().fingerprints()
        if self._keeps_a_place:
            yield []

    def _repeats_itself(self) -> bool:
        """Some shuffle their rows when they are asked for the first or the last batch."""
        with world.preserved():
            if not is_repeated(self.sample, python_batch(self._data[0])):
                return False
        with world.preserved():
            self._data[(self.length or 1) - 1]
        return is_repeated(self.sample, python_batch(self._data[0]))

    def prepare(self, turn: Turn) -> None:
        if self._keeps_a_place:  # It may ignore the index, and give all ranks the same batch.
            self.why_all_is_loaded = "its __getitem__ may depend on earlier calls"
        if VERSION >= (3, 7):  # which does this before the first epoch too
            self._data.on_epoch_end()

    def begin_epoch(self) -> None:
        if KERAS_3 and hasattr(self._data, "on_epoch_begin"):
            self._data.on_epoch_begin()
        self._measure()

    def end_epoch(self) -> None:
        self._data.on_epoch_end()

    def read(self, span: Span) -> Iterator[Any]:
        order = (
            permutation((span.seed, span.number), self.length)
            if self._shuffle and self.length
            else None
        )

        def index_of(place: int) -> int:
            return place if order is None else int(order[place])

        if self._keeps_a_place:  # After a resume it has to catch up.
            first = self._place[2] if self._place and self._place[1] == span.number else 0
            whole = span._replace(start=min(first, span.start), turn=Turn(0, 1))
            for place in whole.places(self.length):
                with randomness.shared():
                    batch = self._data[index_of(place)]
                self._place = [span.seed, span.number, place + 1]
                if place >= span.start and (place - span.start) % span.turn.of == span.turn.own:
                    yield python_batch(batch)
            return
        base = state.auto.world or world.current()
        part = init().rank if span.turn.of == 1 else None
        loads = (
            (index_of(place), derive(span.seed, span.number, place, part, self._purpose), base)
            for place in span.places(self.length)
        )
        if self._workers < 1:
            yield from (python_batch(_load(self._data, *each)) for each in loads)
        else:
            yield from map(python_batch, self._load_ahead(loads))

    def steady_sample(self) -> Any:
        return None if self._keeps_a_place else super().steady_sample()

    def mark(self) -> Any:
        return self._place

    def seek(self, mark: Any) -> None:
        if mark and self._keeps_a_place:
            seed, number, place = mark
            collections.deque(self.read(Span(seed, number, place, place, Turn(0, 1))), 0)

    def _load_ahead(self, loads: Iterator[Tuple[int, int, Any]]) -> Iterator[Any]:
        """The workers last for one epoch, so they see what on_epoch_end has changed."""
        if self._forks:
            pool = multiprocessing.get_context("fork").Pool(
                self._workers, _start_worker, [self._data]
            )
        else:
            pool = multiprocessing.pool.ThreadPool(self._workers)
        waiting: Deque[Any] = collections.deque()
        try:
            for load in loads:
                if self._forks:
                    waiting.append(pool.apply_async(_load_in_worker, load))
                else:
                    waiting.append(pool.apply_async(_load, [self._data, *load]))
                if len(waiting) > self._ahead:
                    yield waiting.popleft().get()
            while waiting:
                yield waiting.popleft().get()
        finally:
            pool.terminate()
            pool.join()


def _has_untracked_generator(data: Any) -> bool:
    """If each rank drew from it for its own batches, the ranks would then shuffle differently."""
    kinds = random.Random, np.random.RandomState
    return any(isinstance(each, kinds) for each in vars(data).values())


def _start_worker(data: Any) -> None:
    state.auto.worker_data = data


def _load_in_worker(index: int, seed: int, base: world.Generators) -> Any:
    return _load(state.auto.worker_data, index, seed, base)


def _load(data: Any, index: int, seed: int, base: world.Generators) -> Any:
    """What a batch draws follows from its place, so it is the same after a resume or a resize."""
    world.reseed(seed, base)
    return data[index]

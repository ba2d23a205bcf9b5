"""This rank's part of the data: one global shuffle for each epoch, dealt out before loading."""

import contextlib
import copy
import itertools
import os
import weakref
from typing import Any, Callable, Iterator, List, Optional, Tuple, Union

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.printing import say, warn
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.tensorflow import collectives, runs, skipping, sources
from hvdlaunch.rank.tensorflow.job import batch_share, init
from hvdlaunch.rank.tensorflow.loaders import SAMPLED_ROWS, Loader
from hvdlaunch.rank.tensorflow.runs import Run
from hvdlaunch.rank.tensorflow.sources import Turn
from hvdlaunch.rank.training.errors import JobError, ScriptError
from hvdlaunch.shared.manifests import records
from hvdlaunch.shared.manifests.rows import Manifest
from hvdlaunch.shared.protocol import reports
from hvdlaunch.shared.shards import padded_length

Source = Union[sources.Arrays, sources.Stream]


class _Latest:
    def __get__(self, *_: object) -> Any:
        return state.latest_shard()


class Shard:
    """Pass it to `fit` or `evaluate`, or iterate over it for one epoch's batches."""

    latest = _Latest()
    """The last shard that was iterated for training."""

    def __init__(
        self,
        source: Source,
        batch_size: Optional[int],
        load: Optional[Callable[..., Any]] = None,
        shuffle: bool = True,
        evaluation: bool = False,
        sharded: Optional[bool] = None,
    ) -> None:
        """Without a batch size, the source's elements are batches already."""
        job = init()
        self.batch_size = batch_size
        self.passes = 0
        """How many epochs have begun. It picks the next one's order."""
        self._source, self._shuffle, self._evaluation = source, shuffle, evaluation
        self._loader = None
        if load and isinstance(source, sources.Arrays):
            self._loader = Loader(
                load, tf.data.Dataset.from_tensor_slices(source.spread(SAMPLED_ROWS))
            )
        elif load and isinstance(source, sources.Stream):
            self._loader = Loader(load, source.dataset.take(SAMPLED_ROWS))
        self._seed, self._ahead = job.seed, 2
        self._endless: Optional[Iterator[Any]] = None
        copies = collectives.gather([source.rows, source.fingerprint, is_launchers_shard(source)])
        self._lengths = [rows for rows, _, _ in copies]
        self.is_own_part = (
            _is_local(source, copies, batch_size is None) if sharded is None else sharded
        )
        if len(set(self._lengths)) > 1 and (not self.is_own_part or None in self._lengths):
            raise JobError(
                f"the ranks' copies of the data have different lengths: {self._lengths}",
                "give every host the same data, or pass sharded=True if each rank has its own",
            )
        if self.is_own_part and job.data:
            channel.report(reports.Applied(options=[f"data.{name}" for name in _names_of(source)]))

    def __len__(self) -> int:
        """Count this rank's batches in an epoch. For training, all ranks have as many."""
        if self._evaluation:
            return self.evaluation_steps()
        return self.steps(init().accumulate)

    def __iter__(self) -> Iterator[Any]:
        if self._evaluation:
            return _iterate(self.evaluation_batches())
        self.check_for_training()
        state.latest_shard, state.latest_shard_steps = weakref.ref(self), len(self)
        self.passes += 1
        return self.batches(self.passes - 1, init().accumulate)

    def steps(self, group: int, done: int = 0, limit: Optional[int] = None) -> int:
        """Count the batches left after `done` rows of the whole job. They come in whole groups."""
        size = (self.batch_size or 1) * group
        most = None if limit is None else max(0, -(-limit // group) - done // (size * init().size))
        bounds = [] if most is None else [most]
        if self._source.rows is not None:
            bounds.append(-(-self._own_rows(group, done) // size))
        if not bounds:
            raise ScriptError(
                "an endless dataset has no epochs", "give fit() steps_per_epoch, or remove repeat()"
            )
        return min(bounds) * group

    def batches(
        self, number: int, group: int, done: int = 0, limit: Optional[int] = None
    ) -> Iterator[Any]:
        """Return the training batches of pass `number`. `group` of them make one update."""
        steps = self.steps(group, done, limit)
        if self._source.rows is not None:
            return _iterate(self._training_set(number, group, done, steps))
        return itertools.islice(self._endless_from(number, group, done, limit), steps)

    def sample(self) -> Any:
        """Return a batch, and leave the place in an endless stream as it is."""
        return next(iter(self._training_set(0, 1, 0, 1)))

    def in_runs(
        self, most: int, number: int, group: int, done: int, limit: Optional[int]
    ) -> Iterator[Run]:
        """Yield the same as `batches`, in runs of up to `most`."""
        steps, source = self.steps(group, done, limit), self._source
        if isinstance(source, sources.Arrays) and source.can_be_hashed and not self._loader:
            start, own, tail = self._extent(group, done, steps)
            order = source.order(
                self.seed_of(number), start, start + own * self._turn.of, self._turn
            )
            size, whole = self.batch_size or 1, (own - tail) // (self.batch_size or 1)
            sizes = [size] * whole + [tail // group] * (steps - whole)
            return (
                runs.of_rows(
                    source.look_up(order[n * size : (n + most) * size]), sizes[n : n + most]
                )
                for n in range(0, steps, most)
            )
        self._ahead = most
        if source.rows is None:
            iterator = self._endless_from(number, group, done, limit)
        else:  # Only an iterator that has ended completes a cache, so one more is asked for.
            iterator, steps = iter(self._training_set(number, group, done, steps)), steps + 1
        found = (runs.of_iterator(iterator, min(most, left)) for left in range(steps, 0, -most))
        return (run for run in found if run.rows)

    def _endless_from(self, number: int, group: int, done: int, limit: Optional[int]) -> Any:
        """An endless stream goes on where the last epoch left it."""
        if self._endless is None:
            steps = self.steps(group, done, limit)
            done += number * self.steps(group, 0, limit) * (self.batch_size or 1) * init().size
            self._endless = iter(self._training_set(number, group, done, steps))
        return self._endless

    @property
    def source(self) -> Source:
        return self._source

    def seed_of(self, number: int) -> Optional[Tuple[int, int]]:
        return (self._seed, number) if self._shuffle else None

    def only(self, rows: List[Any]) -> "Shard":
        """Return a view of each rank's own part that has these rows, in this order."""
        assert isinstance(self._source, sources.Arrays)
        view, own = copy.copy(self), rows[init().rank]
        view._source = self._source.only(own if len(own) else np.zeros(1, np.int64))
        view._lengths, view._shuffle = list(map(len, rows)), False
        return view

    def pass_over(self, passes: int, group: int, limit: Optional[int]) -> None:
        """Let the script's own shuffle go on as if it had been read for this many epochs."""
        source = self._source
        if isinstance(source, sources.Stream) and source.rows:
            own = min(
                self._own_rows(group, 0), self.steps(group, 0, limit) * (self.batch_size or 1)
            )
            skipping.pass_over(source.dataset, passes * -(-own * self._turn.of // source.rows))

    def element_spec(self) -> Any:
        return self._batched(
            self._source.stream(None, 0, 1, Turn(0, 1)), self._in_batches
        ).element_spec

    def evaluation_steps(self) -> int:
        if self._source.rows is None:
            raise ScriptError(
                "an endless dataset cannot be evaluated", "remove repeat(), or use take()"
            )
        return -(
            -len(range(self._turn.own, self._source.rows, self._turn.of)) // (self.batch_size or 1)
        )

    def evaluation_batches(self) -> Any:
        """Put every row on exactly one rank, in order. Ranks may differ by one batch."""
        self.evaluation_steps()  # which refuses an endless source
        rows = self._source.stream(None, 0, self._source.rows or 0, self._turn)
        return self._batched(rows, self._in_batches)

    def check_for_training(self) -> None:
        if 0 in self._lengths:
            whose = f"rank {self._lengths.index(0)}'s" if self.is_own_part else "the"
            raise JobError(f"{whose} training data has no rows", "check how it is loaded")
        lengths = [length or 0 for length in self._lengths]
        if max(lengths) - min(lengths) > 1 and not self.passes:
            say(
                f"ranks have {min(lengths):,} to {max(lengths):,} rows or batches of their own; "
                "those with fewer repeat some, so that all take the same steps"
            )

    @property
    def _turn(self) -> Turn:
        job = init()
        return Turn(0, 1) if self.is_own_part else Turn(job.rank, job.size)

    def _own_rows(self, group: int, done: int) -> int:
        size, longest = init().size, max(self._lengths)
        left = longest * size - done // size * size if self.is_own_part else longest - done
        return padded_length(max(0, left), size * group) // size

    def _extent(self, group: int, done: int, steps: int) -> Tuple[int, int, int]:
        """Return where these steps begin, this rank's rows in them, and those of a short update."""
        size = self.batch_size or 1
        own = steps * size
        own = own if self._source.rows is None else min(own, self._own_rows(group, done))
        return done // init().size if self.is_own_part else done, own, own % (size * group)

    def _training_set(self, number: int, group: int, done: int, steps: int) -> Any:
        turn, size = self._turn, self.batch_size or 1
        start, own, tail = self._extent(group, done, steps)
        if isinstance(self._source, sources.Stream) and self._source.rows is None:
            return self._batched(
                self._source.stream(None, start, None, turn), self._in_batches, number
            )
        rows = self._source.stream(self.seed_of(number), start, start + own * turn.of, turn)
        if group == 1 or not tail:
            return self._batched(rows, self._in_batches, number)

        def with_even_tail(loaded: Any) -> Any:
            """The last update has fewer rows. They are spread evenly over all of its steps."""
            return loaded.enumerate().group_by_window(
                key_func=lambda place, _: tf.cast(place >= own - tail, tf.int64),
                reduce_func=lambda _, window: self._in_batches(window.map(lambda _, row: row)),
                window_size_func=lambda last: tf.where(
                    last > 0, tf.constant(tail // group, tf.int64), size
                ),
            )

        return self._batched(rows, with_even_tail, number)

    def _in_batches(self, rows: Any) -> Any:
        if self.batch_size is None:
            return rows
        specs = tf.nest.flatten(rows.element_spec)
        plain = all(
            isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for spec in specs
        )
        ragged = plain and not all(spec.shape.is_fully_defined() for spec in specs)
        return rows.padded_batch(self.batch_size) if ragged else rows.batch(self.batch_size)

    def _batched(self, rows: Any, batch: Callable[[Any], Any], salt: object = None) -> Any:
        look_up = self._source.look_up if isinstance(self._source, sources.Arrays) else None
        if self._loader:
            rows = rows.map(look_up) if look_up else rows
            batches = batch(self._loader.apply(rows, (salt, init().rank)))
        else:
            batches = batch(rows).map(look_up) if look_up else batch(rows)
        return batches.prefetch(self._ahead)


def _iterate(dataset: Any) -> Iterator[Any]:
    yield from dataset


def _names_of(source: Source) -> List[str]:
    """Return the --data names that a rank's own data comes from, or all if that is unknown."""
    shards = {os.path.realpath(path): name for name, path in init().data.items()}
    named = [shards[path] for path in map(os.path.realpath, source.paths) if path in shards]
    return named or list(shards.values())


def is_launchers_shard(source: Source) -> bool:
    """Tell whether these rows are a shard from --data, or as many as one has."""
    shards = set(map(os.path.realpath, init().data.values()))
    if source.paths:
        return bool(shards.intersection(map(os.path.realpath, source.paths)))
    for path in init().data.values():
        files = records.find(path)
        if files:
            if source.rows == sum(file.records for file in files.files):
                return True
            continue
        with contextlib.closing(Manifest(path)) as manifest:
            if source.rows in (len(manifest), manifest.line_count):
                return True
    return False


def _is_local(source: Source, copies: List[Any], lenient: bool) -> bool:
    """Tell whether each rank holds its own part already, and not a copy of the whole."""
    if all(from_launcher for _, _, from_launcher in copies):
        return True
    odd = [rank for rank, copy in enumerate(copies) if copy[:2] != copies[0][:2]]
    if not odd:
        return False
    if (init().data and not source.paths) or (
        isinstance(source, sources.Stream) and source.has_shard_step()
    ):
        return True
    if not lenient:
        raise JobError(
            f"rank {odd[0]} has other data than rank 0, or the same in another order",
            "if all ranks load the whole set, seed or remove any shuffling, and sort lists of "
            "files; if each loads its own part, pass sharded=True to hl.shard",
        )
    warn(
        "the ranks' datasets differ, so each is taken to be that rank's own part. If they are one "
        "set, shuffled differently, every rank trains on all of it\n"
        "  fix: pass the rows, neither shuffled nor batched, to hl.shard(ROWS, batch_size)"
    )
    return True


def shard(
    data: Any,
    batch_size: Optional[int] = None,
    *,
    load: Optional[Callable[..., Any]] = None,
    shuffle: bool = True,
    evaluation: bool = False,
    sharded: Optional[bool] = None,
    header: Optional[bool] = None,
) -> Shard:
    """Return this rank's batches of `data`. Every rank must make this call.

    `data` is arrays, a list of files or records, a manifest's path, or an unbatched Dataset.
    `load` turns one row into an example, and runs only on this rank's rows. With `evaluation`,
    each row appears once. `sharded` says whether `data` is this rank's own part already, where
    that cannot be told from the data, and `header` whether a manifest has one.
    """
    job = init()
    if batch_size and batch_size != job.batch_size and not evaluation:
        batch_size = max(1, round(batch_size * batch_share()))
    if batch_size and job.batch_size and batch_size != job.batch_size and not evaluation:
        raise JobError(
            f"the script's batch size is {batch_size}, but the job was planned for "
            f"{job.batch_size} on each rank",
            "make --batch-size agree, or leave the size out of the script; for evaluation data, "
            "pass evaluation=True",
        )
    batch_size = job.batch_size if batch_size is None else batch_size
    if batch_size is None or batch_size < 1:
        raise ScriptError("hl.shard has no batch size", "pass batch_size, or use --batch-size")
    is_stream = isinstance(data, tf.data.Dataset)
    source = sources.Stream(data, count=True) if is_stream else sources.arrays_from(data, header)
    made = Shard(source, batch_size, load, shuffle, evaluation, sharded)
    if not evaluation:
        channel.report(reports.Applied(options=["batch_size"]))
    return made

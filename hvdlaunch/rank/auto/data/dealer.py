"""Deal a source's batches out to the ranks, so that each row is trained on exactly once.

The ranks take the script's batches in turn. Each gradient is weighted by its rows, so an update is
the mean over its rows however unevenly they fall. A rank that has no batch in an epoch's last
step runs one row again with a weight of zero.

Before an update, every rank has loaded its batches for the next one, and their sizes travel with
this update's collective. So the ranks learn where the data ends without counting it first.
"""

import collections
import functools
import itertools
from typing import Any, Deque, Dict, Iterator, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from hvdlaunch.rank.auto.data.sources import Arrays, Source, Span
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.tensorflow import batches, collectives
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.runs import Run
from hvdlaunch.rank.tensorflow.sources import Turn
from hvdlaunch.rank.training import data_changes
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError
from hvdlaunch.rank.training.loop import Execution


class Piece(NamedTuple):
    """One rank's rows in one step."""

    data: Any = None
    rows: int = 0
    batches: int = 0
    """How many of the script's batches begin in it."""


class Work(NamedTuple):
    """One execution on this rank."""

    run: Run
    """It may be shorter than the execution, and a batch in it may be None."""
    batches: int
    """How many of the script's batches the execution stands for, on all ranks together."""
    controls: Any
    """For each step, the values for `updates.controls`."""
    upcoming: Any
    """The rows and batches of this rank's next hand. Their sums must go to `Dealer.totals`."""
    updates: int


class _Hand(NamedTuple):
    """What a rank loads at a time: its batches for an update, or for an execution of several."""

    run: Run = Run()
    begun: Sequence[int] = ()


@functools.lru_cache(maxsize=16)
def _controls(
    own: Tuple[int, ...], rows: Tuple[int, ...], begun: Tuple[int, ...], group: int
) -> Any:
    """`own` are this rank's rows in each step. `rows` and `begun` are those of all ranks."""
    size, table = init().size, []
    for step, total in enumerate(itertools.takewhile(bool, rows)):
        update, share = step // group, own[step] * size if step < len(own) else 0
        part = slice(update * group, (update + 1) * group)
        steps = np.count_nonzero(rows[part])
        weights = share * group / sum(rows[part]), share / total
        table.append([*weights, step % group == steps - 1, sum(begun[part]), group / steps, update])
    return np.array(table, np.float32)


class Cut(NamedTuple):
    """How the script's batches become the ranks' own. Without either, they stay as they are."""

    rows: Optional[int] = None
    """Regroup the rows into pieces of this many."""
    split: bool = False
    """Divide each batch among all ranks."""

    def __bool__(self) -> bool:
        return bool(self.rows or self.split)


class Dealer:
    def __init__(
        self,
        source: Source,
        script_batch: int,
        is_own_part: bool,
        cut: Cut,
        group: int,
        limit: Optional[int],
        seed: int,
        per_execution: int,
    ) -> None:
        job = init()
        self.per_execution, self.hand_size = per_execution, max(group, per_execution)
        self._source, self._cut, self._group, self._limit = source, cut, group, limit
        self._turn = Turn(0, 1) if is_own_part else Turn(job.rank, job.size)
        self.position = {"epoch": 0, "pass": state.auto.passes, "seed": seed}
        self.position.update(batches=0, done=0, unread=0)
        """`batches` have begun in the pass, and `done` in the epoch. The last has `unread` rows."""
        self.position["parts"] = 1 if cut else source.parts
        self.totals: Any = None
        self.is_exhausted = self.has_short_batches = False
        self._in_update, self._own_rows_in_update = (0, 0), 0
        self._sizes: Deque[int] = collections.deque()  # of the batches that are being regrouped
        self._counted: Optional[int] = None
        self._is_own_part = is_own_part
        self._taken = 0  # the rows of its own part that this rank has had in this pass and attempt
        self._is_resized = False  # in this pass
        self._description: Optional[Dict[str, Any]] = None
        self._lengths = collectives.gather(source.length)
        self.script_batch = script_batch
        self.rank_batch = cut.rows or (
            self.script_batch / job.size if cut.split else self.script_batch
        )
        self.examples_per_step: Optional[int] = round(self.rank_batch * job.size)
        self.batches_per_step = self.rank_batch * self._turn.of / self.script_batch

    @property
    def batches_per_epoch(self) -> Optional[int]:
        length = None if None in self._lengths else max(self._lengths)
        return self._limit or length or self._counted

    @property
    def steps(self) -> Optional[int]:
        count = self.batches_per_epoch
        return count and int(np.ceil(count / self.batches_per_step))

    @property
    def updates(self) -> int:
        """Count those of an epoch, or return 0 if that is not known yet."""
        return -(-(self.steps or 0) // self._group)

    def count(self) -> None:
        if not self.batches_per_epoch:
            self._counted = max(collectives.gather(self._source.count() or 0)) or None

    @property
    def is_at_end(self) -> bool:
        return not any(self.totals)

    def describe(self) -> Dict[str, Any]:
        """Return what the data was like before any epoch changed it, as the first rank has it."""
        if self._description is None:
            source, parts = self._source, init().size if self._is_own_part else 1
            own = data_changes.describe(source.length, "batches", source.steady_sample(), parts)
            self._description = dict(collectives.gather(own)[0])
        return self._description

    def remember(self, snapshot: Snapshot, whole: bool) -> None:
        position, source = self.position, self._source
        is_exact = not (self._is_resized or (self._is_own_part and self._cut))
        snapshot.state.update(position=position, data=self.describe(), resized=not is_exact)
        is_in_own_part = self._is_own_part and position["batches"]
        if is_in_own_part and isinstance(source, Arrays) and source.can_tell_rows:
            taken = max(collectives.gather(self._taken))  # Those with fewer have run out.
            snapshot.arrays["seen"] = [source.seen(position["seed"], position["pass"], taken)]

    def restore(self, snapshot: Snapshot) -> None:
        stored, source = snapshot.state, self._source
        position = stored["position"]
        self.position = position = position if "batches" in position else self._from_v1(position)
        has_changed = data_changes.has_changed(snapshot, self.describe(), batches.alike)
        is_recut = self._is_own_part and (stored["size"] != init().size or stored.get("resized"))
        self._taken = position["batches"] * self.script_batch
        if has_changed and position["done"]:
            position["batches"] -= position["done"]
            self._start_epoch_again(snapshot)
        elif is_recut and "seen" in snapshot.arrays and isinstance(source, Arrays):
            place = position["seed"], position["pass"], position["batches"]
            source.leave_out(snapshot.arrays["seen"][0], *place)
            self._taken, self._is_resized = 0, True
        elif is_recut and position["batches"] and not stored.get("trained"):
            self._next_pass()
            self._start_epoch_again(snapshot)
        elif position["unread"] and not self._cut.rows:  # The rest of that batch comes again.
            position.update(batches=position["batches"] - 1, done=position["done"] - 1, unread=0)
            position["done"] = max(0, position["done"])

    def _start_epoch_again(self, snapshot: Snapshot) -> None:
        if self.position["done"]:
            data_changes.start_epoch_again(snapshot, self.position["epoch"])
        self.position.update(done=0, unread=0)
        self._taken = self.position["batches"] * self.script_batch

    def start(self, first_epoch: int) -> None:
        position = self.position
        if position["epoch"] < first_epoch:
            if position["done"]:
                self._next_pass()
            position.update(done=0, unread=0)
            position.update({"epoch": first_epoch, "pass": max(position["pass"], first_epoch)})
        state.auto.passes = position["pass"] + 1

    def _from_v1(self, old: Dict[str, int]) -> Dict[str, int]:
        """It counted the rows of arrays, but the batches of a dataset."""
        size = self._source.batch_size or 1
        rows = old["rows"] * self._turn.of // init().size
        done = -(-rows // size)
        earlier = old["pass"] * (self._limit or 0) if self._source.is_endless else 0
        place = {"batches": earlier + done, "done": done, "unread": done * size - rows}
        return {"epoch": old["epoch"], "pass": old["pass"], "seed": init().seed, **place}

    def steps_done(self) -> int:
        return int(np.ceil(self.position["done"] / self.batches_per_step))

    def executions(self) -> Iterator[Execution]:
        hands = self._hands()
        try:
            own = self._begin(hands)
            if self.is_at_end and self.position["batches"] and not self.position["done"]:
                self._next_pass()  # The last epoch ended just where the data does.
                hands = self._hands()
                own = self._begin(hands)
            self.is_exhausted = self.is_at_end and not self.position["done"]
            while not self.is_at_end:
                upcoming = next(hands, _Hand())
                yield from self._play(own.run, self._sizes_of(upcoming))
                own = upcoming
        finally:
            hands.close()

    def _begin(self, hands: Iterator[_Hand]) -> _Hand:
        own = next(hands, _Hand())
        self.totals = collectives.gather_arrays([self._sizes_of(own)])[0].sum(axis=0).tolist()
        return own

    def _sizes_of(self, hand: _Hand) -> Any:
        nothing = [0] * (self.hand_size - len(hand.begun))
        return np.array([*hand.run.rows, *nothing, *hand.begun, *nothing], np.float32)

    def _play(self, own: Run, upcoming: Any) -> Iterator[Execution]:
        size, totals = init().size, tuple(map(round, self.totals))
        rows, begun = totals[: self.hand_size], totals[self.hand_size :]
        # Ranks with parts of their own count abreast.
        begun = tuple(-(-each * self._turn.of // size) for each in begun)
        self.has_short_batches |= bool(self._cut) or any(n % self.script_batch for n in rows)
        self._in_update, self._own_rows_in_update = (sum(rows), sum(begun)), sum(own.rows)
        controls = _controls(tuple(own.rows), rows, begun, self._group)
        steps = len(controls)
        if self.per_execution > 1:
            updates = -(-steps // self._group)
            yield Execution(Work(own, sum(begun), controls, upcoming, updates), steps, updates)
            return
        for step in range(steps):
            part, ends = slice(step, step + 1), int(step == steps - 1)
            run = Run(own.rows[part], own.batches[part])
            yield Execution(Work(run, begun[step], controls[part], upcoming, ends), 1, ends)

    def count_updates(self, count: int) -> None:
        rows, begun = self._in_update
        self.position["batches"] += begun
        self.position["done"] += begun
        self._taken += self._own_rows_in_update
        if self._cut.rows and self._turn.of == init().size:
            self.position["unread"] += sum(self._sizes.popleft() for _ in range(begun)) - rows

    def next_epoch(self) -> None:
        position, length = self.position, self._source.length
        if not self._limit:
            self._counted = position["done"]
        ran_out = not self._limit or position["done"] < self._limit
        if (
            ran_out
            or self._source.restarts
            or all(collectives.gather(position["batches"] >= (length or np.inf)))
        ):
            self._next_pass()
        position.update(epoch=position["epoch"] + 1, done=0, unread=0)

    def _next_pass(self) -> None:
        self.position.update({"pass": self.position["pass"] + 1, "batches": 0})
        self._taken, self._is_resized = 0, False
        state.auto.passes = self.position["pass"] + 1

    def _hands(self) -> Any:
        position, size = self.position, self.hand_size
        stop = self._limit and position["batches"] + self._limit - position["done"]
        parts = position.get("parts", 1)
        span = Span(
            position["seed"], position["pass"], position["batches"], stop, self._turn, parts
        )
        if not self._cut:
            for run in self._source.in_runs(span, size, self.per_execution > 1):
                yield _Hand(run, [1] * len(run.rows))
            return
        whole = span._replace(start=span.start - bool(position["unread"]), turn=Turn(0, 1))
        cutter = self._split if self._cut.split else self._regrouped
        pieces = itertools.islice(
            cutter(self._source.read(whole)), self._turn.own, None, self._turn.of
        )
        for listed in iter(lambda: list(itertools.islice(pieces, size)), []):
            data, rows, begun = zip(*listed)
            yield _Hand(Run(rows, data), begun)

    def _split(self, found: Iterator[Any]) -> Iterator[Piece]:
        for batch in found:
            edges = -(-np.arange(self._turn.of + 1) * batches.rows_in(batch) // self._turn.of)
            for start, stop in zip(edges.tolist(), edges[1:].tolist()):
                yield (
                    Piece(batches.cut(batch, start, stop), stop - start, not start)
                    if stop > start
                    else Piece()
                )

    def _regrouped(self, found: Iterator[Any]) -> Iterator[Piece]:
        size, piece, unread = self._cut.rows or 1, Piece(), self.position["unread"]
        self._sizes.clear()
        for batch in found:
            rows = batches.rows_in(batch)
            start, unread = rows - (unread or rows), 0
            self._sizes += [rows] * (not start)
            if piece.rows and not batches.can_be_joined(piece.data, batch):
                if size > self.script_batch:
                    raise JobError(
                        f"batches of different shapes cannot be joined into --batch-size {size}",
                        "set the batch size in the script, and leave out --batch-size",
                    )
                yield piece
                piece = Piece()
            while start < rows:
                stop = min(rows, start + size - piece.rows)
                part = batches.cut(batch, start, stop)
                data = batches.joined(piece.data, part) if piece.rows else part
                piece, start = (
                    Piece(data, piece.rows + stop - start, piece.batches + (not start)),
                    stop,
                )
                if piece.rows == size:
                    yield piece
                    piece = Piece()
        if piece.rows:
            yield piece

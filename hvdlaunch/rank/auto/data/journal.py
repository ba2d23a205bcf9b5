"""Bring a Sequence or a generator to where it was, by doing to it again what `fit` had done.

Its state is the script's own, so a checkpoint cannot hold it. It follows from the calls that it
has had, and from the random generators at the time of each.
"""

import contextlib
from typing import Any, Iterator, List, Optional

import numpy as np

from hvdlaunch.rank.auto import world
from hvdlaunch.rank.auto.data.sources import Source
from hvdlaunch.rank.training.checkpoint_files import Snapshot


class Journal:
    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name
        self._epochs: List[Any] = []
        """For each, its place in `_worlds` if something else had drawn before it, and its mark."""
        self._worlds: List[Any] = []
        self._left: Optional[bytes] = None
        self.began: Optional[world.Generators] = None
        """The generators at the beginning of the epoch, while it lasts."""
        self.resume_with: Optional[world.Generators] = None

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        if self.resume_with:
            world.restore(self.resume_with)
        self.began, self.resume_with = world.current(), None
        self._source.begin_epoch()
        yield
        self._source.end_epoch()
        if self._source.has_state:
            began, left, place = world.encode(self.began), world.encode(world.current()), None
            if began not in (self._left, left):
                place = len(self._worlds)
                self._worlds.append(np.frombuffer(began, np.uint8))
            self._left = left
            self._epochs.append([place, self._source.mark()])
        self.began = None

    def remember(self, snapshot: Snapshot) -> None:
        snapshot.state[self._name] = self._epochs
        snapshot.arrays[self._name] = list(self._worlds)

    def replay(self, snapshot: Snapshot) -> None:
        self._epochs = snapshot.state.get(self._name, []) if self._source.has_state else []
        self._worlds = list(snapshot.arrays.get(self._name, []))
        for place, mark in self._epochs:
            if place is not None:
                world.restore(world.decode(self._worlds[place].tobytes()))
            self._source.begin_epoch()
            self._source.seek(mark)
            self._source.end_epoch()

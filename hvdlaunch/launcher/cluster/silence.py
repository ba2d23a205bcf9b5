"""Tell a host that is lost from a launcher that is cut off. Time is counted in heartbeats."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from hvdlaunch.shared.protocol.wire import HEARTBEAT_SECONDS, SILENT_BEATS

_USUAL_BEATS = 2  # that pass without a message while all is well
_STALE_BEATS = 4  # Steps that are reported this soon may be from before a host fell silent.
_MOST_BACKOFF_BEATS = 60  # After a gap, TCP may take as long again, up to two minutes.


class Silence:
    def __init__(self) -> None:
        self.patience = 0.0
        """The seconds for which the ranks train on without the launcher."""
        self.training_moves = False
        """A step has been reported since the last beat, so every host must be there."""
        self._gap = 0  # beats for which no host at all has been heard
        self._suspicion: collections.Counter[str] = collections.Counter()

    def lost(self, missed: Mapping[str, int]) -> list[str]:
        """Call this at each beat, with how many each host has missed."""
        silent = {name for name, beats in missed.items() if beats > _USUAL_BEATS}
        moves, self.training_moves = self.training_moves, False
        if len(silent) == len(missed):
            self._gap += 1
            self._suspicion.clear()
        else:
            self._gap *= bool(silent)
            for name, beats in missed.items():
                is_there = not beats or (moves and beats > _STALE_BEATS)
                self._suspicion[name] = 0 if is_there else min(beats, self._suspicion[name] + 1)
        allowed = SILENT_BEATS + min(self._gap, _MOST_BACKOFF_BEATS)
        most = SILENT_BEATS + self.patience / HEARTBEAT_SECONDS
        return [n for n in sorted(silent) if missed[n] > most or self._suspicion[n] > allowed]

"""The agent's event loop. asyncio would do, but importing it would double the agent's start."""

import contextlib
import heapq
import itertools
import os
import selectors
import signal
import threading
import time
from typing import Any, Callable, Dict, List, Tuple

Callback = Callable[[], None]


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.PollSelector()
        self._timers: List[Tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._on_signal: Dict[int, Callback] = {}
        self._handlers: Dict[int, Any] = {}
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        signal.set_wakeup_fd(self._wakeup)
        self.watch(self._signals, self._deliver_signals)
        self._running = True

    def watch(self, file: Any, callback: Callback, writing: bool = False) -> None:
        event = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self.forget(file)
        self._selector.register(file, event, callback)

    def forget(self, file: Any) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(file)

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def in_thread(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Have `then` called in the loop with the result of `work`, or with None if it raised."""
        (ours, theirs), results = os.pipe(), [None]

        def run() -> None:
            try:
                results.append(work())
            finally:
                os.write(theirs, b".")

        def finish() -> None:
            thread.join()
            self.forget(ours)
            os.close(ours)
            os.close(theirs)
            then(results[-1])

        thread = threading.Thread(target=run, daemon=True)
        self.watch(ours, finish)
        thread.start()

    def on_signal(self, number: int, callback: Callback) -> None:
        self._on_signal[number] = callback
        self._handlers.setdefault(number, signal.signal(number, lambda *_: None))

    def restore_signals(self) -> None:
        """Restore the original signal handlers in a forked child."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._signals)
        os.close(self._wakeup)

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            timeout = max(0.0, self._timers[0][0] - time.monotonic()) if self._timers else None
            for key, _ in self._selector.select(timeout):
                if self._selector.get_map().get(key.fd) is key:  # unless a callback forgot it
                    key.data()
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[2]()

    def _deliver_signals(self) -> None:
        for number in set(os.read(self._signals, 4096)) & self._on_signal.keys():
            self._on_signal[number]()

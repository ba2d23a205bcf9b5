"""A model that trains as one across all ranks: its optimizers, and the state that they share."""

import weakref
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.keras import variables
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.compat import innermost
from hvdlaunch.rank.keras.gradients import Reducer, build
from hvdlaunch.rank.keras.learning_rate import Rate
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.exchange import Exchange
from hvdlaunch.rank.tensorflow.job import JobError, ScriptError, init
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.loop import Epoch, Loop

_rates: "weakref.WeakKeyDictionary[Any, Rate]" = weakref.WeakKeyDictionary()


class Choices(NamedTuple):
    scaling: Optional[str] = None
    warmup_epochs: float = 0.0
    compression: Optional[str] = None
    steps_per_epoch: Optional[int] = None


class Training:
    """What `distribute` returns. Only a custom loop needs it."""

    def __init__(self, model: Any, choices: Choices) -> None:
        if choices.compression not in (None, "fp16"):
            raise ScriptError(f"unknown compression {choices.compression!r}", 'use "fp16" or None')
        self.model = model
        self.optimizers: List[Any] = []
        self.step = 0
        """Updates so far."""
        self.passes = 0
        """Epochs so far, so that each call to `fit` shuffles anew."""
        self.group = init().accumulate
        """Batches in one update."""
        self._choices = choices
        self._first_rate: Optional[Rate] = None
        self._loop: Optional[Loop] = None

    @property
    def rates(self) -> List[Rate]:
        return [_rates[optimizer] for optimizer in self.optimizers]

    @property
    def learning_rate(self) -> float:
        """The rate of the next update."""
        return self.rates[0].current

    def epochs(
        self, data: Shard, epochs: int, checkpoint: Optional[Checkpoint] = None
    ) -> Iterator[Epoch]:
        """The epochs that are left, each yielding this rank's batches.

        Between batches it checkpoints, drains, and checks that the ranks still agree.
        """
        if not isinstance(data, Shard):
            raise ScriptError("epochs() needs sharded data", "pass it hl.shard(data, batch_size)")
        self._loop = Loop(self, data, checkpoint)
        with self._loop as loop:
            loop.resume()
            yield from loop.epochs(0, epochs)

    def check(self, loss: Any) -> None:
        """Have this batch's loss checked: if it is not finite, every rank stops at this step."""
        if self._loop is None:
            raise ScriptError("check() belongs inside `for epoch in training.epochs(...)`")
        self._loop.loss = loss

    def adopt(self, optimizers: Sequence[Any]) -> None:
        job = init()
        self.optimizers = list(optimizers)
        for optimizer in optimizers:
            inner = innermost(optimizer)
            if not isinstance(inner, tf.keras.optimizers.Optimizer):
                raise ScriptError(
                    f"{type(inner).__module__}.{type(inner).__name__} cannot be distributed",
                    "use an optimizer from keras.optimizers, and not its legacy version",
                )
            own = getattr(inner, "gradient_accumulation_steps", None) or 1
            if 1 < own != job.accumulate > 1:
                raise JobError(
                    f"the optimizer accumulates {own} steps, but the plan has {job.accumulate}",
                    "remove gradient_accumulation_steps from the script, or make the two agree",
                )
            self.group = max(own, job.accumulate)
            if optimizer not in _rates:
                self._hook(optimizer, 1 if own > 1 else job.accumulate)
        channel.report("applied", options=["lr", "accumulate", "warmup_epochs"])
        self.synchronise()

    def _hook(self, optimizer: Any, accumulate: int) -> None:
        choices = self._choices
        # Compiling again around the same inner optimizer must not scale it again.
        inner = innermost(optimizer)
        if inner in _rates:
            raise ScriptError(
                "this optimizer is distributed already, and is now wrapped in another",
                "call hl.distribute after compile(), and compile with a new optimizer each time",
            )
        rate = _rates[optimizer] = Rate(
            optimizer, choices.scaling, choices.warmup_epochs, self._first_rate
        )
        self._first_rate = self._first_rate or rate

        def before_first() -> None:
            """A loop of the script's own has told us nothing so far."""
            if not rate.paced:
                steps = choices.steps_per_epoch or (Shard.latest and len(Shard.latest))
                if not steps:
                    raise ScriptError(
                        "warm-up needs the length of an epoch",
                        "loop over hl.shard(...), or give hl.distribute steps_per_epoch",
                    )
                rate.pace(-(-steps // self.group), None)
            if not Loop.active:
                self.synchronise()
                rate.announce()

        Reducer(
            optimizer,
            accumulate,
            Exchange(choices.compression == "fp16"),
            before_first,
            rate.advance,
        )

    def _optimizer_variables(self) -> List[Any]:
        return [each for optimizer in self.optimizers for each in variables.of_optimizer(optimizer)]

    def synchronise(self) -> None:
        """Give every rank the first rank's weights and optimizer state."""
        variables.broadcast(variables.weights(self.model), "model")
        state = self._optimizer_variables()
        # If only some ranks have built the optimizer, this runs again once all have.
        if len(set(collectives.gather(len(state)))) == 1:
            variables.broadcast(state, "optimizer")

    def average_statistics(self) -> None:
        statistics = variables.statistics(self.model)
        if statistics and init().size > 1:
            stacked = collectives.gather_arrays(variables.read(statistics))
            variables.write(statistics, [variables.mean_over_ranks(each) for each in stacked])

    def snapshot(self, state: Dict[str, Any]) -> Snapshot:
        """Changes nothing, so that a checkpoint at any step leaves the run's course alone."""
        statistics = variables.statistics(self.model)
        by_rank = collectives.gather_arrays(
            variables.read([*statistics, *variables.of_metrics(self.model)])
        )
        means = {
            id(each): variables.mean_over_ranks(stack) for each, stack in zip(statistics, by_rank)
        }
        weights = variables.weights(self.model)
        values = [
            means.get(id(each), value) for each, value in zip(weights, variables.read(weights))
        ]
        return Snapshot(
            {
                **state,
                "step": self.step,
                "size": init().size,
                "rates": [r.state() for r in self.rates],
                "optimized": [variables.places_of(each, weights) for each in self.optimizers],
            },
            {
                "model": values,
                "optimizer": variables.read(self._optimizer_variables()),
                "ranks": by_rank,
            },
        )

    def restore(self, snapshot: Snapshot, path: Optional[str]) -> None:
        job, arrays, weights = init(), snapshot.arrays, variables.weights(self.model)
        if variables.shapes(weights) == variables.shapes(arrays.get("model", [])):
            for optimizer, places in zip(self.optimizers, snapshot.state["optimized"]):
                if places:
                    build(optimizer, [weights[place] for place in places])
        for name, found in (
            ("model", weights),
            ("optimizer", self._optimizer_variables()),
        ):
            if variables.shapes(found) != variables.shapes(arrays.get(name, [])):
                raise JobError(
                    f"the {name} in {path} has other variables than the script's",
                    f"build the {name} as it was, before the loop, or start anew with --fresh",
                )
            variables.write(found, arrays.get(name, []))
        if snapshot.state["size"] == job.size:
            own = [*variables.statistics(self.model), *variables.of_metrics(self.model)]
            variables.write(own, [stacked[job.rank] for stacked in arrays.get("ranks", [])])
        for rate, state in zip(self.rates, snapshot.state["rates"]):
            rate.restore(state)
        self.step = snapshot.state["step"]

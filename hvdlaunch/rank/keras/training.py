"""A model that trains as one across all ranks: its optimizers, and the state that they share."""

import weakref
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat, guards, proof, step_sync, variables
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.compat import innermost, keras
from hvdlaunch.rank.keras.gradients import Reducer, build
from hvdlaunch.rank.keras.learning_rate import Rate
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.exchange import Exchange
from hvdlaunch.rank.tensorflow.feed import ShardFeed
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError, NotFinite, ScriptError
from hvdlaunch.rank.training.loop import Epoch, Loop
from hvdlaunch.rank.training.step_status import StepStatus
from hvdlaunch.shared.protocol import reports


def rate_of(optimizer: Any) -> Any:
    """Return the optimizer's `Rate`, or None if it is not distributed."""
    return compat.attached(optimizer)


def optimizers_of(model: Any) -> List[Any]:
    """A GAN keeps its own beside the one that compile() made, which it then never uses."""
    found = [
        value
        for name, value in sorted(vars(model).items(), key=lambda item: item[0] == "optimizer")
        if name == "optimizer" or isinstance(value, keras.optimizers.Optimizer)
    ]
    return variables.distinct(each for each in found if each is not None)


def accumulation_of(optimizer: Any) -> int:
    """Return how many steps we must accumulate for it. Raise if it cannot be distributed."""
    inner, planned = innermost(optimizer), init().accumulate
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise ScriptError(
            f"{type(inner).__module__}.{type(inner).__name__} cannot be distributed",
            "use an optimizer from keras.optimizers, and not its legacy version",
        )
    own = getattr(inner, "gradient_accumulation_steps", None) or 1
    if 1 < own != planned > 1:
        raise JobError(
            f"the optimizer accumulates {own} steps, but the plan has {planned}",
            "remove gradient_accumulation_steps from the script, or make the two agree",
        )
    return 1 if own > 1 else planned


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
        self._checksum: Optional[guards.Checksum] = None
        self._sync: Any = None
        self._shared_weights = 0
        self._to_restore: Optional[Tuple[Snapshot, Optional[str]]] = None

    @property
    def rates(self) -> List[Rate]:
        return [rate_of(optimizer) for optimizer in self.optimizers]

    @property
    def learning_rate(self) -> float:
        """Return the rate of the next update."""
        return self.rates[0].current

    def epochs(
        self, data: Shard, epochs: int, checkpoint: Optional[Checkpoint] = None
    ) -> Iterator[Epoch]:
        """Yield the epochs that are left. Each yields this rank's batches.

        Between batches it checkpoints, drains, and checks that the ranks still agree.
        """
        if not isinstance(data, Shard):
            raise ScriptError("epochs() needs sharded data", "pass it hl.shard(data, batch_size)")
        self._loop = self.loop_over(ShardFeed(data, self.group), checkpoint)
        with self._loop as loop:
            loop.resume()
            proof.compare_vocabularies(self.model)
            if not self.model.built:
                self._catch_up_at_first_call()
            yield from loop.epochs(0, epochs)

    def check(self, loss: Any) -> None:
        """Have this batch's loss checked: if it is not finite, every rank stops at this step."""
        if self._loop is None:
            raise ScriptError("check() belongs inside `for epoch in training.epochs(...)`")
        self._loop.loss = loss

    def loop_over(self, feed: ShardFeed, checkpoint: Optional[Checkpoint]) -> Loop:
        self.forget_graphs()
        if not feed.is_own_part:
            proof.refuse_stateful_layers(self.model)
        for rate in self.rates:
            rate.set_epoch((feed.steps or 0) // self.group, feed.batch_size)
        return Loop(self, feed, checkpoint)

    def forget_graphs(self) -> None:
        """Other weights may be trainable by now."""
        self._checksum = self._sync = None

    def _catch_up_at_first_call(self) -> None:
        """The model gets its weights in the middle of the first step."""
        kind, reference = type(self.model), weakref.ref(self)
        original, own = kind.__call__, vars(kind).get("__call__")

        def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
            with variables.initialised_at_once():
                result, training = original(model, *arguments, **keywords), reference()
            if training is None or model is not training.model:
                return result
            if own:
                kind.__call__ = own
            else:
                del kind.__call__
            with tf.init_scope():
                training.catch_up()
            # A graph has computed nothing yet.
            return original(model, *arguments, **keywords) if tf.executing_eagerly() else result

        kind.__call__ = tf.autograph.experimental.do_not_convert(call)

    def catch_up(self) -> None:
        """Restore or share the weights that did not exist when the loop began."""
        if self._to_restore:
            (snapshot, path), self._to_restore = self._to_restore, None
            self._restore(snapshot, path)
        elif len(variables.weights(self.model)) != self._shared_weights:
            self.synchronise()

    def announce(self) -> None:
        for rate in self.rates:
            rate.announce()

    def reseed(self, batch: Any) -> None:
        step_sync.reseed(self.model, tf.cast(batch, tf.int64))

    def sync_step(self, requests: Any, loss: Any, next_batch: Any) -> StepStatus:
        """Run the step's collective for a loop of the script's own."""

        def sync(requests: Any, loss: Any, next_batch: Any) -> Any:
            self.reseed(next_batch)
            return step_sync.sync_step(requests, {"loss": loss})

        self._sync = self._sync or tf.function(sync, autograph=False)
        total = tf.reduce_sum(tf.cast(loss, tf.float32))
        result = self._sync(tf.constant(requests), total, tf.constant(next_batch, tf.int64))
        return step_sync.read(result, ["loss"])

    def on_any_rank(self, condition: bool) -> bool:
        return any(collectives.gather(bool(condition)))

    def check_weights(self) -> bool:
        """Raise if the ranks have drifted apart. Return whether all weights are finite."""
        self._checksum = self._checksum or guards.Checksum(self.model.trainable_weights)
        return self._checksum.compare(self.step)

    def not_finite(self, what: str, step: int, kept: Optional[str]) -> NotFinite:
        rate = self.rates[0]
        return guards.not_finite(what, step, rate.current, rate.scaling.batch.effective, kept)

    def adopt(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = list(optimizers)
        for optimizer in optimizers:
            accumulate = accumulation_of(optimizer)
            own = getattr(innermost(optimizer), "gradient_accumulation_steps", None)
            self.group = own or accumulate
            if not rate_of(optimizer):
                self._hook(optimizer, accumulate)
        channel.report(reports.Applied(options=["lr", "accumulate", "warmup_epochs"]))
        self.synchronise()

    def _hook(self, optimizer: Any, accumulate: int) -> None:
        choices = self._choices
        # Compiling again around the same inner optimizer must not scale it again.
        inner = innermost(optimizer)
        if rate_of(inner):
            raise ScriptError(
                "this optimizer is distributed already, and is now wrapped in another",
                "call hl.distribute after compile(), and compile with a new optimizer each time",
            )
        rate = Rate(optimizer, choices.scaling, choices.warmup_epochs, self._first_rate)
        compat.attach(optimizer, rate)
        self._first_rate = self._first_rate or rate

        def before_first() -> None:
            """A loop of the script's own has told us nothing so far."""
            if not rate.knows_epoch:
                steps = choices.steps_per_epoch or state.latest_shard_steps
                if not steps:
                    raise ScriptError(
                        "warm-up needs the length of an epoch",
                        "loop over hl.shard(...), or give hl.distribute steps_per_epoch",
                    )
                rate.set_epoch(-(-steps // self.group), None)
            if not state.loops:
                self.synchronise()
                rate.announce()
            elif self._loop or self.model.run_eagerly:  # fit() shares them once it has traced.
                self.catch_up()

        Reducer(
            optimizer,
            accumulate,
            Exchange(choices.compression == "fp16"),
            before_first,
            rate.advance,
        ).install()

    def _optimizer_variables(self) -> List[Any]:
        return [each for optimizer in self.optimizers for each in variables.of_optimizer(optimizer)]

    def synchronise(self) -> None:
        """Give every rank the first rank's weights and optimizer state."""
        weights = variables.weights(self.model)
        variables.broadcast(weights, "model")
        self._shared_weights = len(weights)
        for layer in compat.all_layers(self.model):
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                with tf.init_scope():
                    layer.finalize_state()  # It computes with a copy of its weights.
        state = self._optimizer_variables()
        # If only some ranks have built the optimizer, this runs again once all have.
        if len(set(collectives.gather(len(state)))) == 1:
            variables.broadcast(state, "optimizer")

    def average_statistics(self) -> None:
        variables.average(variables.statistics(self.model))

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
                "optimized": [compat.places_of(each, weights) for each in self.optimizers],
            },
            {
                "model": values,
                "optimizer": variables.read(self._optimizer_variables()),
                "ranks": by_rank,
            },
        )

    def restore(self, snapshot: Snapshot, path: Optional[str]) -> None:
        self.step = snapshot.state["step"]
        is_short = len(variables.weights(self.model)) < len(snapshot.arrays.get("model", []))
        if is_short and not self.model.built and self._loop:
            self._to_restore = snapshot, path
        else:
            self._restore(snapshot, path)

    def _restore(self, snapshot: Snapshot, path: Optional[str]) -> None:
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
        for rate, stored in zip(self.rates, snapshot.state["rates"]):
            rate.restore(stored)
        self._shared_weights = len(weights)

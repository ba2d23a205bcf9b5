"""A model that trains as one across all ranks: its optimizers, and the state that they share."""

import gc
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import tensorflow as tf

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import compat, guards, proof, step_sync, unbuilt, variables
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.compat import innermost, keras
from hvdlaunch.rank.keras.gradients import Reducer, all_parts
from hvdlaunch.rank.keras.learning_rate import Rate
from hvdlaunch.rank.keras.resuming import model_state
from hvdlaunch.rank.keras.scaling import settings
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.rank.tensorflow.compression import exchange_for
from hvdlaunch.rank.tensorflow.feed import ShardFeed
from hvdlaunch.rank.tensorflow.job import init
from hvdlaunch.rank.tensorflow.proof import prove_exchange
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.training.checkpoint_files import Snapshot
from hvdlaunch.rank.training.errors import JobError, NotFinite, ScriptError
from hvdlaunch.rank.training.loop import Epoch, Loop
from hvdlaunch.rank.training.step_status import Requests, StepStatus
from hvdlaunch.shared import compression
from hvdlaunch.shared.compression import Compression
from hvdlaunch.shared.protocol import reports
from hvdlaunch.shared.rates import Scaling

APPLIED = ("lr", "lr_scaling", "accumulate", "warmup_epochs", "compression")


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


def has_mean_loss(model: Any) -> bool:
    """Tell whether cutting a batch into parts is known to leave the mean gradient as it is."""
    is_plain = all(
        getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )
    reductions = (getattr(each, "reduction", "mean") for each in tf.nest.flatten(model.loss))
    return is_plain and not {"sum", "none", None} & set(reductions)


def _compression(own: Optional[str]) -> Compression:
    """--compression wins over the script's own choice."""
    found = compression.parse(str(own or "none"))
    if not found:
        raise ScriptError(f"unknown compression {own!r}", compression.FIX)
    return compression.parse(setting("compression", "")) or found


class Choices(NamedTuple):
    scaling: Optional[str] = None
    warmup_epochs: float = 0.0
    compression: Optional[str] = None
    steps_per_epoch: Optional[int] = None


class Training:
    """What `distribute` returns. Only a custom loop needs it."""

    def __init__(self, model: Any, choices: Choices) -> None:
        self.compression = _compression(choices.compression)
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
        self._checksums: Dict[Training, guards.Checksum] = {}
        self._sync: Any = None
        self._shared_weights = 0
        self._others: Dict[int, Tuple[Training, Optional[List[int]]]] = {}
        """The other distributed models by number, each with its updates when the loop began."""
        self.is_in_a_loop = False
        """It takes part in a loop of the script's own."""
        self._to_restore: Optional[Tuple[Snapshot, Optional[str]]] = None

    @property
    def rates(self) -> List[Rate]:
        return [rate for each in self.optimizers for rate in compat.attached(each).rates]

    @property
    def scaling(self) -> Scaling:
        return self.rates[0].scaling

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
        self._loop = self.loop_over(ShardFeed(data, self.group), checkpoint, epochs)
        self.report_batch(data.batch_size, can_be_cut=bool(init().batch_size))
        with self._loop as loop:
            everyone = [self, *(other for other, _ in self._others.values())]
            for each in everyone:
                each.is_in_a_loop = True
            loop.resume(loop.open())
            proof.compare_vocabularies(self.model)
            for each in (each for each in everyone if not each.model.built):
                unbuilt.catch_up_at_first_call(each)
            yield from loop.epochs(0, epochs)
        self.forget_graphs()

    def check(self, loss: Any) -> None:
        """Have this batch's loss checked: if it is not finite, every rank stops at this step."""
        if self._loop is None:
            raise ScriptError("check() belongs inside `for epoch in training.epochs(...)`")
        self._loop.loss = loss

    def loop_over(self, feed: ShardFeed, checkpoint: Optional[Checkpoint], epochs: int) -> Loop:
        self.forget_graphs()
        if not feed.is_own_part:
            proof.refuse_stateful_layers(self.model)
        if state.distributed > max(1, state.distributed_at_last_loop):
            gc.collect()  # A model that the script has dropped must not be kept for the loop.
        alive, state.distributed_at_last_loop = dict(state.trainings), state.distributed
        if state.distributed > 1:  # Each rank may have collected others since.
            shared = set.intersection(*map(set, collectives.gather(list(alive))))
            others = (number for number in sorted(shared) if alive[number] is not self)
            self._others = {n: (alive[n], alive[n].updates()) for n in others}
        unused = [each for each, updates in self._others.values() if not any(updates or ())]
        for rate in [rate for each in [self, *unused] for rate in each.rates]:
            rate.set_epoch((feed.steps or 0) // self.group, feed.batch_size, epochs)
        return Loop(self, feed, checkpoint)

    def forget_graphs(self) -> None:
        """Other weights may be trainable in the next loop, and other models gone."""
        self._checksums, self._sync, self._others = {}, None, {}

    def updates(self) -> List[int]:
        return [int(compat.raw(compat.iterations(each))) for each in self.optimizers]

    def _companions(self) -> Dict[int, "Training"]:
        """Return the other models that this loop trains too, as a GAN's does."""
        others = self._others.items()
        return {n: other for n, (other, updates) in others if other.updates() != updates}

    def catch_up(self) -> None:
        """Restore or share the weights that did not exist when the loop began."""
        if self._to_restore:
            (snapshot, path), self._to_restore = self._to_restore, None
            self._restore(snapshot, path)
        elif len(variables.weights(self.model)) != self._shared_weights:
            self.synchronise()

    def announce(self) -> None:
        for rate in self.rates:
            rate.announce(self.model)

    def report_batch(self, rows: Optional[int], can_be_cut: bool = True) -> None:
        """Let the launcher change a batch that the user left to it, or where that is harmless."""
        may_change = can_be_cut and (init().batch_size or has_mean_loss(self.model))
        parts = (part for each in self.optimizers for part in compat.parts_of(each))
        has_own = any(getattr(each, "gradient_accumulation_steps", None) for each in parts)
        channel.report(reports.Batched(rows if may_change else None, False, rows, not has_own))

    def report_noise(self) -> None:
        """Of several optimizers, the first that is used speaks for the job."""
        reducers = [each for each in map(compat.attached, self.optimizers) if each.is_used]
        meter = reducers[0].meter if reducers else None
        ratio = meter and meter.estimate()
        if meter and ratio is not None and init().is_chief:
            scaling = self.scaling
            channel.report(
                reports.NoiseScale(ratio, meter.parts, scaling.growth, scaling.batch.effective)
            )

    def reseed(self, batch: Any) -> None:
        models = [self.model, *(other.model for other, _ in self._others.values())]
        step_sync.reseed(models, tf.cast(batch, tf.int64))

    def sync_step(self, requests: Requests, loss: Any, next_batch: Any) -> StepStatus:
        """Run the step's collective for a loop of the script's own."""

        def sync(requests: Any, loss: Any, next_batch: Any) -> Any:
            self.reseed(next_batch)
            return step_sync.sync_step(requests, {"loss": loss})

        self._sync = self._sync or tf.function(sync, autograph=False)
        total = tf.reduce_sum(tf.cast(loss, tf.float32))
        encoded = tf.constant(step_sync.encode(requests))
        result = self._sync(encoded, total, tf.constant(next_batch, tf.int64))
        return step_sync.read(result, ["loss"])

    def on_any_rank(self, condition: bool) -> bool:
        return any(collectives.gather(bool(condition)))

    def prepare_checks(self) -> None:
        """Trace what `check_weights` runs."""
        for each in [self, *self._companions().values()]:
            if each not in self._checksums:
                self._checksums[each] = guards.Checksum(each.model.trainable_weights)

    def check_weights(self) -> bool:
        """Raise if the ranks have drifted apart. Return whether all weights are finite."""
        self.prepare_checks()
        return all(each.compare(self.step) for each in self._checksums.values())

    def not_finite(self, what: str, step: int, kept: Optional[str]) -> NotFinite:
        rate = self.rates[0]
        return guards.not_finite(what, step, rate.current, rate.scaling.batch.effective, kept)

    def adopt(self, optimizers: Sequence[Any]) -> None:
        for optimizer in optimizers:
            accumulate = accumulation_of(optimizer)
            own = getattr(innermost(optimizer), "gradient_accumulation_steps", None)
            self.group = own or accumulate
            if not compat.attached(optimizer):
                self._hook(optimizer, accumulate)
        self.optimizers = list(optimizers)
        if self.scaling.rule == "auto":
            settings.follow_batch_norm()
        channel.report(reports.Applied(APPLIED))
        self.synchronise()

    def _hook(self, optimizer: Any, accumulate: int) -> None:
        choices, parts, rates = self._choices, all_parts(optimizer, self.model), []
        # Compiling again around the same inner optimizer must not scale it again.
        if any(map(compat.attached, [innermost(optimizer), *parts])):
            raise ScriptError(
                "this optimizer is distributed already, and is now wrapped in another",
                "call hl.distribute after compile(), and compile with a new optimizer each time",
            )
        for part in parts:
            rates.append(Rate(part, choices.scaling, choices.warmup_epochs, self._first_rate))
            self._first_rate = self._first_rate or rates[0]

        def advance() -> None:
            for rate in rates:
                rate.advance()

        def before_first() -> None:
            """A loop of the script's own has told us nothing so far."""
            steps = choices.steps_per_epoch or state.latest_shard_steps
            for rate in (each for each in rates if not each.knows_epoch):
                if steps:
                    rate.set_epoch(-(-steps // self.group), None)
                elif rate.warmup_epochs:
                    raise ScriptError(
                        "warm-up needs the length of an epoch",
                        "loop over hl.shard(...), or give hl.distribute steps_per_epoch",
                    )
            if not state.loops:
                self.synchronise()
                for rate in rates:
                    rate.announce(self.model)
            elif (
                self.is_in_a_loop or self.model.run_eagerly
            ):  # fit() shares them once it has traced.
                self.catch_up()

        exchange = exchange_for(self.compression, compat.scale_of_gradients(optimizer))
        reducer = Reducer(optimizer, accumulate, exchange, before_first, advance, rates=rates)
        compat.attach(optimizer, reducer)
        reducer.install()

    def synchronise(self) -> None:
        """Give every rank the first rank's weights and optimizer state."""
        if state.is_exchange_unproven:
            state.is_exchange_unproven = False
            with tf.init_scope():
                prove_exchange("/gpu:0")
        weights = variables.weights(self.model)
        variables.broadcast(weights, "model")
        self._shared_weights = len(weights)
        for layer in compat.all_layers(self.model):
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                with tf.init_scope():
                    layer.finalize_state()  # It computes with a copy of its weights.
        slots = model_state.of_optimizers(self.optimizers)
        # If only some ranks have built the optimizer, this runs again once all have.
        if len(set(collectives.gather(len(slots)))) == 1:
            variables.broadcast(slots, "optimizer")

    def average_statistics(self) -> None:
        everyone = [self, *self._companions().values()]
        variables.average([own for each in everyone for own in variables.statistics(each.model)])

    def snapshot(self, state: Dict[str, Any], whole: bool = True) -> Snapshot:
        """Changes nothing, so that a checkpoint at any step leaves the run's course alone.

        Only the ranks that write need it `whole`.
        """
        own = self.own_snapshot(whole)
        own.state.update(state, others={})
        for number, other in self._companions().items():
            part = other.own_snapshot(whole)
            own.state["others"][str(number)] = part.state
            own.arrays.update({f"{number}.{name}": each for name, each in part.arrays.items()})
        return own

    def own_snapshot(self, whole: bool) -> Snapshot:
        snapshot = model_state.take(self.model, self.optimizers, whole)
        snapshot.state.update(step=self.step, rates=[rate.state() for rate in self.rates])
        return snapshot

    def restore(self, snapshot: Snapshot, path: Optional[str]) -> None:
        self.restore_own(snapshot, "", path)
        for number, stored in snapshot.state.get("others", {}).items():
            if int(number) not in self._others:
                raise JobError(
                    f"{path} holds a further model, which the script has not distributed",
                    "call hl.distribute for the same models in the same order, before the loop, "
                    "or start anew with --fresh",
                )
            other = self._others[int(number)][0]
            other.restore_own(snapshot._replace(state=stored), f"{number}.", path)
            self._others[int(number)] = other, None

    def restore_own(self, snapshot: Snapshot, prefix: str, path: Optional[str]) -> None:
        """This takes its arrays out of the snapshot, so that they are not kept for the run."""
        names = "model", "optimizer", "ranks", "low rank"
        own = Snapshot(snapshot.state, {n: snapshot.arrays.pop(prefix + n, []) for n in names})
        self.step = own.state["step"]
        is_short = len(variables.weights(self.model)) < len(own.arrays["model"])
        if is_short and not self.model.built and self.is_in_a_loop:
            self._to_restore = own, path
        else:
            self._restore(own, path)

    def _restore(self, snapshot: Snapshot, path: Optional[str]) -> None:
        model_state.put_back(self.model, self.optimizers, snapshot, path)
        for rate, stored in zip(self.rates, snapshot.state["rates"]):
            rate.restore(stored)
        self._shared_weights = len(variables.weights(self.model))

"""What `--auto` puts in place of Keras's `fit`."""

import collections.abc
import contextlib
from typing import Any, Optional, Sequence

import tensorflow as tf

from hvdlaunch.rank.auto import randomness, world
from hvdlaunch.rank.auto.backup import Backup
from hvdlaunch.rank.auto.compat import eager_seeds
from hvdlaunch.rank.auto.data import sources
from hvdlaunch.rank.auto.data.dealer import Cut, Dealer
from hvdlaunch.rank.auto.data.sequences import Sequence as SequenceSource
from hvdlaunch.rank.auto.data.sources import Source
from hvdlaunch.rank.auto.entry import entry_of
from hvdlaunch.rank.auto.files import disks, lockstep
from hvdlaunch.rank.auto.joining import join
from hvdlaunch.rank.auto.rate import Pace
from hvdlaunch.rank.auto.resuming import AutoCheckpoint, Course
from hvdlaunch.rank.auto.stepping import TrainStep, Validation
from hvdlaunch.rank.auto.updates import AutoTraining
from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.printing import say_once, warn_once
from hvdlaunch.rank.hook.settings import given, setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import callbacks, compat, proof
from hvdlaunch.rank.keras.checkpoint import Checkpoint
from hvdlaunch.rank.keras.compat import keras
from hvdlaunch.rank.keras.epochs import KERAS_BATCH_SIZE, FitArguments, run_epochs
from hvdlaunch.rank.keras.executions import steps_in_one
from hvdlaunch.rank.keras.training import APPLIED, has_mean_loss, optimizers_of
from hvdlaunch.rank.tensorflow import batches, collectives
from hvdlaunch.rank.tensorflow.job import batch_share, init
from hvdlaunch.rank.tensorflow.sharding import Shard
from hvdlaunch.rank.tensorflow.sources import Turn
from hvdlaunch.rank.training.errors import JobError, ScriptError
from hvdlaunch.rank.training.loop import Epoch, Loop
from hvdlaunch.shared.protocol import reports
from hvdlaunch.shared.rates import Batch, Scaling


def fit(original: Any, model: Any, *positional: Any, **keywords: Any) -> Any:
    if not optimizers_of(model):
        return original(model, *positional, **keywords)  # which says that it must be compiled
    _join(model)
    arguments = FitArguments(*positional, **keywords)
    # A script that resumes by itself may have found its checkpoint on rank 0's disk only.
    own = [int(arguments.initial_epoch), int(arguments.epochs), _seed()]
    first_epoch, epochs, seed = collectives.gather(own)[0]
    arguments = arguments._replace(initial_epoch=first_epoch, epochs=epochs)
    for name in ("steps_per_epoch", "validation_steps"):
        if getattr(arguments, name) == -1:  # which Keras 2 takes for all of the data
            arguments = arguments._replace(**{name: None})  # type: ignore[arg-type]
    state.auto.fits += 1
    randomness.realign()
    with contextlib.ExitStack() as stack:
        history = _fit(model, arguments, seed, stack)
    randomness.realign()
    state.auto.has_trained = True
    lockstep.report_phase()
    return history


def _join(model: Any) -> None:
    job = join()
    compat.require(compat.LIBRARY)
    if not isinstance(model, keras.Model):
        raise ScriptError(
            f"the script uses two versions of Keras, and --auto has begun with {keras.__name__}",
            "import Keras in one way throughout",
        )
    where = "each on a GPU of its own" if setting("device") == "gpu" else "on CPUs"
    say_once(
        f"--auto: {job.size} ranks, {where}, start from rank 0's weights and average their "
        "gradients. What fit() is given is dealt out among them"
    )
    if job.data and job.size > 1:
        warn_once(
            "with --data, the script reads only its rank's part. A label map or statistics that it "
            "builds from that part differ between the ranks, and evaluate() and predict() outside "
            "fit() cover only that part\n  fix: build them from the whole file, or leave out "
            "--data, since --auto shares out what fit() is given"
        )
    channel.report(
        reports.Applied([*APPLIED, "batch_size", *(f"data.{name}" for name in job.data)])
    )


def _seed() -> int:
    """A script that sets a seed gets the same order in every run, as it does alone."""
    own = eager_seeds()[0]
    return init().seed % 2**32 if own is None or "seed" in given() else int(own) % 2**32


def _fit(model: Any, arguments: FitArguments, seed: int, stack: contextlib.ExitStack) -> Any:
    listed = callbacks.flattened(arguments.callbacks)
    training = compat.attached(model) or AutoTraining(model)
    compat.attach(model, training)
    stack.enter_context(compat.trainable_as_compiled(model))
    training.prepare(optimizers_of(model), listed, arguments.epochs)
    rows, held_out = arguments.data()
    source = _source(rows, arguments, arguments.batch_size, arguments.steps_per_epoch, False)
    stack.callback(source.close)
    dealer = _dealer(training, source, arguments, seed)
    validation = (
        None if held_out is None else _validation(training, held_out, arguments, seed, stack)
    )
    data = dealer.describe()
    checkpoint = _checkpoint(listed, dealer.batches_per_step * training.group)
    if not (checkpoint or state.loops):  # A resume would not repeat a fit inside a callback.
        checkpoint = AutoCheckpoint(model, entry_of(training, arguments, data))
    _learn_disks(listed)

    with Loop(training, dealer, checkpoint) as loop:
        step = TrainStep(
            training, loop, source, dealer, arguments.class_weight, (seed, state.auto.fits)
        )
        course, snapshot = Course(training, loop, step, validation), loop.open()
        if not snapshot:
            loop.resume(None)

        def train(epoch: Epoch) -> Any:
            if isinstance(checkpoint, AutoCheckpoint) and not epoch.first_batch:
                checkpoint.note_epoch()
            training.learn_epoch(dealer.updates)
            return step.through(epoch, listeners, may_stop)

        may_stop = callbacks.may_stop_mid_epoch(listed)
        listeners = callbacks.for_this_rank(
            model,
            [each for each in listed if not isinstance(each, keras.callbacks.BackupAndRestore)],
            arguments.verbose,
            writes=_writes,
            add_history=True,
            epochs=arguments.epochs,
            steps=dealer.batches_per_epoch,
        )
        logs = run_epochs(
            training,
            loop,
            arguments,
            listed,
            listeners,
            train,
            (lambda: validation(listeners)) if validation else None,
            snapshot,
            lambda: course.begin(snapshot),
        )
    if isinstance(checkpoint, Backup):
        checkpoint.finish()
    listeners.on_train_end(logs=logs)
    return model.history


def _source(
    data: Any, arguments: FitArguments, size: Optional[int], limit: Optional[int], evaluation: bool
) -> Source:
    shuffle = bool(arguments.shuffle) and not evaluation
    source: Source
    if isinstance(data, Shard):
        source = sources.LibraryShard(data, evaluation)
    elif isinstance(data, tf.data.Dataset):
        source = sources.Dataset(data)
    elif isinstance(data, keras.utils.Sequence):
        source = SequenceSource(data, shuffle, arguments, "validation" * evaluation)
    elif isinstance(data, collections.abc.Iterator):
        source = sources.Generator(data)
    else:
        source = sources.Arrays(
            data, size or KERAS_BATCH_SIZE, shuffle, bool(limit) and not evaluation
        )
    what, option = (
        ("validation", "validation_steps") if evaluation else ("training", "steps_per_epoch")
    )
    empty = collectives.gather(source.sample is None)
    if any(empty):
        whose = "the" if all(empty) else f"rank {empty.index(True)}'s"
        raise JobError(f"{whose} {what} data has no rows", "check how it is loaded")
    if source.is_endless and not limit:
        raise ScriptError(f"the {what} data is endless", f"give fit() {option}, or remove repeat()")
    return source


def _dealer(training: AutoTraining, source: Source, arguments: FitArguments, seed: int) -> Dealer:
    job, is_own_part, limit = init(), source.is_own_part(), arguments.steps_per_epoch
    size = source.batch_size or max(collectives.gather(batches.rows_in(source.sample)))
    is_global = state.auto.batch_is_global and has_mean_loss(training.model)
    is_global &= not (job.batch_size or is_own_part) and batches.can_be_cut(source.sample)
    rows = job.batch_size or size
    if batches.can_be_cut(source.sample) and not (job.batch_size or is_global):
        rows = max(1, round(size * batch_share()))
    cut = Cut(rows=rows) if rows != size else Cut(split=is_global and job.size > 1)
    if is_global:
        channel.report(reports.Batched(None, is_global=True, size=-(-size // job.size)))
    else:
        training.report_batch(rows if batches.can_be_cut(source.sample) else None)
    if cut.split:
        say_once(f"--auto: as under MirroredStrategy, the ranks split each batch of {size}")
    if cut and not batches.can_be_cut(source.sample):
        raise ScriptError(
            f"the script's batches of {size} cannot be cut to --batch-size {job.batch_size}",
            "set the batch size in the script, and leave out --batch-size",
        )
    if cut:
        source.spec = batches.widened(source.spec, batches.cut(source.sample, 0, 0))
    if not is_own_part:
        proof.refuse_stateful_layers(training.model)
    source.prepare(Turn(0, 1) if is_own_part else Turn(job.rank, job.size))
    why = source.why_all_is_loaded
    if cut and source.loads:
        why = "its batches are " + ("split" if cut.split else f"cut to {cut.rows} rows")
    if why and not is_own_part and job.size > 1:
        say_once(
            f"--auto: every rank loads all of the data and keeps its share, because {why}. That is "
            f"{job.size} times the work, so loading is no faster than on one rank"
        )
    at_once = steps_in_one(training.model, training.group, lambda: source.sample)
    limit = limit and int(limit)
    dealer = Dealer(source, size, is_own_part, cut, training.group, limit, seed, at_once)
    if setting("warmup_epochs", 0.0, float):
        dealer.count()
        if not dealer.steps:
            raise ScriptError("warm-up needs the length of an epoch", "give fit() steps_per_epoch")
    # The rate was tuned for the script's batch, unless the user has said something else.
    is_planned = job.lr or "base_batch_size" in given()
    base = setting("base_batch_size", size, int) if is_planned else size
    used = (
        Batch(1, size, job.accumulate)
        if cut.split
        else Batch(job.size, cut.rows or size, job.accumulate)
    )
    scaling = Scaling(used, setting("lr_scaling", "linear"), base)
    per_update = dealer.batches_per_step * training.group
    training.set_pace(Pace(scaling, per_update, dealer.updates, arguments.epochs))
    if dealer.steps:
        say_once(
            f"--auto: each rank takes {dealer.steps:,} batch{'es' * (dealer.steps > 1)} in an epoch"
        )
    return dealer


def _validation(
    training: AutoTraining,
    data: Any,
    arguments: FitArguments,
    seed: int,
    stack: contextlib.ExitStack,
) -> Validation:
    job, limit = init(), arguments.validation_steps
    size = arguments.validation_batch_size or job.batch_size or arguments.batch_size
    source = _source(data, arguments, size, limit, True)
    stack.callback(source.close)
    turn = Turn(0, 1) if source.is_own_part() else Turn(job.rank, job.size)
    source.prepare(turn)
    return Validation(training, source, turn, limit and int(limit), seed)


def _checkpoint(listed: Sequence[Any], batches_per_update: float) -> Optional[Checkpoint]:
    for each in listed:
        if isinstance(each, Checkpoint):
            return each
    backups = (each for each in listed if isinstance(each, keras.callbacks.BackupAndRestore))
    return next((Backup(each, batches_per_update) for each in backups), None)


def _learn_disks(listed: Sequence[Any]) -> None:
    """Between two batches the ranks do not meet, so they must know by then who saves."""
    paths = [
        str(each.filepath) for each in listed if isinstance(each, keras.callbacks.ModelCheckpoint)
    ]
    for path in ["any", *paths] if world.spans_hosts() else ():
        disks.learn(path)
    if paths:
        own = [disks.absolute(path).partition("{")[0] for path in paths]
        first = collectives.gather(own)[0]
        state.auto.private = tuple(each for each in own if each not in first)


def _writes(callback: Any) -> bool:
    """Every rank runs ModelCheckpoint, since its saves happen once on each disk."""
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return True
    path = getattr(callback, "filename", None) or getattr(callback, "log_dir", None)
    if not (path and lockstep.is_on()):
        return init().is_chief
    with lockstep.operation():
        return disks.meet_at("callback", str(path)).sharing[0] == init().rank

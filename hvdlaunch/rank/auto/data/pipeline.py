"""Build a script's dataset again for one rank and one epoch, from what `recording` noted.

Where it can, this moves the choice of the rank's batches beneath the `map` calls, so that each
rank loads only its own rows. Shuffling, repeating, taking and skipping do not depend on what an
element holds, so they move down with it and the order stays what it was.
"""

import sys
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set

import tensorflow as tf

from hvdlaunch.rank.auto import compat
from hvdlaunch.rank.auto.data.recording import Stage, stage_of
from hvdlaunch.rank.tensorflow import reseeding
from hvdlaunch.shared.seeds import derive

_MAPS = ("map", "parallel_map")
_BATCHES = ("batch", "parallel_batch", "padded_batch")
_ORDERS = ("shuffle", "repeat", "take", "skip", "assert_cardinality")
_MOVABLE = (*_MAPS, *_BATCHES, *_ORDERS, "prefetch", "options")
_PYTHON = {"PyFunc", "EagerPyFunc", "PyFuncStateless"}
_STATEFUL = {*_PYTHON, "ReadVariableOp", "RngReadAndSkip"}
to_variant, from_variant = tf.data.experimental.to_variant, tf.data.experimental.from_variant


class _Function(NamedTuple):
    is_random: bool
    operations: Set[str]


def _functions(stage: Stage) -> Dict[str, _Function]:
    found = {}
    for name, value in stage.arguments.items():
        if hasattr(value, "function_def"):
            if not hasattr(value, "hvdlaunch_facts"):
                is_random = bool(reseeding.seeds_in(value))
                value.hvdlaunch_facts = _Function(is_random, reseeding.operations_in(value))
            found[name] = value.hvdlaunch_facts
    return found


def _inputs(stage: Stage) -> List[Any]:
    lists = (
        each if isinstance(each, (list, tuple)) else [each] for each in stage.arguments.values()
    )
    return [value for values in lists for value in values if stage_of(value)]


def stages_of(variant: Any) -> Iterator[Stage]:
    """Yield the stage that made it, and then all beneath that."""
    stage = stage_of(variant)
    if stage:
        yield stage
        for each in _inputs(stage):
            yield from stages_of(each)


def _uses(stages: Any, operations: Set[str]) -> bool:
    return any(
        each.operations & operations for stage in stages for each in _functions(stage).values()
    )


def _is_random(stages: Any) -> bool:
    return any(each.is_random for stage in stages for each in _functions(stage).values())


def _with_inputs(stage: Stage, replace: Callable[[Any], Any]) -> Dict[str, Any]:
    def one(value: Any) -> Any:
        return replace(value) if stage_of(value) else value

    return {
        name: list(map(one, value)) if isinstance(value, (list, tuple)) else one(value)
        for name, value in stage.arguments.items()
    }


def _reshuffles(stage: Stage) -> bool:
    flags = ("reshuffle_each_iteration", "rerandomize_each_iteration")
    return any(stage.arguments.get(flag) for flag in flags)


class _Renewal(NamedTuple):
    salt: object
    seeds: Dict[int, Sequence[int]]
    """Replacements for the seeds of shuffles, by the id of their stage."""

    def changes(self, stage: Stage) -> Dict[str, Any]:
        functions = _functions(stage)
        changed = {
            name: reseeding.reseeded(stage.arguments[name], self.salt)
            for name in functions
            if functions[name].is_random
        }
        if "seed2" in stage.arguments:
            seed, seed2 = self.seeds.get(id(stage)) or _seeds_of(stage)
            changed.update(
                seed=seed, seed2=derive(seed2, self.salt) if _reshuffles(stage) else seed2
            )
        return changed

    def apply(self, variant: Any) -> Any:
        """A cache keeps what it holds, as it does alone."""
        stage = stage_of(variant)
        if not stage or stage.kind == "cache" or not (_inputs(stage) or self.changes(stage)):
            return variant
        return stage.again(**{**_with_inputs(stage, self.apply), **self.changes(stage)})


def _seeds_of(stage: Stage) -> List[int]:
    return [int(stage.arguments[name]) for name in ("seed", "seed2")]


def with_new_draws(dataset: Any) -> Any:
    variant = to_variant(dataset)
    if not _is_random(stages_of(variant)):
        return dataset
    salt = sys.modules[compat.CONTEXT].internal_operation_seed()
    with tf.device("/cpu:0"):
        return from_variant(_Renewal(salt, {}).apply(variant), dataset.element_spec)


def _plain(variant: Any) -> Any:
    """Leave out all that reads ahead, and run the rest in one thread."""
    stage = stage_of(variant)
    if not stage or not _inputs(stage):
        return variant
    if stage.kind in ("shuffle", "cache", "prefetch", "assert_cardinality"):
        return _plain(stage.arguments["input_dataset"])
    arguments = _with_inputs(stage, _plain)
    if "num_parallel_calls" in arguments:
        arguments["num_parallel_calls"] = 1
    return stage.again(**arguments)


def _specs(types: Sequence[Any], shapes: Sequence[Any]) -> Any:
    return tuple(tf.TensorSpec(shape, dtype) for dtype, shape in zip(types, shapes))


def _input_specs(map_stage: Stage) -> Any:
    function = map_stage.arguments["f"]
    inputs = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    return _specs([each.dtype for each in inputs], [each.shape for each in inputs])


def _first(variant: Any, spec: Any) -> Any:
    return next(compat.iterate(from_variant(_plain(variant), spec)), None)


class Pipeline:
    def __init__(self, dataset: Any) -> None:
        self._spec, self._variant = dataset.element_spec, to_variant(dataset)
        self._stages = list(stages_of(self._variant))
        self._seeded = [stage for stage in self._stages if "seed2" in stage.arguments]
        self._seeds: Dict[int, Sequence[int]] = {}
        self._moved: List[Stage] = []
        """The stages that follow the choice of batches, or move with it. The lowest is first."""
        self._base = self._variant
        self.may_vary = _is_random(self._stages) or _uses(self._stages, _STATEFUL)
        self.has_shard = any(stage.kind == "shard" for stage in self._stages)

    @property
    def seeds(self) -> List[List[int]]:
        return list(map(_seeds_of, self._seeded))

    def use_seeds(self, seeds: Sequence[Sequence[int]]) -> None:
        self._seeds = {id(stage): each for stage, each in zip(self._seeded, seeds)}

    def first_batch(self) -> Any:
        with tf.device("/cpu:0"):
            return _first(self._variant, self._spec)

    def first_unchanging_element(self) -> Any:
        """Return the first element beneath all stages that draw random numbers or call Python."""
        variant, spec = self._variant, self._spec
        while _is_random(stages_of(variant)) or _uses(stages_of(variant), _STATEFUL):
            stage = stage_of(variant)
            if not (stage and _inputs(stage)):
                return ()
            variant, spec = _inputs(stage)[0], None
            if stage.kind in _MAPS:
                spec = _input_specs(stage)
        with tf.device("/cpu:0"):
            return () if spec is None else _first(variant, spec)

    def move_the_choice_down(self) -> None:
        chain: List[Stage] = []
        stage = stage_of(self._variant)
        while stage and stage.kind in _MOVABLE:
            if stage.kind in _BATCHES and any(each.kind in _BATCHES for each in chain):
                break
            chain.insert(0, stage)
            stage = stage_of(stage.arguments["input_dataset"])
        batch = next((place for place, each in enumerate(chain) if each.kind in _BATCHES), None)
        if batch is not None and not self._can_choose_rows(
            chain[:batch], chain[batch], chain[batch + 1 :]
        ):
            chain = chain[batch + 1 :]
        self._moved = chain if any(each.kind in _MAPS for each in chain) else []
        self._base = self._moved[0].arguments["input_dataset"] if self._moved else self._variant

    def keep_the_choice_on_top(self) -> None:
        self._moved, self._base = [], self._variant

    def _can_choose_rows(self, below: List[Stage], batch: Stage, above: List[Stage]) -> bool:
        maps = [each for each in below if each.kind in _MAPS]
        if not maps or not all(spec.shape.is_fully_defined() for spec in _input_specs(maps[0])):
            return False
        # The rows are batched twice, which a short batch in the middle of the stream would shift.
        rows = int(tf.raw_ops.DatasetCardinality(input_dataset=batch.arguments["input_dataset"]))
        whole = rows == -1 or (rows >= 0 and rows % int(batch.arguments["batch_size"]) == 0)
        reorders = any(each.kind in ("shuffle", "repeat") for each in above)
        return whole or not reorders or bool(batch.arguments["drop_remainder"])

    @property
    def python_loads_own_rows(self) -> bool:
        return _uses(self._moved, _PYTHON)

    @property
    def python_decides_the_order(self) -> bool:
        return _uses(stages_of(self._base), _PYTHON)

    @property
    def python_runs_in_parallel(self) -> bool:
        return _uses((each for each in self._stages if "parallel" in each.kind), _PYTHON)

    @property
    def obstacle(self) -> Optional[str]:
        """Return the stage that makes every rank run a `map` over all rows, if there is one."""
        stage, found = stage_of(self._base), None
        while stage and not stage.kind.endswith(("interleave", "flat_map")):  # which read files
            if stage.kind in _MAPS and found:
                return found
            found = found or (None if stage.kind in _MOVABLE else stage.kind)
            stage = next(map(stage_of, _inputs(stage)), None)
        return None

    def batches(self, shared_salt: object, own_salt: object, start: int, own: int, of: int) -> Any:
        """Return an iterator over every `of`th batch, from batch `start + own` on."""
        shared, private = _Renewal(shared_salt, self._seeds), _Renewal(own_salt, {})
        with tf.device("/cpu:0"):
            variant, spec = shared.apply(self._base), self._spec
            if self._moved:
                spec = _input_specs(next(each for each in self._moved if each.kind in _MAPS))
            for stage in self._moved:
                if stage.kind in _ORDERS:
                    shapes = {
                        "output_types": [each.dtype for each in spec],
                        "output_shapes": [each.shape for each in spec],
                    }
                    variant = stage.again(input_dataset=variant, **shapes, **shared.changes(stage))
                elif stage.kind in _BATCHES:
                    size, drop = stage.arguments["batch_size"], stage.arguments["drop_remainder"]
                    grouped = from_variant(variant, spec).batch(size, drop)
                    variant, spec = to_variant(grouped), grouped.element_spec
            chosen = from_variant(variant, spec).skip(start).shard(of, own)
            if any(each.kind in _BATCHES for each in self._moved):
                chosen = chosen.unbatch()
            variant = to_variant(chosen)
            for stage in self._moved:
                if stage.kind not in _ORDERS:
                    variant = stage.again(input_dataset=variant, **private.changes(stage))
            return compat.iterate(from_variant(variant, self._spec))

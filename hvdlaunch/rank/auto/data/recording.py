"""Note the operation that makes each dataset, so that `pipeline` can make it again differently.

Making it again from the operation reuses the functions that were traced. Tracing them anew could
give other results, because the script's variables may have changed since.
"""

import functools
import inspect
import re
from typing import Any, Dict, NamedTuple, Optional

from hvdlaunch.rank.auto import compat, world
from hvdlaunch.rank.auto.files import lockstep
from hvdlaunch.rank.hook.imports import after_import, hide_from_autograph

_OPERATION = re.compile(r"([a-z_]+)_dataset(_v\d)?")


class Stage(NamedTuple):
    kind: str
    """The operation's name without its ending, such as `parallel_map`."""
    operation: Any
    arguments: Dict[str, Any]

    def again(self, **changes: Any) -> Any:
        return _make(self._replace(arguments={**self.arguments, **changes}))


def stage_of(value: Any) -> Optional[Stage]:
    """Return how a dataset's variant tensor was made. Anything else has no stage."""
    return getattr(value, "hvdlaunch_stage", None)


def _make(stage: Stage) -> Any:
    variant = stage.operation(**stage.arguments)
    if hasattr(variant, "dtype"):
        variant.hvdlaunch_stage = stage
    return variant


def install() -> None:
    for module in compat.DATASET_OPERATIONS:
        after_import(module, _record_operations)
    after_import(compat.DATASETS, _renew_each_iteration)


def _record_operations(module: Any) -> None:
    for name, operation in list(vars(module).items()):
        match = _OPERATION.fullmatch(name)
        if match:
            setattr(module, name, _recording(match[1], operation))


def _recording(kind: str, operation: Any) -> Any:
    @functools.wraps(operation)
    def record(*positional: Any, **keywords: Any) -> Any:
        arguments = dict(inspect.signature(operation).bind(*positional, **keywords).arguments)
        if "deterministic" in arguments:  # The ranks must get the elements in one order.
            arguments["deterministic"] = "true"
        if not compat.is_eager():
            return operation(**arguments)
        if kind == "cache" and lockstep.rank() and arguments["filename"].numpy():
            # TensorFlow refuses a cache file that another process is writing.
            arguments["filename"] += f"-rank{lockstep.rank()}"
        return _make(Stage(kind, operation, arguments))

    return record


def _renew_each_iteration(module: Any) -> None:
    """Under the run's seed, a `map` would repeat its draws, which it does not do alone."""
    original = module.DatasetV2.__iter__

    @functools.wraps(original)
    def iterate(dataset: Any) -> Any:
        if compat.is_eager() and world.is_seeded_by_the_run():
            from hvdlaunch.rank.auto.data import stages

            dataset = stages.with_new_draws(dataset)
        return original(dataset)

    module.DatasetV2.__iter__ = hide_from_autograph(iterate)

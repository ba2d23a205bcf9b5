"""Outside the training step, all ranks draw the same random numbers and see files in one order.

The launcher gives them one PYTHONHASHSEED. This module seeds the rest, also the generators that
would take their seed from the operating system.
"""

import contextlib
import functools
import json
import os
import random
import sys
from typing import Any, Callable, Iterator, List, NamedTuple, Optional

from hvdlaunch.rank.auto import compat
from hvdlaunch.rank.hook.imports import (
    after_import,
    around_import,
    hide_from_autograph,
    replace_everywhere,
)
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared import libraries
from hvdlaunch.shared.seeds import derive

_TRACKED_GENERATORS = 256
_PRELOADED = ("horovod", *libraries.TENSORFLOW, *libraries.ON_TENSORFLOW, *libraries.OTHERS)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class RunSeed(int):
    """TensorFlow's global seed has this type until the script sets one of its own."""


class Generators(NamedTuple):
    """The state of the random generators that live in Python."""

    python: Any
    entropy: Any
    numpy: Any
    made_by_the_script: List[Any]
    tensorflow: Any


def current() -> Generators:
    numpy = sys.modules.get("numpy.random")
    return Generators(
        random.getstate(),
        state.auto.entropy.getstate(),
        numpy and numpy.get_state(),
        [each.state for each in state.auto.bit_generators],
        compat.eager_seeds(),
    )


def restore(generators: Generators) -> None:
    random.setstate(generators.python)
    state.auto.entropy.setstate(generators.entropy)
    if generators.numpy:
        sys.modules["numpy.random"].set_state(generators.numpy)
    for each, stored in zip(state.auto.bit_generators, generators.made_by_the_script):
        each.state = stored
    compat.set_eager_seeds(*generators.tensorflow)


def encode(generators: Generators) -> bytes:
    is_run_seed = isinstance(generators.tensorflow[0], RunSeed)
    return json.dumps([*generators, is_run_seed], default=lambda array: array.tolist()).encode()


def decode(data: bytes) -> Generators:
    python, entropy, numpy, made, (seed, drawn), is_run_seed = json.loads(data.decode())

    def tuples(parts: Any) -> Any:
        return tuple(map(tuples, parts)) if isinstance(parts, list) else parts

    tensorflow = RunSeed(seed) if is_run_seed else seed, tuples(drawn)
    return Generators(tuples(python), tuples(entropy), tuples(numpy), made, tensorflow)


def reseed(seed: int, base: Optional[Generators] = None) -> None:
    """Move every generator to a state that follows from this seed and `base`, or else its own."""
    random.seed(seed)
    state.auto.entropy.seed(derive(seed, "entropy"))
    sys.modules["numpy.random"].seed(seed)
    made = state.auto.bit_generators
    for each, before in zip(made, base.made_by_the_script if base else [g.state for g in made]):
        each.state = type(each)(derive(seed, before)).state  # Two that were equal stay equal.
    old = compat.eager_seeds()[0]
    compat.set_eager_seeds(None if old is None else type(old)(seed))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Undo whatever the body draws."""
    before = current()
    try:
        yield
    finally:
        restore(before)


def is_seeded_by_the_run() -> bool:
    return isinstance(sys.modules[compat.CONTEXT].global_seed(), RunSeed)


def install() -> None:
    seed = setting("seed", 0, int)
    state.auto.entropy = random.Random(derive(seed, "entropy"))
    random.seed(seed)
    _share_entropy_of_random()
    for library in _PRELOADED:
        around_import(library, functools.partial(_without_drawing, random.getstate()))
    after_import("numpy.random", functools.partial(_seed_numpy, seed))
    after_import("tensorflow", functools.partial(_seed_tensorflow, seed))
    if spans_hosts():
        _sort_listings()


@contextlib.contextmanager
def _without_drawing(untouched: Any) -> Iterator[None]:
    """Some libraries draw when they are imported, which a preloaded rank never sees."""
    is_untouched, entropy = random.getstate() == untouched, state.auto.entropy.getstate()
    yield
    state.auto.entropy.setstate(entropy)
    if is_untouched:
        random.setstate(untouched)


def spans_hosts() -> bool:
    return os.environ.get("HOROVOD_SIZE") != os.environ.get("HOROVOD_LOCAL_SIZE")


def _entropy(bits: int) -> int:
    """A forked worker must not repeat what its siblings draw."""
    shared = os.getpid() == state.auto.pid
    return (state.auto.entropy if shared else random.SystemRandom()).getrandbits(bits)


def _share_entropy_of_random() -> None:
    original = random.Random.seed

    @functools.wraps(original)
    def seed(generator: Any, a: Any = None, *arguments: Any, **keywords: Any) -> None:
        if a is None:
            caller = compat.calling_frame().f_back
            while caller and caller.f_globals is vars(random):
                caller = caller.f_back
            # tempfile and its kin need names that no other rank has.
            if caller and os.path.dirname(caller.f_code.co_filename) != _STANDARD_LIBRARY:
                a = _entropy(128)
        original(generator, a, *arguments, **keywords)

    random.Random.seed = seed  # type: ignore[assignment,method-assign]
    random.seed = seed.__get__(random.seed.__self__)  # type: ignore[attr-defined]


def _seed_numpy(seed: int, module: Any) -> None:
    module.seed(seed % 2**32)
    if not hasattr(module, "default_rng"):
        return
    module.bit_generator.randbits = _entropy
    original = module.default_rng

    @functools.wraps(original)
    def default_rng(*arguments: Any, **keywords: Any) -> Any:
        generator, tracked = original(*arguments, **keywords), state.auto.bit_generators
        is_new = all(each is not generator.bit_generator for each in tracked)
        if is_new and not state.auto.in_batches and len(tracked) < _TRACKED_GENERATORS:
            tracked.append(generator.bit_generator)
        return generator

    module.default_rng = default_rng


def _seed_tensorflow(seed: int, tf: Any) -> None:
    if not hasattr(tf.random, "set_seed"):
        return
    tf.random.set_seed(RunSeed(seed))
    tf.random.Generator.from_non_deterministic_state = classmethod(
        lambda kind, alg=None: kind.from_seed(_entropy(63), alg)
    )
    seeds: Any = sys.modules[compat.RANDOM_SEED]
    original = seeds.get_seed

    @functools.wraps(original)
    def get_seed(op_seed: Optional[int]) -> Any:
        """Under a global seed, the first random operations of all graphs would draw the same."""
        if op_seed is None and is_seeded_by_the_run():
            op_seed = sys.modules[compat.CONTEXT].internal_operation_seed()
        return original(op_seed)

    seeds.get_seed = get_seed
    if spans_hosts():
        for listing in (tf.io.gfile.listdir, tf.io.gfile.glob):
            replace_everywhere("tensorflow._api", listing, functools.partial(_sorted, listing))


@hide_from_autograph
def _sorted(listing: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return sorted(listing(*arguments, **keywords))


class _SortedEntries:
    def __init__(self, scandir: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        with scandir(*arguments, **keywords) as entries:
            self._entries = iter(sorted(entries, key=lambda entry: entry.name))

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _sort_listings() -> None:
    """Each disk lists a folder in an order of its own. glob, pathlib and os.walk use these two."""
    for name, wrapper in (("listdir", _sorted), ("scandir", _SortedEntries)):
        replace_in_os(name, functools.partial(wrapper, getattr(os, name)))


def replace_in_os(name: str, replacement: "functools.partial[Any]") -> None:
    """A partial, like a built-in function, does not become a method when a class stores it."""
    original = getattr(os, name)
    for abilities in (os.supports_fd, os.supports_dir_fd):
        if original in abilities:
            abilities.add(replacement)
    setattr(os, name, functools.update_wrapper(replacement, original))

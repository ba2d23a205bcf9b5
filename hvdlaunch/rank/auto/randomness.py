"""Inside an epoch each rank draws random numbers of its own. Afterwards all are alike again."""

import contextlib
from typing import Any, Iterator, List

import numpy as np
import tensorflow as tf

from hvdlaunch.rank.auto import world
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.keras import variables
from hvdlaunch.rank.tensorflow import collectives
from hvdlaunch.shared.seeds import derive


@contextlib.contextmanager
def own(salt: object, in_python_too: bool) -> Iterator[None]:
    """Generators that were in the same state still are, as for an image and its mask.

    Python's stay shared unless `in_python_too`, for a dataset whose order they decide.
    """
    generators = list(state.auto.generators.values())
    states = [each.state for each in generators]
    shared = variables.read(states)
    variables.write(states, [_own_state(*each, salt) for each in zip(generators, shared)])
    if in_python_too:
        state.auto.world = world.current()
        world.reseed(derive(salt))
    try:
        yield
    finally:
        if in_python_too:
            world.restore(state.auto.world)
            state.auto.world = None
        variables.write(states, shared)


def _own_state(generator: Any, shared: Any, salt: object) -> Any:
    """Keras's state is a key and a counter. TensorFlow's has its key last."""
    own = np.array(shared)
    if isinstance(generator, tf.random.Generator):
        own[-1] = derive(shared.tolist(), salt)
    else:
        own[0] = derive(int(shared[0]), salt)
    return own


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Step out of `own`, for code that every rank must run alike."""
    if state.auto.world is None:
        yield
        return
    with world.preserved():
        world.restore(state.auto.world)
        try:
            yield
        finally:
            state.auto.world = world.current()


def realign() -> None:
    """Bring the ranks' generators together, if some ranks have drawn more than others."""
    numpy = np.random.get_state()  # This also imports numpy.random, which NumPy does lazily.
    now = world.current()
    parts: List[Any] = [now.python, now.entropy, numpy[1].tolist(), numpy[2:]]
    digests = collectives.gather(derive(parts, now.made_by_the_script, now.tensorflow))
    if len(set(digests)) > 1:
        world.reseed(digests[0])

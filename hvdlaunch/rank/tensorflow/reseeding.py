"""Give a traced function other random numbers.

Under a global seed, an operation such as tf.random.normal gets its seeds when it is traced. It
then draws the same on every rank, and again in every new iterator over a dataset.
"""

from typing import Any, Iterator, Set

from tensorflow.python.saved_model.function_deserialization import load_function_def_library

from hvdlaunch.shared.seeds import derive


def _library_of(function: Any) -> Any:
    """Return a copy of the function's definition, with those of all that it calls."""
    library = function.graph.as_graph_def().library
    library.function.add().CopyFrom(function.function_def)
    return library


def _nodes(library: Any) -> Iterator[Any]:
    return (node for each in library.function for node in each.node_def)


def _is_seeded(node: Any) -> bool:
    return "seed2" in node.attr and bool(node.attr["seed"].i or node.attr["seed2"].i)


def operations_in(function: Any) -> Set[str]:
    return {node.op for node in _nodes(_library_of(function))}


def seeds_in(function: Any) -> Set[int]:
    """Return the global seeds under which its random operations were traced."""
    return {node.attr["seed"].i for node in _nodes(_library_of(function)) if _is_seeded(node)}


def reseeded(function: Any, salt: object) -> Any:
    """Return a copy that takes the captured tensors as its last arguments.

    Operations that had equal seeds still have, as when an image and its mask are flipped alike.
    """
    library = _library_of(function)
    for node in filter(_is_seeded, _nodes(library)):
        node.attr["seed"].i = derive(node.attr["seed"].i, salt)
    copies = load_function_def_library(library, load_shared_name_suffix="")
    return copies[function.function_def.signature.name]

"""Print the public names of some modules, with their signatures, as JSON."""

import importlib
import inspect
import json
import sys


def parameters(function):
    """Annotations are left out, because they name modules that are free to move."""
    return [
        str(each.replace(annotation=each.empty))
        for each in inspect.signature(function).parameters.values()
    ]


def describe(name, thing):
    thing = getattr(thing, "__func__", thing)
    if inspect.isfunction(thing):
        return {name: parameters(thing)}
    if not inspect.isclass(thing):
        return {name: thing if isinstance(thing, int) else None}
    found = {name: list(getattr(thing, "_fields", []))}
    for parent in thing.__mro__:
        ours = parent.__module__.startswith("hvdlaunch")
        if not ours or parent.__module__ == "hvdlaunch.errors":
            found[f"{name} is a {parent.__name__}"] = None
        for member, value in vars(parent).items() if ours else ():
            if not member.startswith("_") or member in ("__init__", "__iter__", "__len__"):
                found = {**describe(f"{name}.{member}", value), **found}
    return found


def interface(module):
    module = importlib.import_module(module)
    own = [
        name
        for name, thing in vars(module).items()
        if name.startswith("EXIT_") or getattr(thing, "__module__", "") == module.__name__
    ]
    found = {}
    for name in getattr(module, "__all__", own):
        if not name.startswith("_"):
            found.update(describe(name, getattr(module, name)))
    return found


if __name__ == "__main__":
    print(json.dumps({name: interface(name) for name in sys.argv[1:]}, indent=1))

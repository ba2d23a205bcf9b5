"""Run the function that `hvdlaunch.launch` has sent, and store what it returns or raises."""

import contextlib
import importlib
import linecache
import os
import pickle
import sys
import traceback
from typing import Any, Dict

from hvdlaunch.errors import UsageError
from hvdlaunch.shared import owned


def main(pickler_path: str, function_path: str, result_path: str) -> None:
    sys.path.insert(0, pickler_path)
    pickler = importlib.import_module("cloudpickle")
    with open(function_path, "rb") as file:
        call, folder, sources = pickle.load(file)
    sys.path[0], sys.argv[1:] = os.path.abspath(folder), []
    linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items()})
    # Python's own way of printing a traceback would look for the source on disk.
    sys.excepthook = traceback.print_exception
    result: Dict[str, Any] = {}
    try:
        function, arguments, keywords = pickle.loads(call)
        result["value"] = _packed(pickler, function(*arguments, **keywords))
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next
        result["traceback"] = "".join(traceback.format_exception(type(error), error, own))
        result["module"] = type(error).__module__
        with contextlib.suppress(Exception):
            result["exception"] = pickler.dumps(error)
        raise
    finally:
        with owned.replacing(result_path, 0o600) as copy:
            pickle.dump(result, copy)


def _packed(pickler: Any, value: Any) -> bytes:
    try:
        return bytes(pickler.dumps(value))
    except Exception as error:
        raise UsageError(
            f"what the function has returned cannot be sent back: {error}",
            "return numbers, text, lists or arrays, and save a model to a file",
        ) from None


if __name__ == "__main__":
    main(*sys.argv[1:4])

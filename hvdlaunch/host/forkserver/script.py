"""In a forked rank: run the script as `python` would have."""

import builtins
import ctypes
import importlib.machinery
import os
import random
import re
import runpy
import sys
import types
from typing import Dict, List

from hvdlaunch.host.probes.preloadable import first_on_path
from hvdlaunch.host.ranks.keeper import Forked
from hvdlaunch.rank.hook import startup
from hvdlaunch.shared.invocation import parse_python_arguments
from hvdlaunch.shared.titles import set_title

_SKIP_TEARDOWN = re.compile(r"(tensorflow|keras|tf_keras|google|numpy|scipy|pandas|sklearn)\b")
_HOLDS_WRITERS = re.compile(r"\.(eager\.context|summary_ops_v2)$")  # They flush when destroyed.


def enter_path(target: List[str]) -> None:
    sys.argv = target[:1]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, first_on_path(target))


def skip_teardown_at_exit(loaded: List[str]) -> None:
    """Keep Python from tearing down these libraries, which costs each rank half a second.

    Register it before they are imported, so that it runs after every other exit hook. The
    script's own modules and the standard library are finalised as usual.
    """
    names = [
        name for name in loaded if _SKIP_TEARDOWN.match(name) and not _HOLDS_WRITERS.search(name)
    ]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name, None) for name in names]))


def run(rank: Forked, initial: Dict[str, str]) -> None:
    """Run the script. `initial` is the environment before the imports, whose changes are kept."""
    for name in initial.keys() - rank.env.keys():
        os.environ.pop(name, None)
    os.environ.update({name: each for name, each in rank.env.items() if each != initial.get(name)})
    set_title(rank.command)
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()

    _, target, arguments = parse_python_arguments(rank.command[1:])
    sys.argv = [target[0], *arguments]
    vars(sys)["orig_argv"] = rank.command
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # under which multiprocessing's children know it
        sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=builtins, __annotations__={})
    startup.install()
    try:
        if target[0] == "-m":
            vars(runpy)["_run_module_as_main"](target[1])
        else:
            path = (
                os.path.join(os.getcwd(), target[0]) if sys.hexversion >= 0x03090000 else target[0]
            )
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.excepthook(type(error), error.with_traceback(trace), trace)
    else:
        return
    sys.exit(1)

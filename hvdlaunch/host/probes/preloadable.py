"""Decide, without running a script, which of its imports can be made before it starts.

These are the imports that it is sure to reach before anything that might set a variable, since
TensorFlow, Keras and NumPy read some when they are imported. Any statement that is not known to be
harmless is assumed to set one. A variable that is set to a literal is set for the imports too.
"""

import ast
import os
import re
import sys
from importlib.machinery import PathFinder
from typing import Any, Iterable, List, NamedTuple, Optional, Sequence, Set

from hvdlaunch.host.probes.imports import ImportStep, Scanner, Statement, Step
from hvdlaunch.shared import libraries
from hvdlaunch.shared.invocation import parse_python_arguments
from hvdlaunch.shared.protocol.onhost import Assignment, Import

_ENVIRON = r"(os\.)?environ"
_INHERITED_OPTIONS = ("-u", "-B", "-O", "-OO")
_WITH_TENSORFLOW = "|".join([*libraries.TENSORFLOW, *libraries.ON_TENSORFLOW])
_TENSORFLOW = re.compile(rf"({_WITH_TENSORFLOW}|horovod\.tensorflow|(horovod|hvdlaunch)\.keras)\b")
_LIBRARIES = re.compile(rf"(numpy|{'|'.join(libraries.OTHERS)})\b|horovod$")
_HARMLESS_CALL = re.compile(
    r"(argparse|os\.path|time|math|re|collections|dataclasses|functools|typing)\.\w+"
    r"|os\.(getenv|getcwd|getpid|environ\.get)|logging\.getLogger|(pathlib\.)?Path"
    r"|bool|dict|float|int|len|list|max|min|print|range|set|sorted|str|tuple|dataclass"
    r"|.*\.(add_argument|parse_args|parse_known_args|format|join|split|resolve)"
)


class Decision(NamedTuple):
    imports: List[Import]
    """What to import, in order. It is empty if the ranks must start cold."""
    why: Optional[str] = None
    """Why the ranks start cold. It is None where nobody would expect preloading."""
    assignments: Sequence[Assignment] = ()


class _Stop(Exception):
    """The scan can go no further."""


def first_on_path(target: List[str]) -> str:
    return os.getcwd() if target[0] == "-m" else os.path.dirname(os.path.realpath(target[0]))


def decide(command: Sequence[str], python_path: str) -> Decision:
    options, target, _ = parse_python_arguments(command[1:])
    by_module = target[:1] == ["-m"] and len(target) == 2
    runs_a_file = len(target) == 1 and not target[0].startswith("-")
    if sys.platform != "linux" or not (by_module or runs_a_file):
        return Decision([])
    for option in options:
        if option not in _INHERITED_OPTIONS:
            return Decision([], f"python is given {option}")
    scanner = Scanner([first_on_path(target), *filter(None, python_path.split(os.pathsep))])
    safe = _SafeImports()
    why = "it does not import TensorFlow at its top level"
    try:
        safe.collect(scanner.main_module(target[1]) if by_module else scanner.script(target[0]))
    except _Stop as stop:
        why = f"{stop}, ahead of TensorFlow's import"
    except RecursionError:
        why = "a file of it cannot be read"
    if any(_TENSORFLOW.match(each.module) for each in safe.imports):
        return Decision(safe.imports, None, safe.assignments)
    expected = any(re.search(rb"tensorflow|keras", source) for source in scanner.sources)
    return Decision([], why if expected else None)


def _dotted(node: Any) -> str:
    if isinstance(node, ast.Attribute):
        return _dotted(node.value) + "." + node.attr
    return node.id if isinstance(node, ast.Name) else "?"


def _assignments(node: Any, before: int) -> List[Assignment]:
    """Return what a statement puts into os.environ, if it does only that, and with literals."""
    call = node.value if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
    method = _dotted(call.func) if call and not call.keywords else ""
    try:
        if call and re.fullmatch(_ENVIRON + r"\.setdefault", method):
            pairs = dict([tuple(map(ast.literal_eval, call.args))])
        elif call and re.fullmatch(_ENVIRON + r"\.update", method):
            pairs = dict(*map(ast.literal_eval, call.args))
        else:
            (target,) = node.targets
            is_ours = re.fullmatch(_ENVIRON, _dotted(target.value))
            key = target.slice if sys.version_info >= (3, 9) else target.slice.value
            pairs = {ast.literal_eval(key): ast.literal_eval(node.value)} if is_ours else {}
    except (AttributeError, TypeError, ValueError):
        return []
    if not all(isinstance(each, str) for pair in pairs.items() for each in pair):
        return []
    return [Assignment(before, *pair, "setdefault" not in method) for pair in pairs.items()]


def _is_standard(name: str) -> bool:
    folder = os.path.dirname(os.__file__)
    places = [folder, *(entry for entry in sys.path if entry.endswith("lib-dynload"))]
    return name in sys.builtin_module_names or bool(PathFinder.find_spec(name, places))


class _SafeImports:
    def __init__(self) -> None:
        self.imports: List[Import] = []
        self.assignments: List[Assignment] = []
        self._defined: Set[str] = set()

    def collect(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, ImportStep):
                self._add(step)
            elif isinstance(step, Statement):
                found = _assignments(step.node, len(self.imports))
                self.assignments += found
                if not found:
                    self._inspect(step.node, step.where)
            else:
                raise _Stop(step.why)

    def _add(self, step: ImportStep) -> None:
        name, members, top = step.module, step.members, step.module.partition(".")[0]
        if name in ("horovod", "hvdlaunch") and members:
            name, members = name + "." + members[0], []
        known = _TENSORFLOW.match(name) or _LIBRARIES.match(name)
        if step.foreign != top and (known or _is_standard(top)):
            raise _Stop(f"{step.where} imports a {top} of its own")
        if known:
            self.imports.append(Import(name, members))
        elif step.foreign and not _is_standard(top):
            raise _Stop(f"{step.where} imports {step.foreign}, which could set a variable")

    def _inspect(self, node: Any, where: str) -> None:
        """Check a statement that is not an import, and every part of it that runs immediately."""
        changes = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        if (changes and isinstance(node, (ast.Attribute, ast.Subscript))) or isinstance(
            node, ast.AugAssign
        ):
            raise _Stop(f"{where} could set a variable")
        called = [node.func] if isinstance(node, ast.Call) else []
        for each in (*called, *getattr(node, "decorator_list", ())):
            name = _dotted(each)
            harmless = (
                _HARMLESS_CALL.fullmatch(name) and name.rpartition(".")[2] not in self._defined
            )
            if not (isinstance(each, ast.Call) or harmless):
                raise _Stop(f"{where} calls {name.lstrip('?.')}(), which could set a variable")
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names = [alias.name for alias in node.names]
            for name in names if isinstance(node, ast.Import) else [node.module or "."]:
                if not _is_standard(name.partition(".")[0] or "?"):
                    raise _Stop(f"{where} imports {name} only on some condition")
        deferred = []
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            deferred = node.body
            self._defined.add(node.name)
        for child in ast.iter_child_nodes(node):
            if child not in deferred:
                self._inspect(child, where)

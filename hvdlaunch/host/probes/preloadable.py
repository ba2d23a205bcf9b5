"""Decide, without running a script, which of its imports can be made before it starts.

They are those that it is sure to reach before it does anything that might set a variable, since
TensorFlow, Keras and NumPy read some when they are imported. What is not known to be harmless
counts as such.
"""

import ast
import os
import re
import sys
from importlib.machinery import PathFinder
from typing import Any, List, NamedTuple, Optional, Sequence, Set, Tuple

from hvdlaunch.shared.invocation import take_apart

_INHERITED_OPTIONS = ("-u", "-B", "-O", "-OO")
_TENSORFLOW = re.compile(
    r"(tensorflow|tf_keras|keras|horovod\.tensorflow|(horovod|hvdlaunch)\.keras)\b"
)
_LIBRARIES = re.compile(
    r"(numpy|scipy|pandas|sklearn|h5py|absl|yaml|tqdm|six|PIL|matplotlib|soundfile)\b|horovod$"
)
_HARMLESS_CALL = re.compile(
    r"(argparse|os\.path|time|math|re|collections|dataclasses|functools|typing)\.\w+"
    r"|os\.(getenv|getcwd|getpid|environ\.get)|logging\.getLogger|(pathlib\.)?Path"
    r"|bool|dict|float|int|len|list|max|min|print|range|set|sorted|str|tuple|dataclass"
    r"|.*\.(add_argument|parse_args|parse_known_args|format|join|split|resolve)"
)
_MAX_FILES = 200


class Verdict(NamedTuple):
    imports: List[Tuple[str, List[str]]]
    """Modules with their members, in order. Empty if the ranks must start cold."""
    why: Optional[str] = None
    """None where nobody would expect preloading."""


class _Stop(Exception):
    """The scan can go no further."""


def first_on_path(target: List[str]) -> str:
    return os.getcwd() if target[0] == "-m" else os.path.dirname(os.path.realpath(target[0]))


def judge(command: Sequence[str], python_path: str) -> Verdict:
    options, target, _ = take_apart(command[1:])
    by_module = target[:1] == ["-m"] and len(target) == 2
    runs_a_file = len(target) == 1 and not target[0].startswith("-")
    if command[0] != sys.executable or sys.platform != "linux" or not (by_module or runs_a_file):
        return Verdict([])
    for option in options:
        if option not in _INHERITED_OPTIONS:
            return Verdict([], f"python is given {option}")
    scan = _Scan([first_on_path(target), *filter(None, python_path.split(os.pathsep))])
    why = "it does not import TensorFlow at its top level"
    try:
        if by_module:
            scan.module(target[1], target[1], as_main=True)
        else:
            scan.file(target[0], "__main__", "")
    except _Stop as stop:
        why = f"{stop}, ahead of TensorFlow's import"
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        why = "a file of it cannot be read"
    if any(_TENSORFLOW.match(module) for module, _ in scan.imports):
        return Verdict(scan.imports)
    return Verdict([], why if scan.mentions_tensorflow else None)


def _dotted(node: Any) -> str:
    if isinstance(node, ast.Attribute):
        return _dotted(node.value) + "." + node.attr
    return node.id if isinstance(node, ast.Name) else "?"


def _is_standard(name: str) -> bool:
    folder = os.path.dirname(os.__file__)
    places = [folder, *(entry for entry in sys.path if entry.endswith("lib-dynload"))]
    return name in sys.builtin_module_names or bool(PathFinder.find_spec(name, places))


def _is_main_guard(test: Any) -> bool:
    return bool(
        re.search(r"^Compare\(left=Name\(id='__name__'.*\[Eq\(\)\].*'__main__'", ast.dump(test))
    )


class _Scan:
    def __init__(self, folders: List[str]) -> None:
        self.imports: List[Tuple[str, List[str]]] = []
        self.mentions_tensorflow = False
        self._folders = folders
        self._seen: Set[str] = set()
        self._defined: Set[str] = set()

    def file(self, path: str, name: str, package: str) -> None:
        if (path + name) in self._seen:
            return
        self._seen.add(path + name)
        if len(self._seen) > _MAX_FILES:
            raise _Stop(f"it imports over {_MAX_FILES} files")
        with open(path, "rb") as file:
            source = file.read()
        self.mentions_tensorflow |= bool(re.search(rb"tensorflow|keras", source))
        statements = ast.parse(source).body
        for node in statements:
            where = f"{os.path.relpath(path)}:{node.lineno}"
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._import(node, where, package)
            elif isinstance(node, ast.If) and _is_main_guard(node.test) and not node.orelse:
                after = statements.index(node) + 1
                statements[after:after] = node.body if name == "__main__" else []
            else:
                self._inspect(node, where)

    def module(self, name: str, where: str, as_main: bool = False) -> None:
        """One of the user's own, after the packages above it."""
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            path, own = self._find(parts[:depth]), ".".join(parts[:depth])
            last = as_main and depth == len(parts)
            if path is None:
                raise _Stop(f"{where} imports {own}, which could set a variable")
            if os.path.isdir(path):
                if os.path.isfile(path + "/__init__.py"):
                    self.file(path + "/__init__.py", own, own)
                if last:
                    self.file(path + "/__main__.py", "__main__", own)
            else:
                self.file(path, "__main__" if last else own, own.rpartition(".")[0])

    def _find(self, parts: List[str]) -> Optional[str]:
        """A folder without __init__.py counts only where nothing installed has its name."""
        stems = [os.path.join(folder, *parts) for folder in self._folders]
        for stem in stems:
            if os.path.isfile(stem + "/__init__.py"):
                return stem
            if os.path.isfile(stem + ".py"):
                return stem + ".py"
        installed = PathFinder.find_spec(parts[0], sys.path) if len(parts) == 1 else None
        bare = not installed and parts[0] not in sys.builtin_module_names
        return next(filter(os.path.isdir, stems), None) if bare else None

    def _import(self, node: Any, where: str, package: str) -> None:
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.Import):
            for name in names:
                self._follow(name, [], where)
            return
        above = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
        self._follow(".".join(filter(None, [*above, node.module])), names, where)

    def _follow(self, name: str, members: List[str], where: str) -> None:
        top = name.partition(".")[0]
        if name in ("horovod", "hvdlaunch") and members:
            name, members = name + "." + members[0], []
        known = _TENSORFLOW.match(name) or _LIBRARIES.match(name)
        local = top != "hvdlaunch" and self._find([top])
        if local and (known or _is_standard(top)):
            raise _Stop(f"{where} imports a {top} of its own")
        if known:
            self.imports.append((name, members))
        elif not _is_standard(top):
            self.module(name, where)
            for member in members:
                if self._find([*name.split("."), member]):
                    self.module(name + "." + member, where)

    def _inspect(self, node: Any, where: str) -> None:
        """A statement that is not an import, with all of it that runs at once."""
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

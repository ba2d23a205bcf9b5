"""Act on a module right after the script imports it, without importing it ourselves."""

import contextlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, ContextManager, Dict, List, Optional, TypeVar

from hvdlaunch.rank.hook.keras_2 import ALIAS

Action = Callable[[Any], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Finder:
    def __init__(self) -> None:
        self.actions: Dict[str, List[Action]] = {}
        self.surroundings: Dict[str, Callable[[], ContextManager[None]]] = {}
        self._finding: List[str] = []

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> Optional[ModuleSpec]:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.append(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader and spec.origin != ALIAS:
            spec.loader = _Loader(spec.loader, self.actions[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, actions: List[Action]) -> None:
        self._loader = loader
        self._actions = actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        with _finder.surroundings.get(module.__name__, contextlib.suppress)():
            self._loader.exec_module(module)
        for action in self._actions:
            action(module)


_finder = _Finder()


def after_import(name: str, action: Action) -> None:
    """Where `keras` stands for tf_keras, only the actions for the real name run."""
    if name in sys.modules:
        if not getattr(sys.modules[name], "__name__", "").startswith("tf_" + name.split(".")[0]):
            action(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path = [_finder, *sys.meta_path]
    _finder.actions.setdefault(name, []).append(action)


def around_import(name: str, surrounding: Callable[[], ContextManager[None]]) -> None:
    _finder.surroundings[name] = surrounding
    after_import(name, lambda module: None)


def replace_everywhere(package: str, old: Any, new: Any) -> None:
    """Replace `old` in all of a package's modules that have imported it, under any name."""
    for name, module in list(sys.modules.items()):
        if name == package or name.startswith(package + "."):
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if value is old:
                    setattr(module, attribute, new)


def hide_from_autograph(wrapper: _Function) -> _Function:
    """Keep AutoGraph from rewriting a wrapper of ours when a traced function calls it."""
    vars(wrapper)["autograph_info__"] = None
    return wrapper

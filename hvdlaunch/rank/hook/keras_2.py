"""In an environment that was set up for Keras 2, `import keras` gives tf_keras as tf.keras does."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Optional

ALIAS = "alias"


class Aliases:
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> Optional[ModuleSpec]:
        if name.partition(".")[0] != "keras" or os.environ.get("TF_USE_LEGACY_KERAS") == "0":
            return None
        if not importlib.util.find_spec("tf_" + name):
            raise ModuleNotFoundError(f"No module named {name!r} in Keras 2", name=name)
        return ModuleSpec(name, self, origin=ALIAS)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = importlib.import_module("tf_" + module.__name__)

"""Read a script and the local modules that it imports, to see what it will need."""

import os
import re
from typing import Any, Dict, List, Set

_MAX_FILES = 100
_MAX_BYTES = 2 << 20
# Only imports at the margin, since an indented one may be optional.
_IMPORT = re.compile(r"^(?:from ([\w.]+) import \(?\s*([\w, ]+)|import ([\w., ]+))", re.MULTILINE)
_NEEDS = {
    "tensorflow": ["tensorflow"],
    "tf_keras": ["tensorflow"],
    "horovod": ["horovod"],
    "horovod.tensorflow": ["tensorflow"],
    "horovod.keras": ["tensorflow"],
    "hvdlaunch.keras": ["tensorflow", "horovod"],
}


def scan(script: str) -> Dict[str, Any]:
    """The `needs` and `variables_mentioned` of `HostFacts`."""
    folder = os.path.dirname(script)
    paths = [script]
    needs: Set[str] = set()
    mentioned: Set[str] = set()
    for path in paths:
        try:
            with open(path, encoding="latin-1") as file:
                source = file.read(_MAX_BYTES)
        except OSError:
            continue
        mentioned.update(re.findall(r"HVDLAUNCH_([A-Z0-9_]*)", source))
        for module in _imported(source) if path.endswith(".py") else []:
            needs.update(_NEEDS.get(module, []))
            stem = os.path.join(folder, *module.split("."))
            for local in (stem + ".py", os.path.join(stem, "__init__.py")):
                if len(paths) < _MAX_FILES and local not in paths and os.path.isfile(local):
                    paths.append(local)
    return {"needs": sorted(needs), "variables_mentioned": sorted(mentioned)}


def _imported(source: str) -> List[str]:
    """Every module that may be imported, with the packages above it."""
    modules = []
    for package, members, plain in _IMPORT.findall(source):
        for name in (item.split()[0] for item in (members or plain).split(",") if item.strip()):
            parts = (f"{package}.{name}" if package else name).split(".")
            modules += [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return modules

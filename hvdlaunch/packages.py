"""Find out which packages an interpreter would import, without importing them.

Run as a program, it describes its own interpreter in JSON. It imports nothing from
hvdlaunch, so that any interpreter can run the bare file.
"""

import json
import os
import re
import sys
from importlib.machinery import PathFinder
from typing import Any, Dict, List, Optional

_METADATA = re.compile(r"(?P<name>[^-]+)-(?P<version>[^-]+?)(-py[\d.]+)?\.(dist|egg)-info")
_PROVIDERS = {
    "tensorflow": r"(nvidia_|intel_)?(tensorflow|tf_nightly)(_(cpu|gpu|rocm|macos|aarch64))?",
}


def find(module: str, path: List[str]) -> Optional[Dict[str, Any]]:
    """Where `module` is found on `path`, and the distributions there that provide it."""
    spec = PathFinder.find_spec(module, path)
    if spec is None or spec.origin in (None, "namespace"):
        return None
    location = str(spec.origin)
    if spec.submodule_search_locations:
        location = os.path.dirname(location)
    providers = {}
    folder = os.path.dirname(location)
    for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else []:
        match = _METADATA.fullmatch(entry)
        if match and re.fullmatch(_PROVIDERS.get(module, module), match["name"].lower()):
            providers[match["name"].lower().replace("_", "-")] = match["version"]
    return {
        "location": location,
        "version": next(iter(providers.values()), None),
        "distributions": providers,
    }


def describe(path: List[str]) -> Dict[str, Any]:
    """This interpreter, and the packages that matter to a job."""
    found = {name: find(name, path) for name in ("tensorflow", "keras", "horovod", "mpi4py", "pip")}
    return {
        "executable": sys.executable,
        "version": "{}.{}.{}".format(*sys.version_info[:3]),
        "abi": f"{sys.implementation.cache_tag}{sys.abiflags}",
        "packages": {name: package for name, package in found.items() if package},
    }


if __name__ == "__main__":
    print(json.dumps(describe([entry for entry in sys.path if entry])))

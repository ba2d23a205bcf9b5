"""Read a script and the user's modules that it imports, to see what it will need."""

import os
import re
from typing import List, NamedTuple, Set

_NEEDS = {
    "tensorflow": ["tensorflow"],
    "tf_keras": ["tensorflow"],
    "horovod": ["horovod"],
    "horovod.tensorflow": ["tensorflow"],
    "horovod.keras": ["tensorflow"],
    "hvdlaunch.keras": ["tensorflow", "horovod"],
}


class ScriptFacts(NamedTuple):
    needs: List[str]
    variables_mentioned: List[str]


def scan(script: str) -> ScriptFacts:
    if not script:
        return ScriptFacts([], [])
    from hvdlaunch.host.probes.imports import ImportStep, Scanner

    scanner = Scanner([os.path.dirname(script)])
    needs: Set[str] = set()
    for step in scanner.script(script):
        if isinstance(step, ImportStep) and script.endswith(".py"):
            names = [f"{step.module}.{member}." for member in ["", *step.members]]
            for module, packages in _NEEDS.items():
                if any(name.startswith(module + ".") for name in names):
                    needs.update(packages)
    text = b"\n".join(scanner.sources).decode("latin-1")
    return ScriptFacts(sorted(needs), sorted(set(re.findall(r"HVDLAUNCH_([A-Z0-9_]*)", text))))

"""What the hosts must know of a run's folder. The launcher's `RunPaths` has the rest."""

import os
from typing import List

RECORD = "run.json"
CONTROL = "control"
USER_MARK = ".hvdlaunch-used-by-"
"""With a run's id, this names an empty file. It is in a host's folder, which has no record."""


def runs_using(folder: str) -> List[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [name[len(USER_MARK) :] for name in names if name.startswith(USER_MARK)]


def holds_workdir(run_dir: str, workdir: str) -> bool:
    """As with `--run-dir .`, the folder then holds more than this run's files."""
    return (workdir + "/").startswith(run_dir + "/")

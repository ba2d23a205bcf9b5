"""Choose an environment's Keras. From TensorFlow 2.16 on, Keras 2 is the package tf_keras."""

import os
import re

from hvdlaunch.errors import LaunchError, UsageError
from hvdlaunch.host.install.steps import Steps
from hvdlaunch.host.install.target import Target
from hvdlaunch.host.probes.packages import KERAS_2_MARK
from hvdlaunch.shared import owned
from hvdlaunch.shared.versions import version_tuple

_FIRST_WITH_KERAS_3 = (2, 16)


def check_keras(wanted: int, tensorflow: str) -> None:
    if wanted == 3 and version_tuple(tensorflow) < _FIRST_WITH_KERAS_3:
        raise UsageError(
            f"TensorFlow {tensorflow} has only Keras 2",
            "set up a new environment, with TensorFlow 2.16 or later",
        )


def choose_keras(wanted: int, target: Target, steps: Steps) -> None:
    """With 0, an earlier choice stays, and its tf_keras follows TensorFlow's version."""
    series = version_tuple(target.version_of("tensorflow") or "")[:2]
    if series < _FIRST_WITH_KERAS_3 or not (wanted or os.path.exists(_mark(target))):
        return
    if wanted != 3 and version_tuple(target.version_of("tf_keras") or "")[:2] != series:
        # It requires `tensorflow` by that name, which would overwrite tensorflow-cpu.
        version = "{}.{}".format(*series)
        arguments = ["install", "--no-deps", f"tf_keras=={version}.*"]
        target.pip(f"installing Keras 2 as tf_keras {version}", arguments)
    try:
        if wanted == 2:
            with open(_mark(target), "w") as file:
                file.write("1\n")  # the version of this file
        elif wanted == 3:
            owned.remove_file(_mark(target), re.escape(KERAS_2_MARK))
    except OSError as error:
        raise LaunchError(
            f"cannot change {_mark(target)}: {error.strerror}",
            "use an environment that you may write to (`python3 -m venv .venv` makes one)",
        ) from None
    steps.say(f"jobs in this environment get Keras {wanted or 2}")


def _mark(target: Target) -> str:
    return os.path.join(target.prefix, KERAS_2_MARK)

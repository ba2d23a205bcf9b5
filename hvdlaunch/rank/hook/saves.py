"""Report each model that Keras has written, so that the run can keep its own copy."""

import contextlib
import functools
import os
from typing import Any

from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.imports import after_import
from hvdlaunch.shared.checksums import stamp
from hvdlaunch.shared.native import from_native
from hvdlaunch.shared.protocol import reports

# Where Keras 2 and 3 write a model. Each function takes the model, and then `filepath`.
_WRITERS = {
    "src.saving.saving_lib": ("save_model", "save_weights_only"),
    "src.legacy.saving.legacy_h5_format": ("save_model_to_hdf5",),
    "src.saving.legacy.save": ("save_model", "save_weights"),
}


def install() -> None:
    for package in ("keras", "tf_keras"):
        for module, names in _WRITERS.items():
            for name in names:
                after_import(f"{package}.{module}", functools.partial(_watch, name))


def _watch(name: str, module: Any) -> None:
    original = getattr(module, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def save(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        path = [*arguments[1:], keywords.get("filepath")][0]
        if isinstance(path, (str, os.PathLike)):
            with contextlib.suppress(OSError):
                _report(os.path.abspath(path))
        return result

    setattr(module, name, save)


def _report(path: str) -> None:
    files = [os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names]
    stamps = {from_native(each): stamp(os.stat(each)) for each in files or [path]}
    channel.report(reports.Wrote(stamps))

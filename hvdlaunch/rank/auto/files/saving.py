"""Save models and fetch downloads once on each disk, and load the same model on every rank."""

import contextlib
import functools
import os
import sys
from typing import Any, Optional

from hvdlaunch.rank.auto import compat, world
from hvdlaunch.rank.auto.files import disks, lockstep, once
from hvdlaunch.rank.auto.files.routing import Arguments, Keywords, Target, route
from hvdlaunch.rank.hook import channel
from hvdlaunch.rank.hook.imports import replace_everywhere
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.shared.protocol import reports

_MODEL_FILE = Target(1, "filepath")


def install_for_tensorflow() -> None:
    route("tensorflow", "saved_model.save", _save, Target(1, "export_dir"))
    route(compat.CHECKPOINTS, "TrackableSaver.save", _save_checkpoint)
    route(compat.CHECKPOINTS, "TrackableSaver.restore", _restore_checkpoint)


def install_for_keras(keras: Any) -> None:
    methods = {"save": _save, "save_weights": _save, "export": _save, "load_weights": _load}
    for name, handler in methods.items():
        if hasattr(keras.Model, name):
            wrapper = once.wrap(getattr(keras.Model, name), handler, name, _MODEL_FILE)
            setattr(keras.Model, name, wrapper)
    for original, *handling in (
        (keras.models.save_model, _save, "save_model", _MODEL_FILE),
        (keras.models.load_model, _load, "load_model", Target(0, "filepath")),
        (keras.utils.get_file, _get_file),
    ):
        replace_everywhere(keras.__name__, original, once.wrap(original, *handling))


def _site(name: str) -> Optional[str]:
    caller = lockstep.find_caller() if lockstep.is_on() else None
    return f"{name} {caller.site}" if caller else None


def _save(
    original: Any, name: str, target: Target, arguments: Arguments, keywords: Keywords
) -> Any:
    action, path = (
        functools.partial(original, *arguments, **keywords),
        target.find(arguments, keywords),
    )
    if path is None or state.auto.in_operation:
        return action()
    if setting("bench"):
        return None
    if lockstep.rank() == 0:
        channel.report(reports.Saved(disks.absolute(path)))
    site = _site(name)
    if site:
        return once.perform(site, path, action)
    state.auto.written.add(disks.absolute(path))
    return action() if disks.is_writer(path) else None


def _save_checkpoint(original: Any, name: str, arguments: Arguments, keywords: Keywords) -> Any:
    """This is the lowest level of tf.train.Checkpoint, so every rank keeps its own counters."""
    target = Target(1, "file_prefix")
    prefix = target.find(arguments, keywords)
    if prefix is None or state.auto.in_operation or not compat.is_eager():
        return original(*arguments, **keywords)
    saved = _save(original, name, target, arguments, keywords)
    number = arguments[2] if len(arguments) > 2 else keywords.get("checkpoint_number")
    written = prefix if number is None else f"{prefix}-{number}"
    return sys.modules["tensorflow"].constant(written) if saved is None else saved


def _restore_checkpoint(original: Any, name: str, arguments: Arguments, keywords: Keywords) -> Any:
    state.auto.loads += Target(1, "save_path").find(arguments, keywords) is not None
    return original(*arguments, **keywords)


def _get_file(original: Any, arguments: Arguments, keywords: Keywords) -> Any:
    action, site = functools.partial(original, *arguments, **keywords), _site("get_file")
    home = Target(9, "cache_dir").find(arguments, keywords) or os.environ.get("KERAS_HOME")
    folder = os.path.join(
        os.path.expanduser(home or "~/.keras"), keywords.get("cache_subdir", "datasets")
    )
    return once.perform(site, folder, action) if site else action()


def _load(
    original: Any, name: str, target: Target, arguments: Arguments, keywords: Keywords
) -> Any:
    path, site = target.find(arguments, keywords), _site(name)
    state.auto.loads += 1
    with contextlib.ExitStack() as stack:
        if path and site and "://" not in path:
            stack.enter_context(lockstep.operation())
            # The meeting also lets a rank that saves by itself finish first.
            came = lockstep.meet(site, path)
            if len(came) == setting("size", 1, int) and (
                world.spans_hosts() or len(set(came.values())) > 1
            ):
                from hvdlaunch.rank.auto.files import copies

                path = stack.enter_context(copies.as_on_the_first_rank(site, path))
                if len(arguments) > target.place:
                    arguments = [*arguments[: target.place], path, *arguments[target.place + 1 :]]
                else:
                    keywords = {**keywords, target.keyword: path}
        return original(*arguments, **keywords)

"""Put the watchers in place when `horovod.tensorflow` has been imported."""

from typing import Any

from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.hook.state import state
from hvdlaunch.rank.watch import sharing


def install(hvd: Any) -> None:
    if setting("auto") or not setting("socket"):
        return
    sharing.install(hvd)
    if hasattr(hvd.tf, "inside_function"):  # from TensorFlow 2.4 on
        from hvdlaunch.rank.watch import fits, updates

        fits.install()
        state.watch.on_update = updates.note

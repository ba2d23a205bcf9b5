"""Python runs this at the start of every process of a rank, from the bundle on its PYTHONPATH.

It must cost nothing and change nothing in a process that does not train, so it only leaves a
finder that wakes the hook when TensorFlow or Horovod is first imported.
"""

import os
import sys


class _Tripwire:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("tensorflow", "horovod") and self in sys.meta_path:
            # A new list, since the import system is walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            from hvdlaunch.runtime import hook

            hook.wake()


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(__file__)
    ours = sys.modules.pop(__name__)
    place = sys.path.index(here)
    del sys.path[place]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.path.insert(place, here)
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "HVDLAUNCH_SOCKET" in os.environ:
        sys.meta_path.insert(0, _Tripwire())
    _run_the_shadowed_one()

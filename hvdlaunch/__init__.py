"""A launcher for distributed TensorFlow training on Horovod."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # Importing typing for this would slow every start.
if TYPE_CHECKING:
    from hvdlaunch.api import JobFailed, launch
    from hvdlaunch.errors import LaunchError

__all__ = ["JobFailed", "LaunchError", "launch"]


def __getattr__(name: str) -> object:
    """The API is loaded on first use. Agents and ranks import this package too, and lack it."""
    if name not in __all__:
        raise AttributeError(name)
    import importlib

    module = "errors" if name == "LaunchError" else "api"
    return getattr(importlib.import_module("hvdlaunch." + module), name)

"""Things that tests need from the machine. A test without them is skipped, but fails in CI."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SYSTEM_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(f"this test needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def program(name):
    return shutil.which(name, path=SYSTEM_PATH) or lacking(f"`{name}`; `make test` installs it")


def package(name):
    return importlib.util.find_spec(name) or lacking(f"{name}; `make test` installs it")


def interpreter(environment, name="python"):
    python = ROOT / environment / "bin" / name
    return str(python) if python.exists() else lacking(f"{environment}; `make test` creates it")


def old_keras():
    """The variables that put Keras 3.3, of TensorFlow 2.16's time, ahead of the installed one."""
    folder = ROOT / ".venv-keras3.3"
    return {"PYTHONPATH": str(folder)} if folder.exists() else lacking("Keras 3.3 from `make test`")

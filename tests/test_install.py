"""The package as others get it: built, installed elsewhere, and without TensorFlow."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

import hvdlaunch
from hvdlaunch.launcher.spec.load import SPEC_KEYS
from tests.support.launching import HVDLAUNCH
from tests.support.needs import ROOT

UV = str(Path(sys.executable).with_name("uv"))


def test_a_launcher_from_the_sdist_drives_hosts_that_have_tensorflow(head, horovod):
    source, env = head.folder / "source", head.folder / "env"
    shutil.copytree(
        ROOT / "hvdlaunch", source / "hvdlaunch", ignore=shutil.ignore_patterns("__pyc*")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    # `build` makes the wheel from the sdist, so a file that either lacks is missed.
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, env], check=True)
    (wheel,) = source.glob("dist/*.whl")
    install = [sys.executable, "-m", "pip", "--python", env / "bin/python", "install", "-q", wheel]
    subprocess.run(install, check=True, capture_output=True)

    (installed,) = env.glob("lib/*/site-packages/hvdlaunch")
    assert files_of(installed) == files_of(ROOT / "hvdlaunch")
    assert not list(installed.parent.glob("tensorflow*"))
    program = env / "bin/hvdlaunch"
    assert hvdlaunch.__version__ in head.spawn(program, "--version").finish(0).out
    done = head.spawn(program, "train", "-H", "a:1,b:1", "--python", sys.executable).finish(0)
    assert "all 2 ranks ended with the same weights" in done.out


def files_of(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("hvdlaunch tr", "train"),
        ("hvdlaunch train --lr-s", "--lr-scaling"),
        ("hvdlaunch plan --device g", "gpu"),
    ],
)
def test_bash_completes(local, line, offered):
    script = (
        f'eval "$({HVDLAUNCH} completion bash)"; COMP_WORDS=({line}); '
        f"COMP_CWORD={line.count(' ')}; _hvdlaunch_completion {HVDLAUNCH}; echo ${{COMPREPLY[@]}}"
    )
    assert local.spawn("bash", "-c", script).finish(0).out.split() == [offered]


def test_the_schema_takes_the_examples_and_catches_mistakes(local):
    schema = json.loads(local.run("schema").out)
    jsonschema.Draft7Validator.check_schema(schema)
    assert schema["properties"].keys() >= SPEC_KEYS
    for path in ROOT.glob("hostfiles/*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    for wrong in (
        "lr: fast",
        "batch_size: 0",
        "device: tpu",
        "host: a",
        "hosts: [{name: a, gpu: 1}]",
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(wrong), schema)

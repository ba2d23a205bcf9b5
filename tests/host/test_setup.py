"""`hvdlaunch setup`. `make test` has run it once already, with a real build."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from hvdlaunch.errors import LaunchError
from hvdlaunch.host.install import cuda, patches, wheel
from hvdlaunch.host.install.install import SetupOptions, prepare
from hvdlaunch.host.install.recipe import recipe_for
from hvdlaunch.host.install.steps import Steps, cache_directory
from hvdlaunch.host.install.target import Target
from tests.support import needs, nvidia_smi
from tests.support.launching import Site


def test_a_patch_that_does_not_fit_fails_loudly(tmp_path):
    patch = patches.Patch("fix it", "file", "old", "new")
    for text in ("nothing", "old old"):
        (tmp_path / "file").write_text(text)
        with pytest.raises(LaunchError, match="cannot patch Horovod's file to fix it"):
            patches.apply([patch], str(tmp_path))
        assert (tmp_path / "file").read_text() == text


def test_source_with_another_checksum_is_refused(tmp_path):
    (tmp_path / "source.tar.gz").write_bytes(b"something else")
    with pytest.raises(LaunchError, match="has SHA-256"):
        wheel.unpack(str(tmp_path / "source.tar.gz"), str(tmp_path))


def test_the_cache_key_follows_what_the_wheel_depends_on(horovod, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    steps = Steps(print)
    target = Target(sys.executable, steps)
    keys = [
        recipe_for(target).key,
        recipe_for(Target(needs.interpreter(".venv-keras2"), steps)).key,
    ]
    assert recipe_for(target).key == keys[0]
    monkeypatch.setenv("CXXFLAGS", "-O1")
    keys.append(recipe_for(target).key)
    (tmp_path / "c++").symlink_to(needs.program("c++"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not recipe_for(target).mpi
    keys.append(recipe_for(target).key)
    assert len(set(keys)) == 4


def test_a_failed_step_shows_its_error_and_keeps_its_log(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    steps = Steps(print)
    with pytest.raises(LaunchError, match=r"(?s)compiling failed.*\| it broke.*The whole log is"):
        steps.run("compiling", ["sh", "-c", "seq 100; echo it broke; exit 1"])
    assert "\n1\n2\n" in Path(steps.log).read_text()


def test_a_wrong_interpreter_is_named(local):
    assert "not a working Python" in local.run("setup", "--python", "/bin/true", status=2).err


def test_a_second_environment_without_pip_gets_the_cached_wheel(horovod, tmp_path, nothing_left):
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():  # TensorFlow, without a download
        if not entry.name.startswith(("pip", "horovod", "__", "hvdlaunch")):
            (packages / entry.name).symlink_to(entry)
    with Site(tmp_path, env={"XDG_CACHE_HOME": str(Path(cache_directory()).parent)}) as site:
        done = site.run("setup", "--python", "env/bin/python")
    for words in ("keeping TensorFlow", "cached Horovod wheel", "allreduce on 2 ranks", "ready: "):
        assert words in done.err
    assert (packages / "horovod").is_dir()
    assert not (packages / "pip").exists()


def test_a_gpu_build_without_its_compiler_says_how_to_get_one(local, monkeypatch):
    monkeypatch.setattr(
        cuda, "_compilers", lambda python: [local.write("nvcc", "#!/bin/sh\necho release 13.0")]
    )
    local.write("nvcc", "").chmod(0o755)

    def fetch(major):
        raise LaunchError("no network")

    with pytest.raises(LaunchError, match=r"(?s)CUDA 12.*is release 13.0.*no network.*conda-forge"):
        cuda.find_toolkit(12, [80], sys.executable, fetch)


def test_plain_setup_on_a_gpu_host_keeps_a_cpu_tensorflow_and_says_so(local, horovod, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi.on_path(local, 1)["PATH"])
    said = []
    steps = Steps(said.append)
    assert "cuda" not in prepare(Target(sys.executable, steps), steps, SetupOptions()).inputs
    assert "`hvdlaunch setup --gpu` replaces it" in said[0]

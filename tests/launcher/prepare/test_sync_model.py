"""Random edits on both sides between syncs, through a real agent."""

import os
import random
import shutil
import subprocess
import sys

import pytest

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.prepare.project import project_files
from hvdlaunch.launcher.prepare.sync import sync
from hvdlaunch.launcher.spec.model import HostSpec, JobSpec
from tests.support.models import seeds

NAMES = ("a", "b", "a.py", "ü x")


class Quiet:
    def say(self, text):
        pass

    warn = say


@pytest.fixture
def sides(tmp_path, cache, monkeypatch):
    here, there = tmp_path / "here", tmp_path / "there"
    for folder in (here, there):
        folder.mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("XDG_CACHE_HOME", cache["XDG_CACHE_HOME"])
    host = HostSpec("localhost", workdir=str(there))
    with Cluster() as cluster:
        cluster.connect([host], 30)

        def synced(**options):
            spec = JobSpec((host,), sync=True, **options)
            sync(cluster, spec, [host], project_files(spec), Quiet())

        yield here, there, synced


def tree(root):
    """Each file's content and mode, and None for each folder."""
    return {
        str(path.relative_to(root)): None
        if path.is_dir()
        else (path.read_text(), path.stat().st_mode & 0o777)
        for path in root.rglob("*")
        if ".hvdlaunch" not in path.relative_to(root).parts
    }


def contents(root):
    return {path.read_text() for path in root.rglob("*") if path.is_file()}


def clear(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def edit(chance, roots, text):
    """Make one change, in each of the trees alike."""
    parts = chance.choices(NAMES, k=chance.choice([1, 1, 2, 3]))
    kind = chance.choice(["write"] * 4 + ["delete", "delete", "folder", "chmod", "chmod"])
    mode = chance.choice([0o755, 0o644, 0o600])
    for root in roots:
        path = root.joinpath(*parts)
        if kind == "chmod":
            if path.is_file():
                path.chmod(mode)
            continue
        for parent in reversed(path.parents):
            if parent.is_file():
                parent.unlink()
        if kind != "write" or path.is_dir():
            clear(path)
        if kind != "delete":
            (path if kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        if kind == "write":
            path.write_text(text)


@pytest.mark.parametrize("seed", seeds(8))
def test_the_host_has_our_tree_or_the_sync_stops_and_nothing_is_lost(sides, seed):
    (here, there, synced), chance, last, refusals = sides, random.Random(seed), {}, 0
    ours, history = set(), []  # every content that has been here, and earlier trees
    for step in range(60):
        for number in range(chance.randrange(4)):
            roots = chance.choice([[here]] * 4 + [[there], [there], [here, there]])
            edit(chance, roots, f"{step}.{number}")
        if history and chance.random() < 0.15:  # as `git checkout` of an earlier commit
            for name in tree(here):
                if "/" not in name:
                    clear(here / name)
            for name, file in sorted(chance.choice(history).items()):
                (here / name).write_text(file[0]) if file else (here / name).mkdir()
        wanted, before, precious = tree(here), tree(there), contents(there) - ours
        ours |= contents(here)
        changed_only_there = [
            name
            for name, file in wanted.items()
            if file and name in before and last.get(name) and last[name][0] == file[0]
            if not before[name] or before[name][0] != file[0]
        ]
        try:
            synced()
            assert not changed_only_there
        except HostError:
            assert tree(there) == before
            assert any(before[name] != last.get(name, 0) for name in before)
            refusals += 1
            synced(sync_replace=True)
        after = tree(there)
        assert tree(here) == wanted
        for name, file in wanted.items():
            assert (after[name] and after[name][0]) == (file and file[0]), name
            if file:
                assert after[name][1] & 0o100 == file[1] & 0o100, name
                is_ours = last.get(name) and before.get(name) == last[name] != file
                assert after[name] == file or not is_ours, name
        assert not [name for name in last.keys() - wanted.keys() if last[name] and after.get(name)]
        assert {text for text in precious if text[0] != "{"} - ours <= contents(there)
        last = wanted
        history.append(wanted)
    assert refusals


def test_python_imports_what_is_here(sides):
    here, there, synced = sides

    def imported():
        synced()
        command = [sys.executable, "-c", "import model; print(model.version)"]
        env = {name: each for name, each in os.environ.items() if "BYTECODE" not in name}
        return subprocess.check_output(command, cwd=there, env=env, text=True).strip()

    (here / "model").mkdir()
    (here / "model/__init__.py").write_text("version = 0")
    assert imported() == "0"
    shutil.rmtree(here / "model")
    for version in "123":  # within one second, and of one size
        (here / "model.py").write_text(f"version = {version}")
        assert imported() == version
    assert not (there / "model").exists()

    (there / "model").mkdir()
    (there / "model/__init__.py").write_text("version = 'theirs'")
    with pytest.raises(HostError, match=r"model/__init__\.py changed there"):
        synced()
    synced(sync_replace=True)
    assert imported() == "3"


def test_what_becomes_ignored_stays_on_the_host_until_it_is_outdated(sides):
    here, there, synced = sides
    (here / "rows.csv").write_text("1")
    synced()
    (here / ".gitignore").write_text("*.csv")
    synced()
    assert (there / "rows.csv").exists()
    (here / "rows.csv").write_text("2")
    synced()
    assert not (there / "rows.csv").exists()

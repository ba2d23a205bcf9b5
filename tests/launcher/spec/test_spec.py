"""The YAML spec, and how it combines with flags."""

import pytest

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.spec.load import load_spec
from hvdlaunch.launcher.spec.readers import GpuChoice
from hvdlaunch.launcher.spec.values import Value


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *command, **flags):
        (tmp_path / "hvdlaunch.yaml").write_text(text)
        return load_spec({key: Value(value, f"--{key}") for key, value in flags.items()}, command)

    return load


def test_a_whole_spec(load):
    spec = load("""
hosts:
  - a:2
  - {name: b, gpus: [2, 3], user: ml, port: 2222, python: /opt/tf/bin/python, interface: ens5}
defaults: {workdir: ~/project, activate: module load cuda}    # for every host
command: [train.py, --learning_rate, "{lr}", --train_files, "{data.train}"]
batch_size: 64
lr: 1e-4
data: {train: data/train.csv}
""")
    a, b = spec.hosts
    assert (a.name, a.ranks, a.workdir, a.user) == ("a", 2, "~/project", None)
    assert (b.gpus.indices, b.user, b.port, b.interface) == ((2, 3), "ml", 2222, "ens5")
    assert (b.python, b.activate) == ("/opt/tf/bin/python", "module load cuda")
    assert (spec.lr, spec.batch_size, spec.data) == (1e-4, 64, {"train": "data/train.csv"})
    assert spec.command[2] == "{lr}"


def test_nothing_means_this_machine(load):
    (host,) = load("").hosts
    assert host.is_local


def test_text_stays_as_it_was_written(load):
    spec = load(
        "hosts: [no, '010', 7:30]\ncommand: [x, 1e-4, 010, yes, 1.10]\nenv: {A: on}\nworkdir: ~"
    )
    assert [(host.name, host.ranks) for host in spec.hosts] == [
        ("no", None),
        ("010", None),
        ("7", 30),
    ]
    assert spec.command == ("x", "1e-4", "010", "yes", "1.10")
    assert (spec.hosts[0].env, spec.hosts[0].workdir) == ({"A": "on"}, "~")


def test_flags_win_and_hosts_keep_their_settings(load):
    text = """
hosts: [{name: a, ranks: 4, user: ml, python: own, env: {A: own, B: own}}, b]
defaults: {env: {B: default, C: default}}
lr: 0.1
batch-size: 8
command: old.py --x 'a b'
"""
    spec = load(text, "new.py", hosts="a:1,c", lr="0.2", python="flag", env="A=flag")
    a, c = spec.hosts
    assert (a.ranks, a.user, a.python, c.name, c.python) == (1, "ml", "flag", "c", "flag")
    assert a.env == {"A": "flag", "B": "own", "C": "default"}
    assert (spec.lr, spec.batch_size, spec.command) == (0.2, 8, ("new.py",))
    assert load(text).command == ("old.py", "--x", "a b")


def test_anchors_and_merges(load):
    spec = load("x-lab: &lab {user: ml, port: 22}\nhosts:\n- {<<: *lab, name: a, port: 23}\n- b: 2")
    assert [(h.name, h.user, h.port, h.ranks) for h in spec.hosts] == [
        ("a", "ml", 23, None),
        ("b", None, None, 2),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4-7", GpuChoice((4, 5, 6, 7))),
        ("[3]", GpuChoice((3,))),
        ("0,", GpuChoice((0,))),
        ("2", GpuChoice(number=2)),
        ("free", GpuChoice(free=True)),
    ],
)
def test_choices_of_gpus(load, text, expected):
    assert load(f"gpus: {text}").hosts[0].gpus == expected


BOMB = "x-0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "line", "cause", "fix"),
    [
        ("lr: 1\nbatchsize: 3", 2, "unknown key `batchsize`", "`batch_size`"),
        ("hosts:\n- name: a\n  usr: x", 3, "unknown key `usr`", "`user`"),
        ("lr: 1\n\nlr: 2", 3, "repeated; it is first at hvdlaunch.yaml:1", "keep one"),
        ("batch_size: 1\nbatch-size: 2", 2, "given twice", "keep one"),
        ("hosts:\n- a:2\n- {name: b, ranks: 0}", 3, "0 ranks", "1 or more"),
        ("hosts:\n- a:2\n- b\n- a:1", 4, "a is listed twice, first at hvdlaunch.yaml:2", "a:3"),
        ("batch_size: 0", 1, "too small", "1 or more"),
        ("lr: fast", 1, "not a number", "1e-4"),
        ("lr: nan", 1, "not a number", "1e-4"),
        ("lr_scaling: linar", 1, "unknown choice", "`linear`"),
        ("gpus: 0", 1, "count of GPUs", "`0,`"),
        ("command: [t.py, {lr}]", 1, "found a mapping", '"{lr}"'),
        ("hosts:\n\t- a", 2, "not valid YAML", "tabs"),
        ("version: 2", 1, "version 2", "upgrade"),
        ("lr: 1\n---\nlr: 2", 3, "second YAML document", "remove"),
        ("a slots=2", 1, "key: value", "--hostfile"),
        ("hosts: &a [*a]", 1, "unknown alias", "define"),
        ("hosts: " + "[" * 30 + "]" * 30, 1, "too deep", "layout"),
        (BOMB, 7, "larger than 1 MB", "fewer"),
        ("x-r: &r 'n[1-4000]'\nhosts: [*r, 'm[1-4000]']", 2, "4,096", "range"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_name_their_line_and_a_fix(load, text, line, cause, fix):
    with pytest.raises(UsageError) as error:
        load(text)
    assert error.value.message.startswith(f"hvdlaunch.yaml:{line}: ")
    assert cause in error.value.message
    assert fix in error.value.fix


def test_a_huge_spec_is_refused_unread(load):
    with pytest.raises(UsageError, match="over 1 MB"):
        load("#" * 1_000_001)
    with pytest.raises(UsageError, match="over 1 MB"):
        load("", config="/dev/zero")


def test_the_program_shows_errors_as_plain_text(local):
    done = local.run("train", "--config", "no\x1b[2Jsuch", status=2)
    assert done.err.startswith("error: cannot read the spec no\\x1b[2Jsuch: No such file")
    assert "Usage:" in local.run("train", "--host", "a", status=2).err
    assert not list(local.folder.iterdir())

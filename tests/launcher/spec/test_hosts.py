"""Lists of hosts, hostfiles and ranges."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher import ranges
from hvdlaunch.launcher.spec.load import load_spec
from hvdlaunch.launcher.spec.values import Value
from tests.support.needs import ROOT


def hosts(**flags):
    spec = load_spec({key: Value(str(text), f"--{key}") for key, text in flags.items()})
    return [(host.name, host.ranks) for host in spec.hosts]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:2,b:2", [("a", 2), ("b", 2)]),
        ("a, b:3,", [("a", None), ("b", 3)]),
        ("gpu[08-10]:8", [("gpu08", 8), ("gpu09", 8), ("gpu10", 8)]),
        ("r[1-2]n[1,3],x", [(name, None) for name in ("r1n1", "r1n3", "r2n1", "r2n3", "x")]),
        ("ml@10.0.0.1:4", [("10.0.0.1", 4)]),
        ("[fe80::1]:2", [("fe80::1", 2)]),
    ],
)
def test_host_lists(text, expected):
    assert hosts(hosts=text) == expected


@pytest.mark.parametrize(
    ("text", "cause", "fix"),
    [
        ("a:0", "0 ranks", "1 or more"),
        ("a:2,A:1", "A is listed twice", "A:3"),
        ("a:two", "not a whole number", "digits"),
        ("a:2222", "too many ranks", "--ssh-port"),
        ("-oProxyCommand=x", "not a host name", "[user@]host"),
        ("-l@a", "not a user name", "letters"),
        ("a[1-", "unbalanced", "gpu[01-04]"),
        ("a[4-1]", "backwards", "1-4"),
        ("a[1-4097]", "4,096 hosts", "range"),
        ("a[1-999999999]", "4,096 hosts", "range"),
        ("a[1-4000]b[1-4000]c[1-4000]", "4,096 hosts", "range"),
        ("a[1-4000],b[1-4000]", "4,096 hosts", "range"),
        (" , ", "no host", "a:2,b:2"),
    ],
)
def test_bad_host_lists(text, cause, fix):
    with pytest.raises(UsageError) as error:
        hosts(hosts=text)
    assert error.value.message.startswith("--hosts: ")
    assert cause in error.value.message
    assert fix in error.value.fix


def test_the_largest_list_is_accepted():
    assert len(hosts(hosts="n[1-4096]")) == 4096


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb slots=1\n",
        b"a slots=2 max_slots=8\nb max-slots=1",
        b"a:2\nb:1\n",
        b"a\na\nb\n",
        b"a\nb\na\n",
        b"# caf\xe9\n\na\tslots = 2  # two\n\n  b   1\n",
        b"\xef\xbb\xbfa slots=2\r\nb slots=1\r\n",
        b"a slots=2\rb slots=1\r",
        b"a 2 all.q@a UNDEFINED\nb 1 gpu.q@b.example.org 0,0:0,1\n",
        b"a 1 one.q@a <NULL>\nb 1 one.q@b <NULL>\na 1 two.q@a <NULL>\n",
        b"a 2 queue 0-1\nb 1 queue UNDEFINED\n",
        b"a 2 b 1 \n",
        b"a a b\n",
        "a slots=2\nb slots=1\n".encode("utf-16-le"),
        "a slots=2\r\nb slots=1\r\n".encode("utf-16"),
    ],
)
def test_hostfiles_as_tools_and_people_write_them(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert hosts(hostfile=tmp_path / "hosts") == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("content", "line", "cause", "fix"),
    [
        ("a\nb slot=2\n", 2, "unknown key `slot`", "`slots`"),
        ("a slots=2 slots=4\n", 1, "given twice", "keep one"),
        ("# one\n\na slots=0\n", 3, "0 ranks", "1 or more"),
        ("a slots=2\nb\na slots=2\n", 3, "listed twice, first at", "a:4"),
        ("a slots=2\na\n", 2, "listed twice", "a:3"),
        ("a slots=4 max_slots=2\n", 1, "exceed", "correct"),
        ("a b\n", 1, "unexpected 'b'", "one host on each line"),
        ("hosts:\n  - a\n", 1, "YAML", "--config"),
        ("n[1-3000]\nm[1-3000]\n", 2, "4,096", "range"),
    ],
)
def test_bad_hostfiles_name_their_line(tmp_path, content, line, cause, fix):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(UsageError) as error:
        hosts(hostfile=tmp_path / "hosts")
    assert error.value.message.startswith(f"{tmp_path}/hosts:{line}: ")
    assert cause in error.value.message
    assert fix in error.value.fix


def test_a_range_repeated_on_every_line_is_refused_early(tmp_path):
    (tmp_path / "hosts").write_text("n[1-4000]\n" * 90_000)
    with pytest.raises(UsageError, match="hosts:17: more than 65,536 ranks"):
        hosts(hostfile=tmp_path / "hosts")


EXAMPLES = {
    "openmpi.hosts": [("gpu1", 4), ("gpu2", 4), ("gpu3", 2)],
    "horovodrun.hosts": [("gpu01", 8), ("gpu02", 8), ("gpu03", 8), ("spare", None)],
    "gridengine.hosts": [("node7", 4), ("node9", 2)],
    "pbs.hosts": [("node7", 2), ("node9", 2)],
    "two-hosts.yaml": [("a", 2), ("b", 2)],
    "mixed-cluster.yaml": [("gpu01", None), ("gpu02", None), ("lab", None), ("old", 1)],
}


@pytest.mark.parametrize("path", sorted((ROOT / "hostfiles").iterdir()), ids=lambda p: p.name)
def test_the_shipped_examples(path):
    assert (
        hosts(**{"config" if path.suffix == ".yaml" else "hostfile": path}) == EXAMPLES[path.name]
    )


@given(st.sets(st.from_regex(r"[ab]{1,2}([0-9]{1,3}[xy]?)?", fullmatch=True), min_size=1))
def test_folding_loses_no_name(names):
    assert sorted(ranges.expand_list(ranges.fold(sorted(names)))) == sorted(names)


def test_folding_is_short():
    assert ranges.fold(["gpu01", "gpu02", "x", "gpu03", "gpu07"]) == "gpu[01-03,07],x"

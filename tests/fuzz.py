"""Targets for fuzzing the parsers. Each takes bytes, and may raise only our own errors.

test_fuzz.py gives them a few seeded inputs. For a long run, install atheris:

    python -m tests.fuzz TARGET -max_total_time=60 -timeout=2 -rss_limit_mb=1000
"""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(["hvdlaunch"])
    if __name__ == "__main__"
    else contextlib.nullcontext()
):
    from hvdlaunch.errors import LaunchError
    from hvdlaunch.host.agent.sharding import write_shards
    from hvdlaunch.host.ranks.rendezvous import Rendezvous
    from hvdlaunch.launcher import ranges
    from hvdlaunch.launcher.spec import hosts as host_lists
    from hvdlaunch.launcher.spec import yamlfile  # noqa: F401 - so that it is instrumented
    from hvdlaunch.launcher.spec.load import load_spec
    from hvdlaunch.launcher.spec.values import Value
    from hvdlaunch.shared.protocol import wire
    from hvdlaunch.shared.protocol.notices import Output
    from hvdlaunch.shared.protocol.questions import ManifestToShard, ShardFile, WriteShards

FOLDER = tempfile.TemporaryDirectory()


def saved(name, data):
    path = Path(FOLDER.name, name)
    path.write_bytes(data)
    return str(path)


def hosts(data):
    for entry in host_lists.listed(Value(os.fsdecode(data), "--hosts")):
        assert not entry.name.startswith("-")


def host_ranges(data):
    names = ranges.expand_list(os.fsdecode(data))
    assert len(names) <= ranges.MAX_HOSTS
    if all(name.isascii() and name.replace("-", "").isalnum() and len(name) < 10 for name in names):
        assert set(ranges.expand_list(ranges.fold(set(names)))) == set(names)


def hostfile(data):
    assert host_lists.from_hostfile(saved("hosts", data))


def spec(data):
    if b"hostfile" not in data and b"preset" not in data:  # which would name any file to be read
        assert load_spec({"config": Value(saved("spec.yaml", data), "--config")}).hosts


def frames(data):
    """However the bytes are cut up, the same messages come out."""

    def decoded(pieces):
        decoder = wire.Decoder()
        try:
            return repr([message for piece in pieces for message in decoder.feed(piece)])
        except wire.WireError:
            return None

    assert decoded([data]) == decoded(data[start : start + 3] for start in range(0, len(data), 3))


class _Loop:
    def __init__(self):
        self.watched = {}

    def watch(self, file, callback, writing=False):
        self.watched[file] = callback

    def forget(self, file):
        self.watched.pop(file, None)

    def later(self, seconds, callback):
        pass


def rendezvous(data):
    """TOKEN stands for the right token. Without it, nothing reaches the store."""
    loop, relayed = _Loop(), []
    server = Rendezvous(loop, relayed.append)
    (listener,) = loop.watched
    token = server.environment()["HOROVOD_GLOO_RENDEZVOUS_ADDR"].partition("/")[2]
    with contextlib.closing(server), socket.create_connection(listener.getsockname()) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
        client.sendall(data.replace(b"TOKEN", token.encode()))
        client.shutdown(socket.SHUT_WR)
        loop.watched.pop(listener)()
        while loop.watched:
            next(iter(loop.watched.values()))()
    assert b"TOKEN" in data or not relayed


def manifest(data):
    """The first byte chooses the file's name."""
    name, data = "rows" + {b"c": ".csv", b"t": ".tsv", b"j": ".jsonl"}.get(data[:1], ""), data[1:]
    folders = [f"{FOLDER.name}/shards/{rank}" for rank in range(2)]
    shards = [ShardFile(rank, each, f"{each}/{name}") for rank, each in enumerate(folders)]
    wanted = ManifestToShard("x", saved(name, data), True, shards)
    report = write_shards(WriteShards(2, [wanted]))["x"]
    assert report.most == (report.rows + 1) // 2


SEEDS = {
    hosts: [b"a:2,ml@gpu[01-04,7]:8 [::1]:2"],
    host_ranges: [b"n[01-04,7]x[1-2],b9"],
    hostfile: [b"a slots=2 max_slots=4 # c\r\nb:2\nc\nc\nd[1-2] user=x port=22\n"],
    spec: [
        b"hosts: [a:2, {name: b, gpus: [0, 1]}]\nx-a: &e {A: 1}\nenv: {<<: *e}\n",
        b"lr: 1e-4\nseed: 1_000\ndata: [t=x]\nmpi_args: -x A=1\nworker_hosts: a:1,a:2\n",
        b"cluster: 1:2:1\ncommand: a 'b'\nresume_args: {--a: false}\n",
    ],
    frames: [wire.encode(Output(0, 1, b"xy")) + wire.encode(Output(0, 1, b"x"), text=True)],
    rendezvous: [b"PUT /TOKEN:1/s/0 HTTP/1.1\r\nContent-Length: 2\r\n\r\nxy"],
    manifest: [
        b'cwav_filename,wav_filesize,transcript\nshard-0,1,"a\nb"\nc.wav,2e3,d\n',
        b"tpath\tduration\nshard-0\t1,5\nb\t2\n",
        b'j{"audio": "shard-0", "duration": 1.5}\n{"duration": 2}\n',
        b"-shard-0\n\nb\n",
    ],
}
TARGETS = {target.__name__: target for target in SEEDS}


def run(name, data):
    with contextlib.suppress(LaunchError):
        TARGETS[name](data)


if __name__ == "__main__":
    name = sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[TARGETS[name]]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], lambda data: run(name, data))
        atheris.Fuzz()

"""Cutting manifests into shards."""

import csv
import gzip
import io
import json
import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hvdlaunch.errors import UsageError
from hvdlaunch.host.agent.sharding import write_shards
from hvdlaunch.shared import shards
from hvdlaunch.shared.manifests import rows as rows_module
from hvdlaunch.shared.protocol.questions import ManifestToShard, ShardFile, WriteShards


@given(st.integers(1, 200), st.integers(1, 20), st.booleans(), st.randoms(use_true_random=True))
def test_training_shards_are_equal_and_lose_nothing(rows, ranks, sized, rng):
    lanes = shards.deal_equally(rows, ranks, [rng.random() for _ in range(rows)] if sized else None)
    dealt = Counter(row for lane in lanes for row in lane)
    assert len(lanes) == ranks
    assert len({len(lane) for lane in lanes}) == 1
    assert set(dealt) == set(range(rows))
    assert dealt.total() - rows <= ranks - 1


@given(st.integers(0, 200), st.integers(1, 20))
def test_evaluation_shards_hold_each_row_once(rows, ranks):
    lanes = shards.deal_once(rows, ranks)
    assert sorted(row for lane in lanes for row in lane) == list(range(rows))
    assert max(map(len, lanes)) - min(map(len, lanes)) <= 1


@given(st.integers(2, 16), st.integers(50, 400), st.integers(0, 2**32))
@example(ranks=2, steps=50, seed=192)
def test_sizes_are_balanced_in_total_and_at_each_step(ranks, steps, seed):
    rng = random.Random(seed)
    sizes = [min(30, rng.lognormvariate(1.5, 0.7)) for _ in range(ranks * steps + seed % ranks)]
    lanes = shards.deal_equally(len(sizes), ranks, sizes)
    totals = [sum(sizes[row] for row in lane) for lane in lanes]
    assert max(totals) <= 1.01 * min(totals)
    waiting = sum(max(sizes[row] for row in step) for step in zip(*lanes, strict=True))
    assert waiting <= 1.15 * max(totals)


def test_a_sorted_manifest_stays_sorted():
    assert all(list(lane) == sorted(lane) for lane in shards.deal_equally(99, 3, range(99)))


@pytest.fixture
def cut(tmp_path):
    """Shard files on 3 ranks. Returns each file's shards, and leaves the reports in `reports`."""

    def cut(files, training=True, folder="data"):
        (tmp_path / folder).mkdir(exist_ok=True)
        manifests = []
        for name, content in files.items():
            path = tmp_path / folder / name
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            targets = [ShardFile(rank, f"{tmp_path}/out/{rank}/{name}") for rank in range(3)]
            manifests.append(ManifestToShard(name, str(path), training, targets))
        cut.reports = write_shards(WriteShards(3, manifests))
        found = [[Path(s.path).read_bytes().decode() for s in m.shards] for m in manifests]
        return found[0] if len(found) == 1 else found

    return cut


def table(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


HEADER = ["wav_filename", "wav_filesize", "transcript"]
ROWS = [[f"/clips/{n}.wav", str(1000 + n * 37 % 11), f"wörd {n}"] for n in range(7)]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


PLAIN = written([HEADER, *ROWS])


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + PLAIN.encode(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ";"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        "\n" + PLAIN.replace("\n", "\n\n") + ",,\n  \n",
        PLAIN.rstrip(),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        "Training set\n\n" + PLAIN,
        "Details,Values,\n" + PLAIN,
        "Training set,,\nExported today, by me\n,,\n" + PLAIN,
    ],
    ids=range(13),
)
def test_files_as_people_save_them_give_the_same_shards(cut, content):
    assert cut({"m.csv": content}) == cut({"m.csv": PLAIN})


@pytest.mark.parametrize(("name", "delimiter"), [("m.csv", ","), ("m.tsv", "\t")])
@pytest.mark.parametrize("in_memory", [True, False])
def test_headers_are_kept_and_quoted_newlines_survive(cut, monkeypatch, name, delimiter, in_memory):
    monkeypatch.setattr(rows_module, "_IN_MEMORY_BYTES", 1 << 20 if in_memory else 0)
    rows = [*ROWS, ["/a,b.wav", "5", 'two\n\nlines, "quoted"']]
    found = [
        table(text, delimiter)
        for text in cut({name: written([HEADER, *rows], delimiter=delimiter)})
    ]
    assert all(shard[0] == HEADER and len(shard) == 4 for shard in found)
    assert {tuple(row) for shard in found for row in shard[1:]} == set(map(tuple, rows))
    assert (cut.reports[name].repeated, cut.reports[name].balanced_by) == (1, "wav_filesize")


def test_bare_quotation_marks_in_a_tsv_join_no_rows(cut):
    rows = ['a.mp3\t"Come in, she said\n', "b.mp3\tplain\n", 'c.mp3\tand sit down"\n']
    assert cut({"m.tsv": "path\tsentence\n" + "".join(rows)}) == [
        "path\tsentence\n" + row for row in rows
    ]


def test_a_table_without_a_header_loses_no_row(cut):
    rows = [f"LJ{n}|Printing, in the only sense with which we are concerned|x\n" for n in range(3)]
    assert cut({"metadata.csv": "".join(rows)}) == rows


@pytest.mark.parametrize("folder", ["data", 'odd, "name"'])
def test_relative_paths_resolve_from_the_shard(cut, tmp_path, folder):
    (tmp_path / folder / "clips").mkdir(parents=True)
    names = [f"clips/{n}.wav" for n in ("a", "b", "c,d")]
    for name in names:
        (tmp_path / folder / name).touch()
    files = {
        "m.csv": written([["id", "audio", "text"], *(["x", name, "clips"] for name in names)]),
        "m.jsonl": "".join(json.dumps({"audio": name, "text": "é"}) + "\n" for name in names),
        "m2.txt": "\n".join(names),
    }
    for name, *found in zip(names, *cut(files, folder=folder), strict=True):
        whole = f"{tmp_path}/{folder}/{name}"
        assert table(found[0])[1] == ["x", whole, "clips"]
        assert json.loads(found[1]) == {"audio": whole, "text": "é"}
        assert found[2] == whole + "\n"


def test_json_lines_are_balanced_by_duration(cut):
    found = cut({"m.json": "".join(f'{{"duration": {n}}}\n\n' for n in (9, 1, 1, 8, 2, 3))})
    totals = [sum(json.loads(line)["duration"] for line in text.splitlines()) for text in found]
    assert sorted(totals) == [5, 9, 10]


def test_parallel_files_stay_aligned_across_blank_and_odd_lines(cut):
    source = "one\n\nthree\u2028still\n\nfive\rstill\nsix\n"
    target = "eins\r\nzwei\r\ndrei\r\n\r\nfünf\r\n\r\n"
    pairs = {
        pair
        for ours, theirs in zip(*cut({"t.en": source, "t.de": target}), strict=True)
        for pair in zip(ours.split("\n")[:-1], theirs.split("\n")[:-1], strict=True)
    }
    assert pairs == {
        *(("one", "eins"), ("", "zwei"), ("three\u2028still", "drei")),
        *(("five\rstill", "fünf"), ("six", "")),
    }


def test_a_translation_follows_its_audio_manifest(cut):
    for audio, text in zip(
        *cut({"m.csv": PLAIN, "de.txt": "\n".join(map(str, range(7)))}), strict=True
    ):
        assert [row[2].split()[1] for row in table(audio)[1:]] == text.split()


def test_evaluation_repeats_nothing(cut):
    assert cut({"m.txt": "a\nb\n"}, training=False) == ["a\n", "b\n", ""]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"m.csv": PLAIN + "/x.wav,big,y\n"}, "m.csv:9: `wav_filesize` is 'big'"),
        ({"m.csv": PLAIN + "/x.wav,nan,y\n"}, "m.csv:9: `wav_filesize` is 'nan'"),
        ({"m.csv": PLAIN + '/x.wav,1,"open\n' + PLAIN}, "m.csv:9: the row that starts here"),
        ({"m.csv": PLAIN.encode("cp1252")}, "m.csv:2: this line is not UTF-8"),
        ({"m.csv": gzip.compress(PLAIN.encode())}, "compressed with gzip"),
        ({"m.csv": written([HEADER])}, "has no rows"),
        ({"m.csv": PLAIN + "Total,7035,\n"}, "m.csv:9: this row is a total"),
        ({"m.txt": ""}, "has no rows"),
        ({"m.jsonl": '{"a": 1}\n{"a": \n'}, "m.jsonl:2: this line is not valid JSON"),
        ({"m.json": '[{"a": 1}]'}, "one JSON list"),
        ({"t.en": "a\nb\nc\n", "t.de": "a\nb\n"}, "cannot be parallel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_its_cause(cut, files, words):
    with pytest.raises(UsageError) as error:
        cut(files)
    assert words in error.value.message
    assert error.value.fix

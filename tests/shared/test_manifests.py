"""Cutting manifests into shards."""

import csv
import gzip
import io
import json
import random
import re
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvdlaunch.errors import UsageError
from hvdlaunch.shared import shards
from hvdlaunch.shared.manifests import rows as rows_module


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
        ({"m.csv.gz": gzip.compress(PLAIN.encode())[:-20]}, "ended before the end"),
        ({"m.parquet": b"PAR1\x15\x04\x15\n\n"}, "is a Parquet file"),
        ({"m.npy": b"\x93NUMPY\x01\x00v\x00{}\n"}, "is a NumPy array"),
        ({"m.bin": random.Random(0).randbytes(999).replace(b"\0", b"\n")}, "is not text"),
        ({"m.csv": "Training set\na.wav,1\nb.wav,2\n"}, "m.csv:1: it is unclear whether"),
        ({"text.txt": "a\nb\nc\n", "text.jsonl": "{}\n{}\n"}, "cannot be parallel"),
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


def test_a_gzipped_manifest_gives_gzipped_shards(cut):
    cut({"m.csv.gz": gzip.compress(PLAIN.encode("utf-16"))}, read=False)
    assert [gzip.decompress(path.read_bytes()).decode() for path in cut.paths[0]] == cut(
        {"m.csv": PLAIN}
    )


ROWS_OF = {
    "txt": lambda n: f"row {n}",
    "jsonl": lambda n: json.dumps({"row": n, "duration": 1 + n % 3}),
    "csv": lambda n: f'{n},"row\n{n}"',
    "tsv": lambda n: f"{n}.wav\t{n}",
}
TOPS = {"txt": "", "jsonl": "", "csv": "number,text\n", "tsv": "/clips\n"}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(ROWS_OF)), min_size=1, max_size=3, unique=True),
    st.integers(3, 9),
    st.data(),
)
def test_parallel_files_of_any_format_stay_aligned(cut, kinds, rows, data):
    """Some lines of the text are empty. The other files have blank lines as padding."""
    empty = data.draw(st.sets(st.integers(0, rows - 1), max_size=rows - 1))
    files = {"text": "".join("\n" if n in empty else f"text {n}\n" for n in range(rows))}
    for kind in kinds:
        gap = "\n" * data.draw(st.integers(1, 1 if kind == "txt" else 2))
        files[f"other-{kind}.{kind}"] = TOPS[kind] + "".join(
            ROWS_OF[kind](n) + gap for n in range(rows)
        )
    seen = []
    for text, *others in zip(*cut(files), strict=True):
        numbers = {
            tuple(dict.fromkeys(map(int, re.findall(r"(?<!n\": )\b\d", each)))) for each in others
        }
        (order,) = numbers
        assert list(dict.fromkeys(zip(order, text.split("\n"), strict=False))) == [
            (n, "" if n in empty else f"text {n}") for n in order
        ]
        seen += order
    assert set(seen) == set(range(rows))


def test_a_blank_line_in_json_lines_can_be_a_row(cut):
    found = cut({"a.jsonl": '{"n": 0}\n\n{"n": 2}\n', "b.txt": "0\n1\n2\n"})
    assert found == [['{"n": 0}\n', "\n", '{"n": 2}\n'], ["0\n", "1\n", "2\n"]]


def test_files_of_nearly_one_length_are_reported(cut):
    cut({"a.txt": "a\n" * 500, "b.jsonl": "{}\n" * 499, "c.txt": "c\n" * 9})
    assert [name for name, report in cut.reports.items() if report.warning] == ["b.jsonl"]
    assert "500 rows" in cut.reports["b.jsonl"].warning

"""The shards together are the file's rows, whether or not its first line is a header."""

import csv
import io
from collections import Counter

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.manifests.rows import Manifest

LONG = "So we waited for the second pot instead."


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.tsv", "Sit.\tAssis !\nWait.\tAttends !\nLook!\tRegarde !\n"),
        ("m.tsv", "座って。\tSit.\n待って。\tWait.\n見て！\tLook!\n"),  # noqa: RUF001
        ("m.tsv", '"Sit, he said.\tAssis !\nWait.\tAttends !\nLook!\tRegarde !\n'),
        ("m.csv", "v0.mp4,cat\nv1.mp4,dog\nv2.mp4,owl\n"),
        ("m.csv", f"take-01|Hi|Hi\ntake-02|{LONG}|{LONG}\ntake-03|{LONG}|{LONG}\n"),
        ("m.csv", f"pause| | \ntake-02|{LONG}|{LONG}\ntake-03|{LONG}|{LONG}\n"),
        ("m.csv", "a.wav,NA,NA\nb.wav,1,2\nc.wav,3,4\n"),
        ("m.csv", "a.wav\nb.wav,1\nc.wav,3\n"),
        ("m.csv", "good,pos\nbad,neg\nfine,pos\n"),
        ("m.csv", "0,1\n1,0\n1,1\n"),
        ("m.csv", "x1,2\nodd,one\nx3,4\n"),
        ("m.txt", "text\nlabel\npath\n"),
    ],
)
def test_a_first_row_that_fits_its_columns_is_data(cut, name, text):
    assert cut({name: text}) == text.splitlines(keepends=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "файл,текст\na.wav,один\nb.wav,два\nc.wav,три\n"),
        ("m.csv", "名前,2019,2020\na1,3.5,4\nb2,1.5,7\nc3,2.5,1\n"),
        ("m.csv", "0,1,2\na.wav,1,yes\nb.wav,2,no\nc.wav,0,no\n"),
        ("m.csv", ",text\n0,one\n1,two\n2,three\n"),
        ("m.csv", "Datei\na.flac\nb.flac\nc.flac\n"),
        ("m.csv", "clip,What did you hear in this recording?\na.ogg,x\nb.ogg,y\nc.ogg,z\n"),
        ("m.csv", "id,score\nx,unknown\ny,2\nz,3\n"),
        ("m.tsv", "source\ttarget\nSit.\tAssis !\nWait.\tAttends !\nLook!\tRegarde !\n"),
        ("m.txt", "path|speaker\na.wav|1\nb.wav|2\nc.wav|1\n"),
        ("m.tsv", "\na.wav\t1600\nb.wav\t3200\nc.wav\t800\n"),
        ("m.tsv", "/data/clips\n1/a.flac\t1600\n2/b.flac\t3200\n3/c.flac\t800\n"),
    ],
)
def test_a_header_or_a_root_line_begins_every_shard(cut, name, text):
    top, *rows = text.splitlines(keepends=True)
    assert cut({name: text}) == [top + row for row in rows]


def test_the_evidence_comes_from_the_whole_file(cut):
    rows = ["calm,low\n", *(f"{a},{a}er\n" for a in ["sad", "glad"] * 300), *["calm,low\n"] * 3]
    cut({"m.csv": "".join(rows) + "calm,glader\nsad,low\n"})
    assert cut.reports["m.csv"].header == ()


def test_a_doubt_is_settled_by_the_user(cut):
    text = "animal,colour\ncat,black\ndog,brown\nowl,grey\n"
    with pytest.raises(UsageError, match="m.csv:1: it is unclear") as error:  # noqa: RUF043
        cut({"m.csv": text})
    assert ",header=yes or ,header=no" in error.value.fix
    assert cut({"m.csv": text}, ranks=1) == [text]
    assert cut({"m.csv": text}, header=False)[0] == "animal,colour\nowl,grey\n"
    assert cut({"m.csv": text}, header=True)[1] == "animal,colour\ndog,brown\n"
    shard = Manifest(str(cut.paths[0][1]))
    shard.close()
    assert shard.layout.header == ("animal", "colour")


WORDS = st.sampled_from(["cat", "Hund", "猫", "кот", "قطة", "ñu", "a b"])
COLUMNS = [
    st.integers(-9, 3000).map(str),
    st.floats(0, 99).map("{:.2f}".format),
    st.integers(0, 999).map("clips/{}.wav".format),
    st.integers(0, 999).map("utt-{:03}".format),
    WORDS,
    st.lists(WORDS, min_size=1, max_size=6).map(lambda words: " ".join(words) + "."),
    st.lists(WORDS, min_size=4, max_size=6).map(lambda words: '"{}", {}\n{} {}'.format(*words)),
]
NAMES = [
    lambda width: ["path", "text", "label", "speaker"][:width],
    lambda width: ["файл", "текст", "метка", "кто"][:width],
    lambda width: ["音声", "文", "種類", "話者"][:width],
    lambda width: [str(n) for n in range(width)],
    lambda width: ["Name", "2019", "2020", "2021"][:width],
]


@settings(max_examples=200)
@given(st.data(), st.sampled_from(",\t;"), st.integers(2, 4))
def test_the_shards_hold_exactly_the_rows(cut, data, delimiter, ranks):
    kinds = data.draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=4))
    cells = [kinds[0], *(st.one_of(kind, kind, st.just("")) for kind in kinds[1:])]
    rows = data.draw(st.lists(st.tuples(*cells), min_size=1, max_size=12, unique=True))
    header = data.draw(st.sampled_from([None, None, *NAMES]))
    header = [tuple(header(len(kinds)))] if header else []
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(header + rows)
    files = {"m.tsv" if delimiter == "\t" else "m.csv": text.getvalue()}
    try:
        shards = cut(files, ranks=ranks)
    except UsageError as error:
        assert "header=yes" in error.fix  # noqa: PT017
        event("asked")
        shards = cut(files, ranks=ranks, header=bool(header))
    (report,) = cut.reports.values()
    tables = [
        list(map(tuple, csv.reader(io.StringIO(each, newline=""), delimiter=delimiter)))
        for each in shards
    ]
    # A name that is a number, above numbers or alone, cannot be told from one of them.
    if header and not report.header and any(map(str.isdigit, header[0])):
        event("numbers above numbers")
        header, rows = [], header + rows
    assert all(table[: len(header)] == header for table in tables)
    dealt = Counter(row for table in tables for row in table[len(header) :])
    assert set(dealt) == set(rows)
    assert dealt.total() == len(rows) + report.repeated < len(rows) + ranks

"""From a shard, each corpus's own way of finding its files still leads to them."""

import gzip
import json
import os
import struct
from glob import glob

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdlaunch.errors import UsageError
from hvdlaunch.shared import shards
from hvdlaunch.shared.manifests.records import _masked_crc32c

join, dirname = os.path.join, os.path.dirname
# The top of the file, a row, where the row's clip is, and how a trainer gets there.
LAYOUTS = {
    "common-voice/train.tsv": (
        "client_id\tpath\tsentence\tup_votes\tage\n",
        'f3a{0}\tcv_{0}.mp3\t"Sentence {0}.\t2\t',
        "clips/cv_{}.mp3",
        lambda m, row: dirname(m) + "/clips/" + row.split("\t")[1],
    ),
    "librispeech/librivox-train.csv": (
        "wav_filename,wav_filesize,transcript\n",
        "train-wav/19-{0}.wav,4{0},chapter one",
        "train-wav/19-{}.wav",
        lambda m, row: join(dirname(m), row.split(",")[0]),
    ),
    "concatenated/train.csv": (
        "",
        "wav/{0}.wav,yes",
        "wav/{}.wav",
        lambda m, row: f"{dirname(m)}/{row.split(',')[0]}",
    ),
    "ljspeech/metadata.csv": (
        "",
        'LJ001-000{0}|in being "modern", {0}.|in being "modern", one.',
        "wavs/LJ001-000{}.wav",
        lambda m, row: f"{dirname(m)}/wavs/{row.split('|')[0]}.wav",
    ),
    "nemo/train.json": (
        "",
        '{{"audio_filepath": "../audio/{0}.wav", "duration": 1.{0}, "text": "é"}}',
        "../audio/{}.wav",
        lambda m, row: join(dirname(m), json.loads(row)["audio_filepath"]),
    ),
    "kaldi/wav.scp": (
        "",
        "utt{0} ../wav/{0}.wav",
        "../wav/{}.wav",
        lambda m, row: join(dirname(m), row.split()[1]),
    ),
    "fairseq/train.tsv": (
        "audio\n",
        "1/{0}.flac\t1600{0}",
        "audio/1/{}.flac",
        lambda m, row: join(dirname(m), "audio", row.split("\t")[0]),
    ),
    "caffe/list.txt": ("", "{0}.jpg 3", "{}.jpg", lambda m, r: join(dirname(m), r.split()[0])),
    "ids/ids.txt": ("", "take{0}", "take{}.wav", lambda m, r: f"{dirname(m)}/{r}.wav"),
    "annotations/train.csv": (
        "file,label\n",
        "{0}.png,cat",
        "../images/{}.png",
        lambda m, row: join(dirname(dirname(m)), "images", row.split(",")[0]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_paths_lead_to_the_files(cut, tmp_path, name):
    top, row, clip, find = LAYOUTS[name]
    for number in range(6):
        path = os.path.normpath(tmp_path / "data" / dirname(name) / clip.format(number))
        os.makedirs(dirname(path), exist_ok=True)
        with open(path, "w") as file:
            file.write(str(number))
    texts = cut({name: top + "".join(row.format(number) + "\n" for number in range(6))})
    found = []
    for text, shard in zip(texts, cut.paths[0], strict=True):
        assert text.startswith(top)
        for line in text[len(top) :].splitlines():
            with open(find(str(shard), line)) as file:
                found.append(int(file.read()))
    assert sorted(found) == list(range(6))


def test_a_file_beside_the_shard_is_its_parallel_shard_or_absent(cut, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.wrd").write_text("the whole set's words\n" * 3)
    cut({"train.tsv": "/clips\na.wav\t1\nb.wav\t2\nc.wav\t3\n", "train.ltr": "A\nB\nC\n"})
    assert [path.with_suffix(".ltr").read_text() for path in cut.paths[0]] == ["A\n", "B\n", "C\n"]
    assert not any(path.with_suffix(".wrd").exists() for path in cut.paths[0])


def test_rewriting_can_be_turned_off_and_spares_what_is_no_path(cut, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a.wav", "b.wav"):
        (tmp_path / "data" / name).touch()
    rows = ["a.wav,1\n", "b.wav,2\n", "NA,3\n"]
    assert cut({"m.csv": "".join(rows)})[1:] == [f"{tmp_path}/data/b.wav,2\n", "NA,3\n"]
    assert cut({"m.csv": "".join(rows)}, rewrite_paths=False) == rows
    assert cut.paths[0][1].with_name("b.wav").exists()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("clip-9.wav,9", "{}/clip-9.wav,9"),
        ('"clip-9.wav",9', "{}/clip-9.wav,9"),
        ("/clip-9.wav,9", "/clip-9.wav,9"),
        ("s3://clip-9.wav,9", "s3://clip-9.wav,9"),
        ("null,9", "null,9"),
        (",9", ",9"),
    ],
)
def test_a_row_among_plain_paths_is_rewritten_as_it_would_be_alone(cut, tmp_path, row, expected):
    folder = tmp_path / "data"
    folder.mkdir()
    for n in range(10):
        (folder / f"clip-{n}.wav").touch()
    plain = [f"clip-{n}.wav,{n}" for n in range(9)]
    (shard,) = cut({"m.csv": "\n".join([*plain, row]) + "\n"}, ranks=1)
    assert shard.splitlines() == [*(f"{folder}/{each}" for each in plain), expected.format(folder)]


def tfrecord(count):
    length = struct.pack("<Q", 3)
    return (length + struct.pack("<I", _masked_crc32c(length)) + b"a\nb" + b"crc!") * count


@pytest.mark.parametrize("given", ["records", "records/", "records/p-*.tfrecord", "rec*/p-?.*"])
def test_tfrecord_files_are_dealt_by_their_records(cut, tmp_path, given):
    folder = tmp_path / "data/records"
    folder.mkdir(parents=True)
    (folder / "info.json").write_text("{}")
    counts = [8, 7, 6, 5, 4]
    for count in counts:
        pack = gzip.compress if count == 6 else bytes
        (folder / f"p-{count}.tfrecord").write_bytes(pack(tfrecord(count)))
    cut({given: None}, read=False, ranks=5)
    cut({given: None}, read=False, ranks=2)
    found = [glob(str(path) + "/*" * path.is_dir()) for path in cut.paths[0]]
    assert sorted(sorted(int(each[-10]) for each in own) for own in found) == [[4, 5, 6], [7, 8]]
    report = cut.reports[given]
    assert (report.rows, report.least, report.most) == (30, 15, 15)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.tfrecord": tfrecord(5)}, "1 TFRecord file with records, which is too few for 3"),
        ({"a.tfrecord": tfrecord(5)[:-3]}, "a.tfrecord is cut short"),
        ({"a.tfrecord": b"text that is long enough"}, "a.tfrecord is damaged"),
        ({"a.wav": b"RIFF"}, "has no TFRecord file among its 1"),
    ],
)
def test_folders_that_cannot_be_dealt(cut, tmp_path, files, words):
    (tmp_path / "data/set").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "data/set" / name).write_bytes(content)
    with pytest.raises(UsageError, match=words):
        cut({"set": None})


@given(st.lists(st.integers(0, 50), max_size=30), st.integers(1, 6))
def test_every_file_goes_to_one_rank(sizes, ranks):
    lanes = shards.deal_whole(sizes, ranks)
    assert sorted(index for lane in lanes for index in lane) == list(range(len(sizes)))
    totals = [sum(sizes[index] for index in lane) for lane in lanes]
    assert max(totals) - min(totals) <= max(sizes, default=0)


def test_the_plan_and_the_run_show_what_was_decided(local):
    local.write("d/a.wav", "")
    local.write("d/m.csv", "ファイル,duration\n" + "a.wav,2\n" * 4)
    local.write("pets.csv", "cat,black\ndog,brown\n")
    data = ["-np", "2", "--data", "t=d/m.csv", "--eval-data", "p=pets.csv,header=no"]
    said = "d/m.csv: 4 rows, 2 for each rank, balanced by duration; header: ファイル, duration; "
    said += "paths made absolute in column ファイル\n"
    assert said in local.run("plan", *data, "cat", "{data.t}").out
    done = local.run("train", *data, "cat", "{data.t}", "{data.p}")
    assert said in done.err
    assert "pets.csv: 2 rows, each on exactly one rank; no header" in done.err
    local.write("hvdlaunch.yaml", "data: {t: {path: d/m.csv, rewrite_paths: no}, p: pets.csv}")
    assert "header=yes" in local.run("plan", "-np", "2", "true").err
    plan = json.loads(local.run("plan", "--json", "--offline", "-H", "a:1", "true").out)
    assert (plan["data"]["t"]["header"], plan["data"]["t"]["paths"]) == (
        ["ファイル", "duration"],
        [],
    )


def test_tensorflow_reads_its_files_and_an_imbalance_is_reported(local, horovod):
    script = """import glob, sys, tensorflow as tf
for part, count in enumerate([9, 4, 2] if len(sys.argv) < 2 else []):
    with tf.io.TFRecordWriter(f"part-{part}", "GZIP") as writer:
        for number in range(count):
            writer.write(b"%d" % number)
if sys.argv[1:]:
    print(len(list(tf.data.TFRecordDataset(glob.glob(sys.argv[1]), "GZIP"))))
"""
    local.write("records.py", script)
    local.run("train", "records.py")
    done = local.run("train", "-np", "2", "--data", "t=part-*", "records.py", "{data.t}")
    assert sorted(done.lines()) == ["6", "9"]
    assert "the ranks get 6 to 9 records" in done.err

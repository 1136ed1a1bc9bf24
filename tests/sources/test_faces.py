"""insightface's MXNet files, whose header and identities are no samples."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.cli.main import main
from tests.files import write_mxnet
from tests.promises import read

NAMES = ["label", "data"]


def record(key, label, image=b""):
    if np.ndim(label):
        return struct.pack("<IfQQ", len(label), 0, key, 0) + np.float32(label).tobytes() + image
    return struct.pack("<IfQQ", 0, label, key, 0) + image


def write_faces(folder, count, header="middle", index=True, is_pair=False, first=1):
    """Each identity has two images. Returns the rows."""
    folder.mkdir(exist_ok=True)
    labels = [[n // 2, 1] if is_pair else n // 2 for n in range(count)]
    data = [b"%08d" % n for n in range(count)]  # With one label, as long as an identity's record.
    images = [record(first + n, labels[n], data[n]) for n in range(count)]
    end = first + count
    people = [record(end + n // 2, [first + n, first + n + 2]) for n in range(0, count, 2)]
    head = [record(0, [end, end + len(people)])]
    orders = {
        "first": head + images + people,
        "middle": images + head + people,
        "last": images + people + head,
        "alone": head + images,
    }
    write_mxnet(folder / "train.rec", orders[header], index)
    (folder / "property").write_text(f"{len(people)},112,112\n")
    return {"label": labels, "data": data}


@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("header", ["first", "middle", "last", "alone"])
def test_only_the_images_are_rows(header, index, is_pair, tmp_path, monkeypatch):
    # Some chunks are then all images, some have none, and some have both.
    monkeypatch.setattr("raydata_feed.formats.files.RANGE_BYTES", 1000)
    rows = write_faces(tmp_path, 150, header, index, is_pair)
    feed = rf.read_recordio(tmp_path, names=NAMES)
    assert read(feed) == rows and feed.num_rows == (150 if index else None)
    assert feed.schema["label"] == rf.dense("float32", 2 if is_pair else ())
    assert rf.index_recordio(tmp_path, names=NAMES).num_rows == 150
    indexed = rf.read_recordio(tmp_path)
    assert read(indexed) == rows and indexed.num_rows == 150
    assert rf.verify_recordio(tmp_path).problems == []


def test_they_shuffle_and_convert_and_plain_bytes_keep_every_record(tmp_path):
    rows = write_faces(folder := tmp_path / "faces", 20)
    feed = rf.read_recordio(folder, names=NAMES)
    assert sorted(read(feed.shuffle())["data"]) == rows["data"]
    flags = ["--names", "label,data", "--schema", "label=int64"]
    assert main(["convert", str(folder), str(tmp_path / "out"), *flags]) == 0
    assert read(rf.read_recordio(tmp_path / "out")) == rows
    every = list(recordio.read_records(folder / "train.rec"))
    assert len(every) == 31 and read(rf.read_recordio(folder, names="data"))["data"] == every


def test_a_header_whose_numbers_were_rounded(tmp_path):
    """Glint360K has 17,091,657 images, and float32 holds only even numbers there."""
    rows = write_faces(tmp_path, 22, first=17_091_635)
    assert read(rf.read_recordio(tmp_path, names=NAMES)) == rows


@pytest.mark.parametrize(
    "records",
    [
        [record(0, [3, 5], b"a"), record(1, [1, 3], b"b")],
        [record(0, [3, 4]), record(1, [1, 3])],
        [record(0, [1, 2], b"a"), record(1, [3, 4])],
        [record(0, [7, 9]), record(1, [3, 4], b"a")],
    ],
)
def test_other_files_with_two_labels_keep_every_record(records, tmp_path):
    path = write_mxnet(tmp_path / "a.rec", records)
    assert len(read(rf.read_recordio(path, names=NAMES))["data"]) == 2


def test_a_manifest_that_counts_every_record(tmp_path):
    """Release 0.1 wrote it."""
    rows = write_faces(tmp_path, 6, is_pair=True)
    shutil.copy(Path(__file__).with_name("faces_manifest_v1.json"), tmp_path / "manifest.json")
    feed = rf.read_recordio(tmp_path)
    assert read(feed) == rows and feed.num_rows == 6
    assert rf.verify_recordio(tmp_path).problems == []

"""The field type of images of any size, in batches and files, and `convert --max-side`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.cli.main import main
from raydata_feed.columns.arrow_layouts import VENDOR
from tests.files import flip, write_tar
from tests.image.pictures import encoded, noise, write_folder

IMAGES = [noise(1 + n % 5, 7 - n % 4, n) for n in range(9)]


def pixels_of(images):
    return rf.from_arrays({"data": images}, schema={"data": rf.pixels()})


def images_in(feed, framework="numpy", name="data"):
    with feed.batch(4).loader(0, framework=framework) as loader:
        return [None if x is None else x.tolist() for batch in loader for x in batch[name]]


def test_images_survive_every_path(tmp_path):
    feed, expected = pixels_of(IMAGES), [image.tolist() for image in IMAGES]
    feed.write_recordio(tmp_path / "shards", num_workers=0, rows_per_shard=2)
    feed.write_parquet(tmp_path / "a.parquet", num_workers=0)
    stored = rf.read_recordio(tmp_path / "shards")
    for each in (
        stored,
        rf.read_parquet(tmp_path / "a.parquet"),
        stored.map(dict).filter(bool).cache(),
        stored.map_batches(dict, schema={"data": rf.pixels()}),
        rf.from_arrays({"data": list(map(encoded, IMAGES))}).map(rf.image.decode("data")),
    ):
        assert each.schema == {"data": rf.pixels()}
        assert images_in(each) == expected
    assert images_in(stored, "torch") == expected
    batch = stored.shuffle().batch(9).batch_at(0)
    assert [x.tolist() for x in batch["data"]] == [expected[n] for n in batch.row_ids]
    batch["data"][0][:] = 0
    weights = [b.global_weight for b in stored.batch(weight="data", budget=40).loader(0)]
    assert max(weights) <= 40 and sum(weights) == sum(image.size // 3 for image in IMAGES)


def test_shards_of_this_release_open():
    stored = rf.read_recordio(Path(__file__).parent / "shards")
    expected = [np.arange(6 * n).reshape(n, 2, 3).tolist() for n in (1, 2)]
    assert stored.schema == {"data": rf.pixels()} and images_in(stored) == expected


def test_a_null_image_is_stored(tmp_path):
    pixels_of([IMAGES[0], None, IMAGES[1]]).write_recordio(tmp_path, num_workers=0)
    present = rf.read_recordio(tmp_path).filter(lambda row: row["data"] is not None)
    assert images_in(present) == [image.tolist() for image in IMAGES[:2]]


def test_the_type_holds_though_the_first_images_have_one_size():
    files = [encoded(noise(4, 4))] * 40 + [encoded(noise(4, 8))]
    source, mirror = rf.from_arrays({"data": files, "other": files}), rf.image.random_flip("data")
    decoded = source.map(rf.image.decode("data"))
    for feed in (
        decoded.map(lambda row: {**row, "label": 1}),
        decoded.map(rf.image.decode("other")).filter(bool).random_map(mirror),
        source.map(rf.image.resize("data", 4)),
        source.random_map(mirror),
    ):
        assert feed.schema["data"] == rf.pixels()
        assert feed.batch(41).batch_at(0)["data"][-1].shape == (4, 8, 3)
    cropped = decoded.map(rf.image.center_crop("data", 4)).random_map(mirror)
    assert cropped.schema["data"] == rf.dense("uint8", (4, 4, 3))


def test_images_of_one_size_and_dense_arrays_are_cast_both_ways(tmp_path):
    same, dense = np.stack([noise(2, 4, n) for n in range(3)]), rf.dense("uint8", (2, 4, 3))
    pixels_of(same).write_recordio(tmp_path / "same", num_workers=0)
    stored = rf.read_recordio(tmp_path / "same", schema={"data": dense})
    assert np.array_equal(stored.batch(3).batch_at(0)["data"], same)
    pixels_of([*same, noise(4, 2)]).write_recordio(tmp_path / "mixed", num_workers=0)
    with pytest.raises(rf.SchemaError, match="row 3"):
        rf.read_recordio(tmp_path / "mixed", schema={"data": dense}).batch(4).batch_at(0)


def test_what_is_no_image_is_refused():
    for value in (b"jpeg", noise(2, 2) / 255, noise(2, 2)[..., 0], noise(0, 2)):
        with pytest.raises(rf.SchemaError, match=r"row 1 .*holds uint8 of shape"):
            pixels_of([IMAGES[0], value])
    parts = pa.struct({"size": pa.list_(pa.int32(), 2), "rgb": pa.large_binary()})
    for size, message in (([2, 2], "3 bytes, where its size needs 12"), ([-1, -1], "size")):
        rows = pa.array([{"size": size, "rgb": b"rgb"}], parts)
        column = pa.ExtensionArray.from_storage(pa.opaque(parts, "pixels", VENDOR), rows)
        with pytest.raises(rf.SchemaError, match=message):
            rf.from_arrays({"data": column}).batch(1).batch_at(0)


def test_pixels_are_compressed_only_on_request_and_always_checked(tmp_path):
    black = np.zeros((4, 100, 100, 3), np.uint8)
    plain = pixels_of(black).write_recordio(tmp_path / "a", num_workers=0)
    asked = pixels_of(black).write_recordio(tmp_path / "b", num_workers=0, compressor="snappy")
    dense = rf.from_arrays({"data": black}).write_recordio(tmp_path / "c", num_workers=0)
    assert plain.nbytes > black.nbytes > 10 * max(asked.nbytes, dense.nbytes)
    flip(Path(plain.shards[0]), 50_000)
    with pytest.raises(rf.DataError, match="checksum"):
        images_in(rf.read_recordio(tmp_path / "a"))


def test_convert_stores_shrunk_pixels(tmp_path, monkeypatch, capsys):
    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return capsys.readouterr()[bool(status)]

    monkeypatch.chdir(tmp_path)
    write_folder(Path("in"), [noise(30, 40), noise(40, 10), noise(3, 5), noise(9, 9)])
    run("convert in a --label --max-side 8")
    decoded = rf.read_files("in").map(rf.image.decode("data", max_side=8))
    assert images_in(rf.read_recordio("a")) == images_in(decoded)
    run("convert a b --max-side 4")
    facts = json.loads(run("inspect b --json"))
    assert facts["schema"] == {"path": "text", "data": "pixels", "label": "int64"}
    assert facts["first_rows"][1]["data"] == "pixels of shape (4, 1, 3)"

    assert "raise --max-pixels" in run("convert in c --max-side 8 --max-pixels 500", 1)
    assert "--max-side must be at least 1" in run("convert in c --max-side 0", 2)
    assert "only with --max-side" in run("convert in c --image data", 2)
    Path("in/b/003.png").write_bytes(b"no image")
    assert "003.png" in run("convert in c --max-side 8", 1)
    assert "skipped 1 " in run("convert in c --max-side 8 --on-error skip --shuffle 0")
    assert rf.read_recordio("c").num_rows == 3

    write_tar("a.tar", [("1.png", encoded(noise(4, 4))), ("1.bin", b"other")])
    assert "name it with --image" in run("convert a.tar d --max-side 2", 2)
    run("convert a.tar d --max-side 2 --image png")
    assert np.shape(images_in(rf.read_recordio("d"), name="png")) == (1, 2, 2, 3)

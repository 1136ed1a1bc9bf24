import json
import os
import shutil

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.formats import files, manifest
from tests.files import GOLDEN, MXNET_MAGIC, flip, image_record, write_fluid, write_mxnet
from tests.promises import check_promises, numbers, read


@pytest.fixture
def shards(tmp_path):
    feed = rf.from_arrays({"n": np.arange(30), "text": list("abc") * 10})
    return feed.write_recordio(tmp_path / "set", num_workers=0, rows_per_shard=10).shards


def test_one_large_shard_has_many_chunks(tmp_path):
    feed = rf.from_arrays({"x": np.arange(2**20).reshape(-1, 64)})
    assert len(feed.write_recordio(tmp_path, num_workers=0).shards) == 1
    source = rf.read_recordio(tmp_path)._recipe.source
    assert len(source.chunks.nbytes) == 9
    assert source.read(5).columns["x"][0, 0] == 64 * source.chunks.first_ids[5]
    flip(source.files[0].path, source.files[0].size - 1)
    last = source.files[0].size - source._parts[0].chunks[-1, 1]
    with pytest.raises(rf.DataError, match=f"at offset {last}: .*checksum"):
        read(rf.read_recordio(tmp_path).shuffle())


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_disk_is_told_of_a_loads_later_chunks(is_refused, shards, tmp_path, monkeypatch):
    told = []

    def advise(descriptor, offset, size, advice):
        told.append((os.fstat(descriptor).st_ino, offset, size, advice))
        if is_refused:
            raise OSError("not on this file system")

    monkeypatch.setattr(os, "posix_fadvise", advise, raising=False)
    monkeypatch.setattr(os, "POSIX_FADV_WILLNEED", 3, raising=False)
    feed = rf.read_recordio(tmp_path / "set")
    assert read(feed)["n"] == list(range(30))
    assert told == [(file.st_ino, 0, file.st_size, 3) for file in map(os.stat, shards[1:])]


def test_paths_may_name_data_sets_or_some_of_their_shards(shards, tmp_path):
    rf.from_arrays({"text": ["z"], "n": np.int8([30])}).write_recordio(
        tmp_path / "two", num_workers=0
    )
    with pytest.raises(rf.SchemaError, match=r"'n' is .*int64.*/set but .*int8.*/two"):
        rf.read_recordio(tmp_path)
    for paths in (tmp_path, tmp_path / "*", [tmp_path / "set", tmp_path / "two/manifest.json"]):
        assert read(rf.read_recordio(paths, schema={"n": "int16"}))["n"] == list(range(31))
    assert read(rf.read_recordio(shards[1:], "n")) == {"n": list(range(10, 30))}
    numbers(2).write_recordio(tmp_path / "set" / "inner", num_workers=0)
    assert rf.read_recordio(tmp_path / "set").num_rows == 30
    with pytest.raises(rf.ArgumentError, match="columns="):
        rf.read_recordio(tmp_path / "set", names=["a", "b"])
    with pytest.raises(rf.SchemaError, match="did you mean 'text'"):
        rf.read_recordio(tmp_path / "set", "txt")


def swap(first, second):
    os.rename(first, f"{first}~"), os.rename(second, first), os.rename(f"{first}~", second)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda s: flip(s[1], 60), "part-00001.* at offset 0: .*checksum"),
        (lambda s: flip(s[1], 4, 1), "part-00001.* at offset 0: .*3 records"),
        (lambda s: os.truncate(s[1], 50), "part-00001.* ends at offset 50"),
        (lambda s: os.truncate(s[1], 0), "part-00001.* ends at offset 0"),
        (lambda s: os.remove(s[1]), "part-00001.* is missing"),
        (lambda s: swap(s[1], s[2]), "part-00001.*swapped"),
    ],
)
def test_damage_names_the_file_and_the_offset(harm, message, shards, tmp_path):
    harm(shards)
    with pytest.raises(rf.DataError, match=message):
        read(rf.read_recordio(tmp_path / "set"))
    verified = rf.verify_recordio(tmp_path / "set")
    assert "part-00001" in verified.problems[0]
    assert verified.files + len(verified.problems) == 3


def test_no_way_of_naming_a_data_set_hides_a_missing_shard_or_doubles_one(shards, tmp_path):
    folder = tmp_path / "set"
    assert rf.read_recordio(sorted(folder.iterdir())).num_rows == 30
    assert rf.read_recordio([folder, folder]).num_rows == 60
    os.remove(shards[1])
    with pytest.raises(rf.DataError, match=r"part-00001.* is missing"):
        rf.read_recordio(folder / "*.recordio")
    assert rf.read_recordio(folder / "part-0000[02]*").num_rows == 20
    os.remove(folder / "manifest.json")
    with pytest.raises(rf.DataError, match=r"manifest\.json is missing"):
        rf.read_recordio(folder)
    with pytest.warns(rf.FeedWarning, match=r"manifest\.json is missing"):
        assert len(read(rf.read_recordio(folder, names=["n", "text"]))["n"]) == 20
    assert len(rf.verify_recordio(folder).problems) == 2


def test_an_unfinished_data_set_is_not_passed_over(shards, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / manifest.unfinished_name("0" * 12)).touch()
    with pytest.raises(rf.DataError, match="other belongs to a job that has not finished"):
        rf.read_recordio(tmp_path / "*")


def test_damage_after_the_feed_was_built_reaches_the_consumer(shards, tmp_path):
    feed = rf.read_recordio(tmp_path / "set").batch(4)
    swap(shards[1], shards[2])
    with pytest.raises(rf.DataError, match="part-00001"), feed.loader(1) as loader:
        list(loader)
    os.remove(shards[0])
    with pytest.raises(FileNotFoundError, match="part-00000"):
        feed.batch_at(0)


def edited(folder, change, seal=True):
    document = json.loads((folder / "manifest.json").read_text())
    checksum = {"checksum": document.pop("checksum")}
    change(document)
    text = manifest.sealed(document) if seal else json.dumps(document | checksum).encode()
    (folder / "manifest.json").write_bytes(text)
    return folder


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{}/x", "..\\x", "s3://b/x", "C:x", ""])
def test_a_manifest_cannot_point_outside_its_folder(name, shards, tmp_path):
    shutil.copy(shards[0], tmp_path / "x")
    edited(tmp_path / "set", lambda m: m["shards"][0].update(name=name.format(tmp_path)))
    with pytest.raises(rf.DataError, match=r"manifest\.json .*inside the manifest's folder"):
        rf.read_recordio(tmp_path / "set")


def test_a_manifest_may_be_laid_out_anew_but_not_changed(shards, tmp_path):
    folder = tmp_path / "set"
    assert rf.read_recordio(edited(folder, id, seal=False)).num_rows == 30
    with pytest.raises(rf.DataError, match=r"manifest\.json is damaged: its checksum"):
        rf.read_recordio(edited(folder, lambda m: m["fields"][0].update(name="m"), seal=False))
    with pytest.raises(rf.DataError, match=r"'sparse'.*upgrade"):
        rf.read_recordio(edited(folder, lambda m: m["fields"][0].update(type="sparse")))
    for paths in (edited(folder, lambda m: m.update(version=3, shards=None)), shards[0]):
        with pytest.raises(rf.DataError, match=r"manifest\.json has format version 3.*upgrade"):
            rf.read_recordio(paths)


def paddle_batches(path, batches=6, **options):
    def record(first):
        labels = np.arange(first, first + 3).reshape(3, 1)
        words = (np.arange(4).reshape(4, 1), [[0, 1, 1, 4]])
        text = (np.frombuffer("aéb".encode(), "u1"), [[0, 1, 3, 4]])
        return recordio.encode_tensors([(np.ones((3, 4), "f4"), []), (labels, []), words, text])

    return write_fluid(path, map(record, range(0, 3 * batches, 3)), **options)


NAMES = ["image", "label", "words", "text"]


def test_tensor_records_become_rows(tmp_path):
    path = paddle_batches(tmp_path / "a", max_num_records=2)
    feed = rf.read_recordio(path, names=NAMES)
    assert list(feed.schema.values()) == [
        rf.dense("float32", 4),
        rf.dense("int64", 1),
        rf.sequence(rf.dense("int64", 1)),
        rf.sequence("uint8"),
    ]
    check_promises(feed.shuffle().batch(5), rows=18)
    kinds = [rf.dense("float16", (2, 2)), "int8", rf.sequence("int32"), rf.text()]
    assert read(rf.read_recordio(path, schema=dict(zip(NAMES, kinds, strict=True)))) == {
        "image": [[[1, 1], [1, 1]]] * 18,
        "label": list(range(18)),
        "words": [[0], [], [1, 2, 3]] * 6,
        "text": ["a", "é", "b"] * 6,
    }


def test_golden_tensor_files_become_rows():
    values = np.load(GOLDEN / "paddle" / "lod_snappy.npz")
    path, names = GOLDEN / "paddle" / "lod_snappy.recordio", ["a", "b", "c"]
    rows = read(rf.read_recordio(path, "c", names=names))["c"]
    expected = np.concatenate([values[f"r{record}_t2"] for record in range(3)])
    np.testing.assert_array_equal([v for row in rows for part in row for v in part], expected)
    with pytest.raises(rf.SchemaError, match=r"differ in their number of rows.*columns="):
        read(rf.read_recordio(path, names=names))


def test_batches_padded_to_different_lengths_can_be_declared_a_sequence(tmp_path):
    path = write_fluid(
        tmp_path / "a", [recordio.encode_tensors([(np.ones((1, n), "i4"), [])]) for n in (2, 3)]
    )
    with pytest.raises(
        rf.SchemaError, match=r'row 1 of the chunk at offset 0.*rf.sequence\("int32"\)'
    ):
        read(rf.read_recordio(path, names="ids"))
    assert read(rf.read_recordio(path, schema={"ids": rf.sequence("int32")})) == {
        "ids": [[1] * 2, [1] * 3]
    }


def test_byte_records_of_any_dialect_become_a_field(tmp_path):
    paths = [
        GOLDEN / n
        for n in (
            "paddle/raw_snappy.recordio",
            "paddle/empty_none.recordio",
            "paddle/go_small.recordio",
            "mxnet/magic.rec",
        )
    ]
    feed = rf.read_recordio(paths, names="data")
    expected = [record for path in paths for record in recordio.read_records(path)]
    assert (read(feed), feed.num_rows) == ({"data": expected}, len(expected))
    text = write_fluid(tmp_path / "text", ["é".encode()])
    assert read(rf.read_recordio(text, schema={"t": rf.text()})) == {"t": ["é"]}
    tensors = paddle_batches(tmp_path / "tensors")
    for options in ({"schema": {"x": rf.binary()}}, {"names": "x", "records": "bytes"}):
        assert read(rf.read_recordio(tensors, **options))["x"] == list(
            recordio.read_records(tensors)
        )


@pytest.mark.parametrize("index", [False, True])
def test_mxnet_images_have_a_label_and_data(index, tmp_path, monkeypatch):
    payloads = [MXNET_MAGIC * (n % 3) + bytes(n * 1000) for n in range(70)]
    path = write_mxnet(
        tmp_path / "a.rec", [image_record(n, p) for n, p in enumerate(payloads)], index
    )
    (tmp_path / "a.lst").write_text("0\t0\ta.jpg\n")
    feed = rf.read_recordio(tmp_path, schema={"data": rf.binary(), "label": "int64"})
    assert read(feed) == {"label": list(range(70)), "data": payloads}
    assert (feed.num_rows, len(feed._recipe.source.chunks.nbytes)) == (70 if index else None, 3)
    check_promises(feed.select("label").shuffle().batch(30), rows=70)
    second = path.read_bytes().index(MXNET_MAGIC, files.RANGE_BYTES)
    flip(path, second)
    with pytest.raises(rf.DataError, match=f"a.rec is damaged at offset {second}"):
        read(rf.read_recordio(tmp_path, names=["label", "data"]))


def test_mxnet_labels_are_numbers_arrays_or_sequences(tmp_path):
    def label_type(path):
        return rf.read_recordio(path, names=["label", "data"]).schema["label"]

    assert label_type(GOLDEN / "mxnet" / "scalar_labels.rec") == rf.dense("float32")
    assert label_type(GOLDEN / "mxnet" / "vector_labels.rec") == rf.sequence("float32")
    pairs = write_mxnet(tmp_path / "a.rec", [image_record([1, 2], b"")] * 2)
    assert label_type(pairs) == rf.dense("float32", 2)
    assert rf.read_recordio(pairs, names=["image", "label"]).schema["image"] == rf.binary()


@pytest.mark.parametrize("size", [0, 24])
def test_an_mxnet_file_cut_between_records_is_noticed_by_its_index(size, tmp_path):
    path = write_mxnet(tmp_path / "a.rec", [b"abcd"] * 3, index=True)
    os.truncate(path, size)
    with pytest.raises(rf.DataError, match=rf"a\.idx does not fit the {size} bytes of .*a\.rec"):
        rf.read_recordio(path, names="data")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("paddle/chunks_none.recordio", {}, r'2 tensor.*names=\["tensor0", "tensor1"\]'),
        ("paddle/chunks_none.recordio", {"names": "x"}, "2 tensor"),
        ("paddle/go_small.recordio", {"names": ["a", "b"]}, r'plain bytes.*names=\["data"\]'),
        ("mxnet/scalar_labels.rec", {}, r'names=\["label", "data"\]'),
        ("mxnet/padding.rec", {"names": ["label", "data"]}, "image record"),
        ("mxnet/padding.rec", {"names": "a", "records": "rows"}, "records must be"),
        ("mxnet/padding.npz", {"names": "a"}, "no RecordIO file"),
    ],
)
def test_foreign_files_say_which_names_they_need(name, options, message):
    with pytest.raises(rf.FeedError, match=message):
        rf.read_recordio(GOLDEN / name, **options)


def test_an_index_gives_foreign_files_names_counts_and_checksums(tmp_path):
    paths = [paddle_batches(tmp_path / name, max_num_records=4) for name in ("a", "more/b")]
    options = {"names": NAMES, "schema": {"label": "int8"}}
    expected = read(rf.read_recordio(tmp_path, **options))
    before = [path.read_bytes() for path in paths]
    assert rf.index_recordio(tmp_path, **options).num_rows == 36
    assert [path.read_bytes() for path in paths] == before
    for feed in (rf.read_recordio(tmp_path), rf.read_recordio(tmp_path, **options)):
        assert (read(feed), feed.num_rows, feed.schema["label"]) == (expected, 36, rf.dense("int8"))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rf.index_recordio(tmp_path, **options)
    paddle_batches(tmp_path / "c", 1)
    with pytest.raises(rf.DataError, match=r"/c is not listed.*overwrite=True.*manifest's path"):
        rf.read_recordio(tmp_path)
    assert read(rf.read_recordio(tmp_path / "manifest.json")) == expected
    assert rf.index_recordio(tmp_path, overwrite=True, **options).num_rows == 39
    os.truncate(paths[0], rf.read_recordio(tmp_path)._recipe.source._parts[0].chunks[1, 0])
    with pytest.raises(rf.DataError, match="cut"):
        rf.read_recordio(tmp_path)


def test_our_own_data_set_is_not_indexed_over(shards, tmp_path):
    with pytest.raises(FileExistsError, match="needs no index"):
        rf.index_recordio(tmp_path / "set", names=["a", "b"], overwrite=True)

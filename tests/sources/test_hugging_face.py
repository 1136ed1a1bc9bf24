"""`from_huggingface` for a `Dataset`."""

import os
import pickle
import shutil
import sys
import zipfile

import datasets
import numpy as np
import pytest
from datasets import Array2D, Audio, ClassLabel, Dataset, Features, Image, Json, List, Value

import raydata_feed as rf
from tests.promises import check_promises, epochs
from tests.sources.hugging_face import jpeg, offline, on_disk, rows, samples, tokenized  # noqa: F401


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return on_disk(tokenized(), tmp_path_factory.mktemp("stored"))


CHANGES = {
    "none": lambda d: d,
    "in memory": lambda d: tokenized(),
    "a range": lambda d: d.select(range(5, 31)),
    "no row": lambda d: d.select([]),
    "repeated rows": lambda d: d.select([3, 3, 39, 0]),
    "shuffled and cut": lambda d: d.shuffle(1).select(range(7, 20)),
    "filtered": lambda d: d.filter(lambda row: row["n"] % 3).shuffle(2),
    "renamed": lambda d: d.rename_column("text", "words").remove_columns("n"),
    "cast": lambda d: d.cast_column("n", Value("float32")),
    "a new column": lambda d: d.add_column("more", list(range(100, 140))),
    "joined": lambda d: datasets.concatenate_datasets([d.shuffle(3), tokenized(5), d]),
    "fewer columns": lambda d: d.with_format(None, columns=["text", "n"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_rows_are_those_of_the_data_set(stored, change):
    dataset = CHANGES[change](stored)
    assert rows(rf.from_huggingface(dataset)) == list(dataset)
    copy = pickle.loads(pickle.dumps(rf.from_huggingface(dataset)._recipe))
    assert rows(rf.Feed(copy)) == list(dataset)


def test_it_keeps_the_promises_and_the_order_of_arrays(stored):
    dataset = stored.shuffle(0).select(range(23))
    records = check_promises(rf.from_huggingface(dataset).shuffle(4).batch(6), (), rows=23)
    assert records == epochs(rf.from_arrays(dataset[:]).shuffle(4).batch(6), 2)


@pytest.mark.new_readers
def test_a_reader_maps_the_files_and_does_not_import_datasets(tmp_path):
    columns = {"n": range(3000), "x": np.ones((3000, 8, 16), "f4")}
    features = Features({"n": Value("int64"), "x": Array2D((8, 16), "float32")})
    dataset = on_disk(Dataset.from_dict(columns, features), tmp_path / "a").shuffle(0)
    feeds = [rf.from_huggingface(dataset), rf.from_items(dataset.remove_columns("x"))]
    for feed in feeds:
        sent = pickle.dumps(feed._recipe)
        assert len(sent) < 10_000 and b"datasets.features" not in sent

    def probe(row):
        maps = open("/proc/self/maps").read() if sys.platform == "linux" else ".arrow"  # noqa: SIM115
        return {"n": row["n"], "is_fine": "datasets" not in sys.modules and ".arrow" in maps}

    feed = rf.mix([feed.take(20).map(probe) for feed in feeds], [1, 1], 40).batch(40)
    ((*_, got),) = epochs(feed, num_workers=1)
    assert sorted(row["n"] for row in got) == sorted(2 * dataset[:20]["n"])
    assert all(row["is_fine"] for row in got)


def test_features_keep_their_types():
    features = {
        "n": Value("int8"),
        "label": ClassLabel(names=["bad", "good"]),
        "grid": Array2D((2, 1), "int16"),
        "frames": Array2D((None, 2), "float32"),
        "any": Json(),
        "chat": List({"role": Value("string"), "content": Json()}),
        "tools": List(Json()),
        "turns": List({"role": Value("string"), "n": Value("int8")}),
        "about": {"year": Value("int32"), "tags": List(Value("string"))},
    }
    full = {
        "n": 0,
        "label": 1,
        "grid": [[1], [2]],
        "frames": [[0.5, 1.5]],
        "any": {"a": [1, None]},
        "chat": [{"role": "user", "content": [{"b": 1}]}, {"role": "tool", "content": None}],
        "tools": [{"name": "f"}, 3],
        "turns": [{"role": "user", "n": 1}],
    }
    given = [full | {"about": {"year": 7, "tags": ["x"]}}, dict.fromkeys(features) | {"n": 1}]
    feed = rf.from_huggingface(Dataset.from_list(given, Features(features)))
    assert feed.schema == {
        "n": rf.dense("int8"),
        "label": rf.dense("int64"),
        "grid": rf.dense("int16", (2, 1)),
        "frames": rf.sequence(rf.dense("float32", 2)),
        **dict.fromkeys(["any", "chat", "tools", "turns"], rf.json()),
        "about.year": rf.dense("int32"),
        "about.tags": rf.sequence(rf.text()),
    }
    assert samples(feed) == [
        full | {"about.year": 7, "about.tags": ["x"]},
        dict.fromkeys(feed.schema) | {"n": 1},
    ]
    assert feed.label_names == ["bad", "good"]
    with pytest.raises(rf.SchemaError, match="'label' has a null in row 1"):
        rows(feed.select("label"))
    dataset = Dataset.from_list(given, Features(features))
    flat = rf.from_huggingface(dataset, ["chat.role", "label"], fill_null={"label": -1})
    assert flat.take(1).batch(1).batch_at(0)["chat.role"].to_list() == [["user", "tool"]]
    assert rows(flat.select("label")) == [{"label": 1}, {"label": -1}]


def test_images_and_audio_come_as_their_bytes(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(0))
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("b.jpg", jpeg(1))
    local, zipped = str(tmp_path / "a.jpg"), f"zip://b.jpg::{tmp_path}/b.zip"
    values = [{"bytes": None, "path": local}, {"bytes": None, "path": zipped}]
    values += [{"bytes": jpeg(2), "path": "gone.jpg"}, None]
    columns = {"n": range(4), "image": values, "audio": values, "pages": [values, [], None, [None]]}
    dataset = Dataset.from_dict(columns).cast_column("image", Image()).cast_column("audio", Audio())
    dataset = dataset.cast_column("pages", List(Image()))
    data = [jpeg(0), jpeg(1), jpeg(2), None]
    got = samples(rf.from_huggingface(dataset))
    assert [row["image"] for row in got] == [row["audio"] for row in got] == data
    assert [row["pages"] for row in got] == [data, [], None, [None]]
    os.remove(local)
    paths = rows(rf.from_huggingface(dataset, "image.path"))
    assert [row["image.path"] for row in paths] == [local, zipped, "gone.jpg", None]
    with pytest.raises(rf.DataError, match=r"'pages' in row 1 has only the path '.*a\.jpg'"):
        rows(rf.from_huggingface(dataset.select([1, 0]), "pages"))


def test_a_format_chooses_columns_and_a_transform_sees_one_row_at_a_time(stored):
    feed = rf.from_huggingface(stored.with_format("torch", columns=["input_ids"]))
    assert feed.schema == {"input_ids": rf.sequence("int32")}
    sized = stored.with_transform(lambda b: {"n": b["n"], "rows": [len(b["n"])] * len(b["n"])})
    assert rows(rf.from_huggingface(sized)) == [{"n": n, "rows": 1} for n in range(40)]


def test_several_splits_are_named(stored):
    for function in (rf.from_huggingface, rf.from_items):
        with pytest.raises(rf.ArgumentError, match=r"\['train', 'test'\].*dataset\['train'\]"):
            function(stored.train_test_split(0.5, seed=0))
    with pytest.raises(rf.ArgumentError, match="needs a Dataset or an IterableDataset"):
        rf.from_huggingface("imdb")


def test_state_resumes_on_the_same_rows_wherever_they_lie_and_on_no_others(stored):
    def loader(dataset):
        return rf.from_huggingface(dataset).shuffle().batch(4).loader(0)

    state = loader(stored.shuffle(1)).state_dict()
    loader(tokenized().shuffle(1).flatten_indices()).load_state_dict(state)
    with pytest.raises(rf.StateError, match="content"):
        loader(stored.shuffle(2)).load_state_dict(state)


def test_the_sample_that_saved_state_holds_does_not_change():
    sample = rf.from_huggingface(tokenized(3000))._recipe.source.sampled_content()
    assert sample[:16] == "dc71f364739cb23a"


def test_a_file_that_is_cut_is_an_error_and_one_that_was_deleted_is_still_read(tmp_path):
    dataset = on_disk(tokenized(), tmp_path / "a")
    feed = rf.from_huggingface(dataset)
    os.truncate(dataset.cache_files[1]["filename"], 0)
    with pytest.raises(rf.DataError, match=r"00001-of-00003\.arrow has 0 bytes"):
        rows(feed)
    dataset = on_disk(tokenized(), tmp_path / "b")
    shutil.rmtree(tmp_path / "b")
    copy = pickle.loads(pickle.dumps(rf.from_huggingface(dataset)._recipe))
    assert rows(rf.Feed(copy)) == list(tokenized())


def test_it_is_written_and_packed(stored, tmp_path):
    feed = rf.from_huggingface(stored)
    feed.write_recordio(tmp_path / "out", num_workers=0)
    assert rows(rf.read_recordio(tmp_path / "out")) == list(stored)
    packed = rows(feed.select("input_ids").pack("input_ids", 8))
    assert sum(map(sum, (row["input_ids"] for row in packed))) == sum(
        n * (n % 5) for n in range(40)
    )


@pytest.mark.parametrize("weight", ["ids", "text", "n"])
def test_batches_by_weight_are_counted_from_the_offsets(weight):
    sizes = np.random.default_rng(0).integers(0, 9, 60).tolist()
    columns = {"ids": [[7] * n for n in sizes], "text": ["é" * n for n in sizes], "n": sizes}
    dataset = Dataset.from_dict(columns).shuffle(seed=1)

    def steps(feed):
        with feed.shuffle().batch(budget=40, weight=weight).loader(0) as loader:
            return len(loader), [batch.row_ids.tolist() for batch in loader]

    length, batches = steps(rf.from_huggingface(dataset))
    assert (length, batches) == steps(rf.from_arrays(dataset.to_dict()))
    assert length == len(batches)


def test_a_list_of_arrays_keeps_its_shape():
    features = Features({"a": List(Array2D((1, 2), "int8"))})
    feed = rf.from_huggingface(Dataset.from_dict({"a": [[[[1, 2]]], []]}, features))
    assert feed.schema == {"a": rf.sequence(rf.dense("int8", (1, 2)))}
    assert feed.batch(2).batch_at(0)["a"].to_list() == [[[[1, 2]]], []]

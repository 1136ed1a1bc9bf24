"""`read_arrow`."""

import json
import os
import random

import datasets
import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import fs

import raydata_feed as rf
from tests.promises import check_promises, epochs
from tests.sources.hugging_face import jpeg, offline, on_disk, rows, samples, tokenized  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")  # Windows are tiny.


def table(first=0, count=30):
    numbers = range(first, first + count)
    return pa.table(
        {
            "n": numbers,
            "ids": [[n] * (n % 4) for n in numbers],
            "text": [None if n % 5 == 0 else f"é{n}" * (n % 9) for n in numbers],
            "kind": pa.array([f"kind {n % 3}" for n in numbers]).dictionary_encode(),
        }
    )


def write(path, data, new=pa.ipc.new_file, rows=7, **options):
    path.parent.mkdir(exist_ok=True)
    with new(path, data.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(data, rows)
    return path


WRITERS = {
    "file": write,
    "stream": lambda path, data: write(path, data, pa.ipc.new_stream),
    "lz4 file": lambda path, data: write(path, data, compression="lz4"),
    "zstd stream": lambda path, data: write(path, data, pa.ipc.new_stream, compression="zstd"),
    "old stream": lambda path, data: write(path, data, pa.ipc.new_stream, use_legacy_format=True),
    "pandas": lambda path, data: data.to_pandas().to_feather(path),
    "polars file": lambda path, data: pl.from_arrow(data).write_ipc(path),
    "polars stream": lambda path, data: pl.from_arrow(data).write_ipc_stream(path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_kind_of_file_is_read(writer, tmp_path):
    WRITERS[writer](tmp_path / "a.arrow", table())
    feed = rf.read_arrow(tmp_path)
    assert rows(feed) == table().to_pylist() and feed.num_rows == 30
    assert rows(rf.read_arrow(tmp_path, ["kind", "n"])) == table().select(["kind", "n"]).to_pylist()


def test_it_keeps_the_promises_and_its_state_resumes_on_a_remote_copy(tmp_path):
    remote = fsspec.filesystem("memory")
    for number, writer in enumerate(list(WRITERS.values())[:4]):
        writer(path := tmp_path / f"{number}.arrow", table(10 * number, 6))
        remote.pipe(f"{tmp_path}/{path.name}", path.read_bytes())
    feeds = [
        rf.read_arrow(tmp_path, filesystem=filesystem).shuffle(1, window_bytes=700).batch(5)
        for filesystem in (None, fs.PyFileSystem(fs.FSSpecHandler(remote)))
    ]
    assert check_promises(feeds[0], rows=24) == epochs(feeds[1], 2)
    feeds[1].loader(0).load_state_dict(feeds[0].loader(0).state_dict())


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_may_change_within_a_stream(deltas, tmp_path):
    words = [["a"], ["a", "b"], ["a", "b", "c"], ["d"]]
    batches = [pa.record_batch({"word": pa.array(each).dictionary_encode()}) for each in words]
    data = pa.Table.from_batches(batches)
    write(tmp_path / "a", data, pa.ipc.new_stream, emit_dictionary_deltas=deltas)
    assert rows(rf.read_arrow(tmp_path)) == data.to_pylist()


@pytest.mark.parametrize("writer", ["file", "polars file"])
def test_a_large_batch_is_fetched_in_pieces(writer, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.sources.arrow_chunks._PIECE_BYTES", 4000)
    monkeypatch.setattr("raydata_feed.sources.arrow_chunks._LEAST_BYTES", 1000)
    monkeypatch.setattr("raydata_feed.sources.arrow_memory._GAP_BYTES", 100)
    data, path = table(count=1000), tmp_path / "a.arrow"
    write(path, data, rows=None) if writer == "file" else WRITERS[writer](path, data)
    feed = rf.read_arrow(path)
    assert rows(feed) == data.to_pylist()
    sizes, fetch = [], rf.storage.file._Reads._fetch
    monkeypatch.setattr(
        "raydata_feed.storage.file._Reads._fetch", lambda *a: sizes.append(a[1]) or fetch(*a)
    )
    assert len(feed._recipe.source.read(5)) and 0 < sum(sizes) < path.stat().st_size / 8


def test_a_column_that_only_some_files_have_is_none_in_the_others(tmp_path):
    write(tmp_path / "0.arrow", pa.table({"n": [0], "about": [None], "ids": [[]]}))
    write(tmp_path / "1.arrow", pa.table({"about": [{"a": "x"}], "n": [1], "ids": [[0.5]]}))
    write(tmp_path / "2.arrow", pa.table({"n": [2], "chat": [[{"role": "user"}]]}))
    write(tmp_path / "3.arrow", pa.table({"n": [3]}).slice(0, 0))
    assert samples(rf.read_arrow(tmp_path)) == [
        {"n": 0, "ids": [], "about.a": None, "chat": None},
        {"n": 1, "ids": [0.5], "about.a": "x", "chat": None},
        {"n": 2, "ids": None, "about.a": None, "chat": [{"role": "user"}]},
    ]
    feed = rf.read_arrow(tmp_path, "about.a", fill_null={"about.a": ""})
    assert [row["about.a"] for row in rows(feed)] == ["", "x", ""]


def test_a_batch_that_was_written_as_arrow_keeps_its_nat(tmp_path):
    times = np.array(["2020-01-01", "NaT"], "M8[s]")
    data = rf.from_arrays({"at": times}).batch(2).batch_at(0).to_arrow()
    batch = rf.read_arrow(write(tmp_path / "a", pa.table(data))).batch(2).batch_at(0)
    np.testing.assert_array_equal(batch["at"], times)


def test_files_that_differ_in_a_type_name_the_declaration_that_reads_them(tmp_path):
    write(tmp_path / "0.arrow", pa.table({"n": [1]}))
    write(tmp_path / "1.arrow", pa.table({"n": [0.5]}))
    with pytest.raises(rf.SchemaError, match=r"0\.arrow but .* in .*1\.arrow") as error:
        rf.read_arrow(tmp_path)
    fix = str(error.value).rpartition("with ")[2]
    assert rows(eval(f"rf.read_arrow(tmp_path, {fix})")) == [{"n": 1.0}, {"n": 0.5}]


def test_a_saved_data_set_is_read_as_its_state_lists_it(tmp_path):
    dataset = on_disk(tokenized(), tmp_path / "a")
    dataset.map(lambda row: {"n": -1})
    assert list((tmp_path / "a").glob("cache-*.arrow"))
    assert rows(rf.read_arrow(tmp_path / "a")) == list(dataset)
    state = json.loads((tmp_path / "a" / "state.json").read_text())
    state["_data_files"].reverse()
    (tmp_path / "a" / "state.json").write_text(json.dumps(state))
    assert rows(rf.read_arrow(tmp_path / "a")) == list(datasets.load_from_disk(tmp_path / "a"))
    os.remove(tmp_path / "a" / "data-00001-of-00003.arrow")
    with pytest.raises(FileNotFoundError, match=r"00001-of-00003\.arrow does not exist, but"):
        rf.read_arrow(tmp_path / "a")
    os.remove(tmp_path / "a" / "state.json")
    with pytest.raises(rf.DataError, match=r"no state\.json.*add /\*\.arrow"):
        rf.read_arrow(tmp_path / "a")
    assert rf.read_arrow(f"{tmp_path}/a/*.arrow").num_rows


def test_saved_splits_are_named_and_each_has_the_fields_of_from_huggingface(tmp_path):
    features = {
        "label": datasets.ClassLabel(names=["a", "b"]),
        "image": datasets.Image(),
        "grid": datasets.Array2D((1, 2), "int8"),
        "tools": datasets.List(datasets.Json()),
    }
    given = [{"label": n, "image": jpeg(n), "grid": [[n, 1]], "tools": [{"n": n}]} for n in (0, 1)]
    dataset = datasets.Dataset.from_list(given, datasets.Features(features))
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "a")
    with pytest.raises(rf.ArgumentError, match=r"\['train', 'test'\].* adding /train"):
        rf.read_arrow(tmp_path / "a")
    feed = rf.read_arrow(tmp_path / "a" / "train")
    assert rows(feed) == given and feed.label_names == ["a", "b"]
    assert feed.schema == rf.from_huggingface(dataset).schema


def test_a_remote_file_cannot_make_it_read_a_local_one(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(0))
    dataset = datasets.Dataset.from_dict({"image": [f"{tmp_path}/a.jpg"]})
    path = write(tmp_path / "a.arrow", dataset.cast_column("image", datasets.Image()).data.table)
    assert rows(rf.read_arrow(path)) == [{"image": jpeg(0)}]
    remote = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    with pytest.raises(rf.DataError, match="a remote file may not name others"):
        rows(rf.read_arrow("a.arrow", filesystem=remote))


@pytest.mark.parametrize("writer", ["file", "stream"])
def test_a_cut_or_joined_file_is_refused(writer, tmp_path):
    whole = WRITERS[writer](path := tmp_path / "a.arrow", table(count=10)).read_bytes()
    last = whole.rindex(b"\xff" * 4, 0, whole.rindex(b"\xff" * 4))  # The last batch starts here.
    sizes = [*range(0, len(whole), 100), last, len(whole) - 8, len(whole) - 1]
    for data in [whole * 2, *(whole[:size] for size in sizes)]:
        path.write_bytes(data)
        with pytest.raises(rf.DataError, match=r"a\.arrow is cut"):
            rf.read_arrow(path)


@pytest.mark.parametrize("writer", ["file", "stream", "zstd stream", "pieces"])
def test_damage_is_an_error_or_changes_a_value_but_loses_no_row(writer, tmp_path, monkeypatch):
    if writer == "pieces":
        monkeypatch.setattr("raydata_feed.sources.arrow_chunks._PIECE_BYTES", 100)
        monkeypatch.setattr("raydata_feed.sources.arrow_chunks._LEAST_BYTES", 1)
    path, rng, refused = tmp_path / "a.arrow", random.Random(0), 0
    whole = WRITERS.get(writer, write)(path, table(count=12)).read_bytes()
    for _ in range(30):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            source = rf.read_arrow(path)._recipe.source
            assert sum(len(source.read(n)) for n in range(len(source.chunks.nbytes))) == 12
        except (rf.DataError, rf.SchemaError) as error:
            assert "a.arrow" in str(error)
            refused += 1
    assert refused > 4


def test_files_may_differ_in_the_width_of_a_column(tmp_path):
    for name, values in (("a", pa.array([1], pa.int8())), ("b", pa.array([2**40]))):
        with pa.ipc.new_file(tmp_path / f"{name}.arrow", pa.schema({"n": values.type})) as writer:
            writer.write_table(pa.table({"n": values}))
    assert rf.read_arrow(tmp_path).batch(2).batch_at(0)["n"].tolist() == [1, 2**40]

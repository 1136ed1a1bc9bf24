import datetime
import decimal
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.sources import parquet_footer
from raydata_feed.sources.parquet import Parquet
from tests.promises import check_promises, epochs, ids_of, read, write_parquet


@pytest.fixture
def folder(tmp_path):
    for part in range(3):
        n = np.arange(part * 60, part * 60 + 60)
        columns = {"n": n, "ids": [[i] * (i % 3) for i in n], "text": list(map(str, n))}
        write_parquet(tmp_path / "data" / f"part-{part}.parquet", columns, 5)
    for marker in ("_SUCCESS", ".part-0.parquet.crc", "README.md", "_temporary/0.parquet"):
        (tmp_path / "data" / marker).parent.mkdir(exist_ok=True)
        (tmp_path / "data" / marker).write_text("not data")
    return tmp_path / "data"


@pytest.fixture
def chunks_read(monkeypatch):
    chunks, original = [], Parquet.read
    monkeypatch.setattr(Parquet, "read", lambda self, n: chunks.append(n) or original(self, n))
    return chunks


def test_in_order(folder):
    feed = rf.read_parquet(folder)
    assert (feed.num_rows, read(feed)["n"]) == (180, list(range(180)))
    check_promises(feed.batch(32), rows=180)


def test_shuffled_in_windows(folder):
    check_promises(rf.read_parquet(folder).shuffle(window_bytes=2500).batch(32), (3,), rows=180)


def test_filtered(folder):
    feed = rf.read_parquet(folder, columns=["text"], filters=[("n", ">=", 33), ("n", "!=", 50)])
    assert feed.num_rows is None
    assert ids_of(feed.batch(9).loader(0)) == [n for n in range(33, 180) if n != 50]
    check_promises(feed.shuffle().batch(32), rows=146)


def test_filters_skip_row_groups_by_their_statistics(folder, chunks_read):
    assert read(rf.read_parquet(folder, ["text"], filters=pc.field("n") == 77)) == {"text": ["77"]}
    assert len(chunks_read) == 1


def test_each_chunk_is_decoded_once_an_epoch(folder, chunks_read):
    epochs(rf.read_parquet(folder).shuffle(window_bytes=2500).batch(7))
    assert sorted(chunks_read) == list(range(36))


def test_a_late_resume_reads_no_more_than_an_early_one(tmp_path, chunks_read):
    """Pitfall 7."""
    path = write_parquet(tmp_path / "a", {"n": np.arange(10_000)}, 50)
    calls = []
    feed = rf.read_parquet(path).filter(lambda row: calls.append(1) or row["n"] % 4)
    feed = feed.shuffle(window_bytes=4000).batch(75)
    with feed.loader(0) as loader:
        states = [loader.state_dict() for _ in loader]
    for state in (states[1], states[90]):
        chunks_read.clear(), calls.clear()
        with feed.loader(0) as loader:
            loader.load_state_dict(state)
            next(iter(loader))
        assert len(chunks_read) == 10
        assert len(calls) < 300


def test_paths(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    last_then_first = [folder / "part-2.parquet", "data/part-0.parquet"]
    assert read(rf.read_parquet(last_then_first))["n"][::60] == [120, 0]
    for path in ("data/*.parquet", "**/part-[0-2].parquet", "d*", folder.as_uri(), "data/"):
        assert read(rf.read_parquet(path))["n"] == list(range(180))


def test_state_follows_the_data_to_another_folder_but_not_to_other_data(folder, tmp_path):
    state = rf.read_parquet(folder).batch(9).loader(0).state_dict()
    moved = shutil.copytree(folder, tmp_path / "moved")
    rf.read_parquet(moved).batch(9).loader(0).load_state_dict(state)
    (moved / "part-1.parquet").unlink()
    with pytest.raises(rf.StateError, match="data"):
        rf.read_parquet(moved).batch(9).loader(0).load_state_dict(state)


def test_only_the_wanted_columns_are_read(tmp_path):
    path = write_parquet(tmp_path / "a", {"a": [1, None], "b": [1, 2], "c": [3, 4]})
    assert read(rf.read_parquet(path, columns=["c", "b"])) == {"c": [3, 4], "b": [1, 2]}
    assert read(rf.read_parquet(path).select(["b"])) == {"b": [1, 2]}


def test_hive_partitions(tmp_path):
    table = pa.table({"n": range(6), "year": [9, 10] * 3, "place": ["a b/c"] * 4 + [None] * 2})
    pq.write_to_dataset(table, tmp_path, ["year", "place"])
    feed = rf.read_parquet(tmp_path, fill_null={"place": "?"})
    rows = sorted(zip(*read(feed).values(), strict=True))
    assert rows == [(n, 9 + n % 2, "a b/c" if n < 4 else "?") for n in range(6)]
    ninth = rf.read_parquet(tmp_path, ["year"], filters=[("year", "==", 9)])
    assert (ninth.num_rows, read(ninth.take(2))) == (3, {"year": [9, 9]})
    both = rf.read_parquet(
        tmp_path, ["n"], filters=[[("year", "<", 10), ("n", ">", 0)], [("n", "=", 1)]]
    )
    assert sorted(read(both)["n"]) == [1, 2, 4]


@pytest.mark.parametrize("readers", [0, 1])
def test_timestamps_dictionaries_and_structs(tmp_path, readers):
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9, tzinfo=datetime.UTC)
    columns = {
        "at": pa.array([moment] * 2, pa.timestamp("ms", "Asia/Tokyo")),
        "day": [moment.date()] * 2,
        "kind": pa.array(["b", "a"]).dictionary_encode(),
        "meta": pa.array(
            [{"id": 1, "box": {"w": 0.5}}, None],
            pa.struct({"id": pa.int64(), "box": pa.struct({"w": pa.float64()})}),
        ),
        "spans": [[{"from": 1, "tag": "x"}, {"from": 2, "tag": "y"}], []],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 1, 2), "u1")),
    }
    path = write_parquet(tmp_path / "a", columns)
    feed = rf.read_parquet(path, fill_null={"meta.id": -1, "meta.box.w": 0})
    ((*_, rows),) = epochs(feed.batch(2), 1, readers)
    assert rows[0] == {
        "id": 0,
        "at": moment.replace(tzinfo=None),
        "day": moment.date(),
        "kind": "b",
        "meta.id": 1,
        "meta.box.w": 0.5,
        "spans": [{"from": 1, "tag": "x"}, {"from": 2, "tag": "y"}],
        "map.key": ["k"],
        "map.value": [1],
        "image": [[1, 1]],
    }
    assert (rows[1]["meta.id"], rows[1]["spans"]) == (-1, [])
    assert read(rf.read_parquet(path, ["spans.tag"])) == {"spans.tag": [["x", "y"], []]}
    assert list(rf.read_parquet(path, ["meta"]).schema) == ["meta.id", "meta.box.w"]
    (batch,) = rf.read_parquet(path, ["at"]).batch(2).loader(0, framework="torch")
    assert batch["at"][0] == moment.timestamp() * 1000


def test_declared_types(tmp_path):
    columns = {"x": [[1.0, 2.0], [3.0, 4.0]], "cost": [decimal.Decimal("1.25")] * 2}
    path = write_parquet(tmp_path / "a", columns)
    feed = rf.read_parquet(path, schema={"x": rf.dense("float32", 2), "cost": "float32"})
    batch = feed.batch(2).batch_at(0)
    assert (batch["x"].shape, batch["x"].dtype, batch["cost"][0]) == ((2, 2), np.float32, 1.25)
    with pytest.raises(rf.SchemaError, match="'x' has length 2 in row 0"):
        read(rf.read_parquet(path, ["x"], schema={"x": rf.dense("float32", 3)}))


def test_a_null_names_field_row_and_file(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"ids": [[1]] * 4})
    write_parquet(tmp_path / "b.parquet", {"ids": [[1], [2], [3, None]]}, 2)
    write_parquet(tmp_path / "c.parquet", {"ids": [None]})
    with pytest.raises(rf.SchemaError, match=r"'ids' has a null in row 2 of .*b\.parquet"):
        read(rf.read_parquet(tmp_path))
    assert read(rf.read_parquet(tmp_path / "b.parquet", fill_null={"ids": 0}))["ids"][2] == [3, 0]
    assert read(rf.read_parquet(tmp_path / "[ac]*", fill_null={"ids": []}))["ids"][3:] == [[1], []]


def test_files_that_disagree_are_both_named(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"n": [1], "x": [1]})
    write_parquet(tmp_path / "b.parquet", {"x": [0.5], "n": [2]})
    with pytest.raises(rf.SchemaError, match=r"'x'.*int64.*a\.parquet.*float64.*b\.parquet"):
        rf.read_parquet(tmp_path)
    assert read(rf.read_parquet(tmp_path, schema={"x": "float64"})) == {"n": [1, 2], "x": [1, 0.5]}
    write_parquet(tmp_path / "c.parquet", {"n": [3]})
    assert read(rf.read_parquet(tmp_path, ["n"])) == {"n": [1, 2, 3]}


def test_missing_paths_and_names(folder):
    for path in (folder / "nothing", folder / "*.csv"):
        with pytest.raises(FileNotFoundError, match=path.name.strip("*")) as caught:
            rf.read_parquet(path)
        assert isinstance(caught.value, rf.FeedError)
    for options in (
        {"columns": ["txt"]},
        {"filters": [("txt", "=", 1)]},
        {"fill_null": {"txt": 1}},
    ):
        with pytest.raises(rf.SchemaError, match=r"'txt'.*did you mean 'text'"):
            rf.read_parquet(folder, **options)
    with pytest.raises(rf.ArgumentError, match="filters"):
        rf.read_parquet(folder, filters=[("text", ">", 1)])


def test_a_cut_file_is_an_error_before_or_while_reading(folder):
    feed, victim = rf.read_parquet(folder), folder / "part-1.parquet"
    victim.write_bytes(victim.read_bytes()[:-100])
    with pytest.raises(rf.DataError, match=r"part-1\.parquet"):
        rf.read_parquet(folder)
    with pytest.raises(rf.DataError, match=r"part-1\.parquet"):
        epochs(feed.batch(9), num_workers=1)


def test_a_damaged_page_is_an_error(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": np.arange(1000)}), path, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)
    with pytest.raises(rf.DataError, match=r"a\.parquet"):
        read(rf.read_parquet(path))


def test_a_file_of_no_rows(tmp_path):
    feed = rf.read_parquet(write_parquet(tmp_path / "a", {"n": pa.array([], pa.int8())}))
    assert (feed.schema, epochs(feed.shuffle().batch(2))) == ({"n": rf.dense("int8")}, [])


@pytest.mark.parametrize(
    "shape",
    [str, lambda text: [text], lambda text: {"a": text, "n": 1}, lambda text: [{"a": text}]],
)
def test_repeated_strings_count_at_their_decoded_size(tmp_path, shape):
    path = write_parquet(tmp_path / "a", {"x": [shape("y" * 6000)] * 2000}, 100)
    source = rf.read_parquet(path)._recipe.source
    assert source.chunks.nbytes[0] == pytest.approx(source.read(0).nbytes, rel=0.1)


def test_the_index_that_pandas_saves_is_no_field(tmp_path):
    columns = {"x": [1], "__index_level_0__": [7]}
    assert read(rf.read_parquet(write_parquet(tmp_path / "a", columns))) == {"x": [1]}
    assert read(rf.from_arrays(pa.table(columns))) == {"x": [1]}


def test_threads_that_read_one_remote_file_fetch_its_footer_once(tmp_path, monkeypatch):
    path, fetched, fetch = tmp_path / "a.parquet", [], parquet_footer._read_metadata
    pq.write_table(pa.table({"n": range(400)}), path, row_group_size=10)
    feed = rf.read_parquet(path, filesystem=fs.PyFileSystem(fs.FSSpecHandler(LocalFileSystem())))

    def slowly(file):
        fetched.append(file.name)
        time.sleep(0.1)
        return fetch(file)

    monkeypatch.setattr(parquet_footer, "_read_metadata", slowly)
    with feed.batch(400).loader(0) as loader:
        assert [batch["n"].tolist() for batch in loader] == [list(range(400))]
    assert fetched == ["a.parquet"]

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.scheduler import block_sizer
from raydata_feed.scheduler.hosts import Host
from raydata_feed.scheduler.pools import InlinePool
from raydata_feed.writing import tasks
from raydata_feed.writing.receipts import Receipt
from tests.files import contents, names_in
from tests.processes import CallCounter, wait_until
from tests.promises import check_promises, numbers, read, record, write_parquet

FORMAT_V1 = Path(__file__).parent / "format_v1"
DTYPES = [*"?bhiqBHIQefdFD", "M8[D]", "M8[ns]", "m8[s]"]


def every_type(dtypes=DTYPES):
    """Seven rows. The committed data set holds them, so they must never change."""
    columns = {}
    for dtype in map(np.dtype, dtypes):
        raw = (np.arange(7 * 2 * dtype.itemsize) * 37 + 200) % (2 if dtype.kind == "b" else 256)
        columns[dtype.name] = raw.astype("u1").view(dtype).reshape(7, 2)
    rows = range(7)
    columns |= {
        "scalar": np.float32([0, -0.0, np.nan, np.inf, 1, 2, 3]),
        "nothing": np.zeros((7, 0, 3), "i2"),
        "text é": ["", "naïve", "文\0", "a" * 300, "", "\n", "z"],
        "binary": [bytes(range(255 - n, 255)) for n in rows],
        "ids": [list(range(n % 4)) for n in rows],
        "words": [["a" * k for k in range(n % 3)] for n in rows],
        "nested": [[[n] * k for k in range(n % 4)] for n in rows],
        "points": [np.full((n % 3, 2), n, "u4") for n in rows],
    }
    return rf.from_arrays(columns, schema={"points": rf.sequence(rf.dense("u4", 2))})


def sparse_and_graphs():
    """Committed too."""
    features = {"x": np.float16([[1, 2], [3, 4]]), "a": np.uint16([5, 6])}
    pair = rf.Graph(2, [(0, 1), (1, 1)], features, {"w": np.array([0.5, 1.5])})
    nothing = rf.Graph(0, None, {n: v[:0] for n, v in features.items()}, {"w": np.zeros(0)})
    columns = {
        "ids": [[7, 2, 7], [], [0]],
        "pairs": [[], [(2**39, 0.5)], [(1, -1.0), (0, 2.0)]],
        "nested": [[[[(1, 2)], []]], [], [[], [[(3, 4)]]]],
        "graph": [pair, nothing, pair],
    }
    nested = rf.sequence(rf.sequence(rf.sparse(5, "int8")))
    schema = {"ids": rf.sparse(8), "pairs": rf.sparse(2**40, "float32"), "nested": nested}
    return rf.from_arrays(columns, schema=schema)


def bits(feed):
    batch = feed.batch(100).batch_at(0)
    return feed.schema, {
        name: column.tobytes() if isinstance(column, np.ndarray) else read(feed.select(name))
        for name, column in batch.items()
    }


@pytest.mark.parametrize(("compressor", "workers"), [("none", 0), ("snappy", 2)])
def test_every_field_type_comes_back_bit_for_bit(compressor, workers, tmp_path):
    written = every_type().write_recordio(
        tmp_path, num_workers=workers, rows_per_shard=3, compressor=compressor
    )
    assert (written.num_rows, len(written.shards)) == (7, 3)
    assert written.nbytes == sum(map(len, contents(written)))
    assert names_in(tmp_path) == ["manifest.json", *map(os.path.basename, written.shards)]
    assert bits(rf.read_recordio(tmp_path)) == bits(every_type())


def test_long_doubles_lose_only_their_padding(tmp_path):
    values = np.arange(4, dtype=np.longdouble) / 3
    dirty = values.copy()
    if np.finfo(np.longdouble).nmant == 63:
        dirty.view("u1").reshape(4, -1)[:, 10:] = 255
    written = [
        rf.from_arrays({"x": x, "z": values * 1j}).write_recordio(tmp_path / str(n), num_workers=0)
        for n, x in enumerate([values, dirty])
    ]
    assert contents(written[0]) == contents(written[1])
    batch = rf.read_recordio(tmp_path / "1").batch(4).batch_at(0)
    assert (batch["x"] == values).all() and (batch["z"] == values * 1j).all()


def test_a_data_set_of_format_version_1_opens():
    assert bits(rf.read_recordio(FORMAT_V1 / "written")) == bits(every_type())
    assert bits(rf.read_recordio(FORMAT_V1 / "compound")) == bits(sparse_and_graphs())
    assert read(rf.read_recordio(FORMAT_V1 / "indexed")) == {"label": [3, 4], "data": [b"a", b"bc"]}
    assert not rf.verify_recordio(FORMAT_V1).problems


def test_a_shard_is_an_ordinary_fluid_file(tmp_path):
    feed = rf.from_arrays({"y": [7, 8], "text": ["ab", "c"], "ids": [[[1], [2, 3]], []]})
    (shard,) = feed.write_recordio(tmp_path, num_workers=0).shards
    (tensors,) = map(recordio.decode_tensors, recordio.read_records(shard))
    assert [(array.tolist(), lod) for array, lod in tensors] == [
        ([7, 8], []),
        (list(b"abc"), [[0, 2, 3]]),
        ([1, 2, 3], [[0, 2, 2], [0, 1, 3]]),
    ]


def uneven(row, rng):
    return {"n": row["n"], "ids": list(range(rng.integers(40))), "draw": np.random.rand()}


def feeds(folder):
    table = {"n": np.arange(1500), "text": ["x" * (n % 50) for n in range(1500)]}
    parquet = rf.read_parquet(write_parquet(folder / "a.parquet", table, 20))
    stream = rf.from_generator(lambda s: ({"n": s * 500 + n} for n in range(500)), range(3))
    (folder / "a.csv").write_text("n,t\n" + "".join(f"{n},{'y' * (n % 9)}\n" for n in range(3000)))
    return {
        "arrays": rf.from_arrays(table).shuffle(3),
        "items": rf.from_items([{"n": n} for n in range(900)]).shuffle().random_map(uneven),
        "parquet": parquet.select(["text", "n"]).select("text"),
        "windows": parquet.shuffle(window_bytes=20_000),
        "filter": parquet.shuffle(window_bytes=20_000)
        .filter(lambda r: r["n"] % 3)
        .random_map(uneven),
        "groups": numbers(5000).shuffle().map_batches(lambda b: {"n": b["n"] - b["n"][0]}, 70),
        "cache": parquet.filter(lambda row: row["n"] % 7).cache().shuffle().split([0.7, 0.3])[0],
        "stream": stream.filter(lambda row: row["n"] % 5).take(1000).random_map(uneven),
        "shuffled stream": stream.shuffle(),
        "csv": rf.read_csv(folder / "a.csv"),
    }


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize(
    "name",
    [
        "arrays",
        "items",
        "parquet",
        "windows",
        "filter",
        "groups",
        "cache",
        "stream",
        "shuffled stream",
        "csv",
    ],
)
def test_shards_hold_the_feeds_rows_in_the_same_bytes_for_any_workers(name, tmp_path, monkeypatch):
    feed = feeds(tmp_path)[name]
    first = feed.write_recordio(tmp_path / "first", num_workers=0)
    assert len(first.shards) > 1
    assert read(rf.read_recordio(tmp_path / "first")) == read(feed)
    assert contents(feed.write_recordio(tmp_path / "actors", num_workers=2)) == contents(first)
    monkeypatch.setattr(tasks, "CHUNK_BYTES", 1000)
    small = feed.write_recordio(tmp_path / "small", num_workers=0)
    monkeypatch.setattr(InlinePool, "block_bytes", 700)
    monkeypatch.setattr(block_sizer, "_GROWTH", 3)
    monkeypatch.setattr("raydata_feed.writing.planner._GATHERED_BYTES", 333)
    assert contents(feed.write_recordio(tmp_path / "blocks", num_workers=0)) == contents(small)
    assert contents(small) != contents(first)


def test_shards_follow_the_size_of_the_rows(tmp_path, small_shards):
    feed = numbers(1200).map(lambda row: {"data": bytes(5 if row["n"] < 1000 else 1000)})
    written = feed.write_recordio(tmp_path, num_workers=0, compressor="none")
    assert len(written.shards) == 12
    assert max(map(len, contents(written))) < 21_500


def test_shards_follow_the_size_of_files(tmp_path, small_shards):
    for n in range(220):
        (tmp_path / f"{n:03}").write_bytes(bytes(5 if n < 200 else 10_000))
    written = rf.read_files(tmp_path).write_recordio(
        tmp_path / "out", num_workers=0, compressor="none"
    )
    assert max(map(len, contents(written))) < 31_000
    assert rf.read_files(tmp_path).num_rows == 220


def test_what_could_not_be_read_again_is_not_written(tmp_path):
    with pytest.raises(rf.SchemaError, match="'x' has over 30 dims"):
        rf.from_arrays({"x": np.zeros((1,) * 32, "c8")}).write_recordio(tmp_path, num_workers=0)
    with pytest.raises(rf.SchemaError, match="'x', whose shape has a 0"):
        rf.from_arrays({"x": np.zeros((3, 0))}).write_parquet(tmp_path / "a", num_workers=0)
    assert names_in(tmp_path) == []
    deepest = rf.from_arrays({"x": np.zeros((1,) * 31, "c8")})
    deepest.write_recordio(tmp_path, num_workers=0)
    assert read(rf.read_recordio(tmp_path)) == read(deepest)


def test_actors_write_side_by_side_and_the_driver_sees_only_receipts(tmp_path, monkeypatch):
    pids, fetched, fetch = CallCounter(tmp_path / "pids"), [], Host.fetch

    class Meeting(fs.FSSpecHandler):
        def open_output_stream(self, path, metadata):
            if ".part-" in path:
                pids.add(os.getpid())
                wait_until(lambda: len(set(pids.values())) == 2)
            return super().open_output_stream(path, metadata)

    monkeypatch.setattr(Host, "fetch", lambda *given: fetched.append(fetch(*given)) or fetched[-1])
    storage = fs.PyFileSystem(Meeting(fsspec.filesystem("file")))
    numbers(400).write_recordio(
        str(tmp_path / "out"), num_workers=2, rows_per_shard=100, filesystem=storage
    )
    assert len(set(pids.values()) - {os.getpid()}) == 2
    assert list(map(type, fetched)) == [Receipt] * 4
    assert read(rf.read_recordio(tmp_path / "out")) == read(numbers(400))


def test_a_feed_with_no_row_is_a_data_set_too(tmp_path):
    for name, feed in {"typed": numbers(5).take(0), "untyped": rf.from_generator(list)}.items():
        assert feed.write_recordio(tmp_path / name, num_workers=0).shards == []
        back = rf.read_recordio(tmp_path / name)
        assert (back.num_rows, back.schema, list(back.batch(1).loader(0))) == (0, feed.schema, [])


def test_skipped_rows_are_counted(tmp_path):
    feed = numbers(10).map(lambda row: {"x": 1 / (int(row["n"]) % 5)}, on_error="skip")
    written = feed.write_recordio(tmp_path, num_workers=0)
    assert (written.num_rows, written.skipped_rows) == (8, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows_per_shard": 0}, "rows_per_shard"),
        ({"compressor": "gzip"}, "'none', 'snappy'"),
        ({"num_workers": -1}, "num_workers"),
        ({"version": 1.5}, "version"),
        ({"worker_cpus": "all"}, "worker_cpus"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(rf.ArgumentError, match=message):
        numbers(3).write_recordio(tmp_path / "out", **options)
    with pytest.raises(rf.ArgumentError, match="leave out batch"):
        numbers(3).batch(2).write_recordio(tmp_path / "out")
    assert names_in(tmp_path) == []


def test_shards_keep_the_promises_and_their_state_survives_a_move(tmp_path):
    source = rf.from_arrays({"n": np.arange(240), "ids": [[n] * (n % 5) for n in range(240)]})
    source.write_recordio(tmp_path / "a", num_workers=0, rows_per_shard=10)
    feed = rf.read_recordio(tmp_path / "a").shuffle(window_bytes=5000).batch(50)
    expected = check_promises(feed, rows=240)
    with feed.loader(0) as loader:
        next(iter(loader))
        assert len(loader) == 5
    shutil.move(tmp_path / "a", tmp_path / "b")
    with rf.read_recordio(tmp_path / "b").shuffle(window_bytes=5000).batch(50).loader(0) as moved:
        moved.load_state_dict(loader.state_dict())
        assert list(map(record, moved)) == expected[1:5]


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_bar_shows_only_on_a_terminal(on_terminal, tmp_path):
    code = "import raydata_feed as rf; feed = rf.from_arrays({'n': range(500)})"
    code += "; feed.write_recordio('a', num_workers=0)"
    reading, writing = pty.openpty() if on_terminal else os.pipe()
    subprocess.run([sys.executable, "-c", code], stderr=writing, cwd=tmp_path, check=True)
    os.write(writing, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(reading, 4096)
    os.close(reading), os.close(writing)
    assert b"100%" in shown if on_terminal else shown == b"end"


@pytest.mark.parametrize("workers", [0, 2])
def test_every_field_type_goes_out_to_parquet(workers, tmp_path):
    feed = every_type([dtype for dtype in DTYPES if dtype != "M8[D]"])
    feed = feed.select([name for name in feed.schema if name != "nothing"])
    written = feed.write_parquet(tmp_path / "new" / "a.parquet", num_workers=workers)
    assert pq.read_metadata(written.shards[0]).num_rows == written.num_rows == 7
    assert bits(rf.read_parquet(tmp_path / "new")) == bits(feed)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        feed.write_parquet(tmp_path / "new" / "a.parquet")
    numbers(3).write_parquet(tmp_path / "new" / "a.parquet", num_workers=0, overwrite=True)
    assert read(rf.read_parquet(tmp_path / "new")) == read(numbers(3))

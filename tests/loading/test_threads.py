"""Loaders that gather on threads of the trainer's process, and start no Ray."""

import mmap
import os
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.loading import config
from raydata_feed.sources.arrays import Arrays
from raydata_feed.storage import guarded_copy
from tests.processes import run_python, wait_until
from tests.promises import epochs, numbers, read, record, write_parquet

needs_linux = pytest.mark.skipif(not guarded_copy.IS_AVAILABLE, reason="needs Linux")
ROWS = 2048
TABLE = np.arange(1, ROWS * 256 + 1, dtype=np.int32).reshape(ROWS, 256)


def write_arrow(path, compression=None):
    table = pa.table({"x": pa.ListArray.from_arrays(np.arange(ROWS + 1) * 256, TABLE.reshape(-1))})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(path, table.schema, options=options) as writer:
        writer.write_table(table, 256)
    return path


def test_only_a_feed_with_nothing_to_decode_and_no_code_does_without_readers(tmp_path, monkeypatch):
    def has_readers(feed, **options):
        started.clear()
        feed.batch(2).loader(**options).close()
        return bool(started)

    started = []
    monkeypatch.setattr(config, "host_starter", lambda *given: started.append(given))
    TABLE.tofile(tmp_path / "a.bin")
    plain, documents = numbers(9), rf.from_arrays({"ids": [[1], [2, 3]]})
    parquet = rf.read_parquet(write_parquet(tmp_path / "a.parquet", {"n": range(9)}))
    for feed in (
        plain.take(5).shuffle().select("n").cache(),
        rf.read_tokens(tmp_path / "a.bin", 8, "int32"),
        rf.read_arrow(write_arrow(tmp_path / "a.arrow")),
        rf.mix([plain, plain], [1, 2]),
        documents.pack("ids", 4),
    ):
        assert not has_readers(feed)
    for feed in (
        parquet,
        rf.read_arrow(write_arrow(tmp_path / "b.arrow", "zstd")),
        plain.map(dict),
        rf.mix([plain, parquet], [1, 2]),
        documents.filter(bool).pack("ids", 4),
        plain.distill(rf.Teacher(lambda: dict, inputs=["n"], version=1)),
    ):
        assert has_readers(feed)
    for options in (
        {"num_workers": 1},
        {"collate": dict},
        {"shared": True, "world_size": 1, "rank": 0},
        {"reader_cpus": 0},
        {"reader_resources": {"disk": 1}},
        {"reader_labels": {"role": "reader"}},
    ):
        assert has_readers(plain, **options)


def test_resize_stats_and_close():
    def gatherers():
        return [t for t in set(threading.enumerate()) - before if "gatherer" in t.name]

    feed, before = numbers(600).shuffle().batch(3), set(threading.enumerate())
    with feed.loader(prefetch_bytes=2000) as loader:
        batches, got = loader.cycle(), []
        for threads in (3, 1):
            loader.resize(threads)
            got += map(record, islice(batches, 200))
            wait_until(lambda threads=threads: len(gatherers()) == threads)
            figures = loader.stats(show=False)
            assert (figures["readers"], figures["threads"]) == (0, threads)
    assert got == epochs(feed, 2)
    assert figures["steps"] == 400 and figures["reader_seconds"]["gathering"] > 0
    assert not gatherers()


def test_each_loop_sees_the_arrays_as_they_are_when_it_starts():
    x = np.zeros(1000, int)
    feed = rf.from_arrays({"x": x, "n": np.arange(1000)}).shuffle()
    for each in (feed, rf.mix([feed, feed], [1, 1])):
        with each.batch(10).loader() as loader:
            for _ in range(5):
                assert all(np.array_equal(batch["x"], x[batch["n"]]) for batch in loader)
                x[::97] += 1


def test_a_stuck_gather_times_out_and_the_loader_goes_on(monkeypatch):
    feed, take, free = numbers(20).batch(5), Arrays.take, threading.Event()
    expected = epochs(feed)
    monkeypatch.setattr(Arrays, "take", lambda *given: free.wait() and take(*given))
    with feed.loader(timeout=0.4) as loader:
        with pytest.raises(TimeoutError, match="making steps 0 to"):
            next(iter(loader))
        free.set()
        loader.load_state_dict(loader.state_dict())
        assert list(map(record, loader)) == expected


FORKING = """
import os, sys
import numpy as np
import raydata_feed as rf

loader = rf.from_arrays({"n": np.arange(4000)}).shuffle().batch(4).loader(prefetch_bytes=4000)
batches = iter(loader)
rows = [next(batches)["n"] for _ in range(5)]
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
rows += [batch["n"] for batch in batches]
print(len(np.unique(rows)), len(list(loader)), loader.stats(show=False)["steps"])
print([name for name in ("ray", "google.protobuf") if name in sys.modules], flush=True)
"""


def test_a_fork_goes_on_with_threads_of_its_own_and_nothing_imports_ray():
    assert run_python("-c", FORKING).stdout.splitlines() == ["4000 1000 2000", "[]"] * 2


def raw(path):
    TABLE.tofile(path)
    return np.memmap(path, np.int32, "r", shape=TABLE.shape)


def by_mmap(path):
    TABLE.tofile(path)
    with path.open("rb") as file:
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return rf.from_arrays({"x": np.frombuffer(whole, np.int32).reshape(TABLE.shape)})


def by_torch(path):
    import torch

    torch.save(torch.from_numpy(TABLE), path)
    return rf.from_arrays({"x": torch.load(path, mmap=True)})


def by_arrow(path):
    mapped = pa.ipc.open_stream(pa.memory_map(str(write_arrow(path))))
    return rf.from_arrays(pa.Table.from_batches([mapped.read_next_batch()]))


def by_datasets(path):
    datasets = pytest.importorskip("datasets")
    return rf.from_huggingface(datasets.Dataset.from_file(str(write_arrow(path))))


def tokens(path):
    TABLE.tofile(path)
    os.utime(path, (0, 0))
    feed = rf.read_tokens(path, 256, "int32")
    wait_until(lambda: feed.batch(1).batch_at(0) and feed._recipe.source._reader._mappings)
    return feed


def ragged(path):
    return rf.from_arrays({"x": rf.Ragged(raw(path).reshape(-1), np.arange(ROWS + 1) * 256)})


MAPPED = {
    "memmap": lambda path: rf.from_arrays({"x": raw(path)}),
    "strided": lambda path: rf.from_arrays({"x": raw(path)[:, 1:]}),
    "converted": lambda path: rf.from_arrays({"x": raw(path)}, schema={"x": rf.dense("i8", 256)}),
    "ragged": ragged,
    "packed": lambda path: ragged(path).pack("x", 512),
    "mmap": by_mmap,
    "torch": by_torch,
    "arrow": by_arrow,
    "datasets": by_datasets,
    "tokens": tokens,
}


@needs_linux
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kind", MAPPED)
def test_a_file_that_is_cut_during_a_copy_is_an_exception(kind, is_shuffled, tmp_path, monkeypatch):
    """The file is cut after every check, just before its pages are read."""

    def cut_and_copy(*given):
        os.truncate(path, 5000)
        copy(*given)

    feed, copy = MAPPED[kind](path := tmp_path / "rows.bin"), guarded_copy.copy_ranges
    with (feed.shuffle() if is_shuffled else feed).batch(64).loader() as loader:
        monkeypatch.setattr(guarded_copy, "copy_ranges", cut_and_copy)
        with pytest.raises(rf.DataError, match=r"rows\.bin"):
            next(iter(loader))


@needs_linux
@pytest.mark.parametrize("kind", ["memmap", "mmap", "datasets", "tokens"])
def test_a_cut_within_the_last_page_gives_no_zeros(kind, tmp_path, monkeypatch):
    def cut_and_copy(*given):
        os.truncate(path, size - 100)
        copy(*given)

    feed, copy = MAPPED[kind](path := tmp_path / "rows.bin"), guarded_copy.copy_ranges
    with feed.batch(ROWS).loader() as loader, pytest.raises(rf.DataError, match=r"rows\.bin"):
        size = path.stat().st_size
        monkeypatch.setattr(guarded_copy, "copy_ranges", cut_and_copy)
        next(iter(loader))


def test_an_arrow_file_that_is_cut_after_the_loader_is_made_is_an_exception(tmp_path):
    with rf.read_arrow(path := write_arrow(tmp_path / "rows.arrow")).batch(64).loader() as loader:
        os.truncate(path, 5000)
        with pytest.raises(rf.DataError, match=r"rows\.arrow"):
            list(loader)


def test_views_of_a_memmap_with_any_strides_give_their_rows(tmp_path):
    cube, rng = raw(tmp_path / "a").reshape(64, 32, 256), np.random.default_rng(0)
    views = [cube.T, cube[::-1, ::-3, 100::-1], cube[:, :, ::40], cube[:, 3, 5], cube[:, :0]]
    views += [cube.transpose(1, 0, 2), cube.view(">i4"), np.broadcast_to(cube[:, :1], cube.shape)]
    for view in views:
        rows = rng.permutation(len(view))[:9]
        taken = rf.from_arrays({"x": view})._recipe.source.take(rows).columns["x"]
        assert np.array_equal(taken, view[rows])
    nested = rf.Ragged(cube[:, 0, :3], [[0, 2, 2, 3], [0, 60, 61, 64]])
    feed = rf.from_arrays({"x": nested})
    assert read(feed)["x"] == nested.to_list()

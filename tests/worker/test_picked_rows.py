"""A large value is copied once on its way to a function, which gets what a gather would give it."""

import zlib

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.columns.block import Block
from raydata_feed.worker.picked_rows import pick
from tests.worker.test_large_rows import ROW_BYTES, peak_rows

ROWS = 24


def columns(nulls=()):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(100 + n, 120, 3), dtype="uint8") for n in range(ROWS)]
    return {
        "n": np.arange(ROWS),
        "x": np.asfortranarray(rng.random((ROWS, 64, 128), "float32")),
        "name": [f"row {n}" for n in range(ROWS)],
        "image": [None if n in nulls else image for n, image in enumerate(images)],
    }


def table(nulls=()):
    return rf.from_arrays(columns(nulls), schema={"image": rf.pixels()})


def shards(folder, nulls=()):
    table(nulls).write_recordio(folder, num_workers=0, rows_per_shard=3)
    return rf.read_recordio(folder)


def described(row):
    """Describe the sample, and then spoil its arrays."""
    arrays = [value for value in row.values() if isinstance(value, np.ndarray)]
    text = repr([list(row), row["n"], row["name"], [(a.shape, zlib.crc32(a)) for a in arrays]])
    for array in arrays:
        array[...] = 0
    return {"n": row["n"], "text": text}


FEEDS = {
    "arrays": lambda _: table().subset(range(3, 20)).shuffle().map(described),
    "only a filter": lambda _: table().filter(lambda row: row["n"] % 3).map(described),
    "windows": lambda at: shards(at).shuffle(window_bytes=10**6).map(described),
    "nulls": lambda at: shards(at, nulls=[5]).shuffle(window_bytes=10**6).map(described),
    "a phase": lambda at: shards(at).map(described).filter(lambda row: row["n"] % 3),
}


@pytest.mark.filterwarnings("ignore:the shuffle's window")
@pytest.mark.parametrize("name", FEEDS)
def test_a_function_gets_its_own_copy_of_the_right_values(name, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.sources.recordio._GROUP_BYTES", 2**18)
    whole = columns([5] if name == "nulls" else [])
    whole["x"] = np.ascontiguousarray(whole["x"])
    rows = [{field: whole[field][n] for field in whole} for n in range(ROWS)]
    wanted = [described(row)["text"] for row in rows]
    with FEEDS[name](tmp_path / "shards").batch(5).loader(0) as loader:
        batches = [*loader, *loader]
    assert len(batches) > 6
    for batch in batches:
        assert list(batch["text"]) == [wanted[n] for n in batch["n"]]


def test_large_rows_are_not_gathered_for_a_function():
    feed = rf.from_arrays({"x": np.ones((ROWS, ROW_BYTES), "uint8")}).shuffle()
    with feed.map(lambda row: {"y": row["x"][0]}).batch(ROWS).loader(0) as loader:
        list(loader)
        assert peak_rows(lambda: list(loader)) < 4


def test_a_block_that_holds_no_wanted_row_needs_no_columns():
    large = np.random.default_rng(0).random((3, 2**13))
    blocks = [Block({}, np.arange(2)), Block({"x": large}, np.arange(2, 5))]
    picked = pick(blocks, np.array([0, 2, 5]), np.array([4, 2]))
    assert picked.ids.tolist() == [4, 2]
    assert np.array_equal([sample["x"] for sample in picked.samples()], large[[2, 0]])

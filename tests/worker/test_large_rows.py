"""The probe and the first blocks hold few rows if those are large, and the types stay the same."""

import tracemalloc

import numpy as np
import pytest

import raydata_feed as rf
from tests.promises import numbers

ROW_BYTES, ROWS = 2**20, 34


@pytest.fixture(autouse=True)
def rows_are_large(monkeypatch):
    for name in "worker.first_rows", "worker.row_schema", "scheduler.planners.phase":
        monkeypatch.setattr(f"raydata_feed.{name}.FEW_BYTES", ROW_BYTES // 2)
    monkeypatch.setattr("raydata_feed.scheduler.planners.phase._MOST_KEPT_BYTES", 2 * ROW_BYTES)


def large(n):
    """Only row 31 shows that `x` is a float, and row 32 comes too late to show anything."""
    return {"x": 0.5 if n == 31 else 1, "y": 2.0 if n == 32 else 2, "data": bytes(ROW_BYTES)}


class Items:
    def __len__(self):
        return ROWS

    def __getitem__(self, n):
        return large(n)


def files(folder):
    for n in range(ROWS):
        (folder / f"{n:02}").write_bytes(bytes(ROW_BYTES))
    return rf.read_files(folder).map(lambda row: large(int(row["path"])) | {"data": row["data"]})


def made():
    return numbers(ROWS).map(lambda row: large(row["n"]))


FEEDS = {
    "items": lambda _: rf.from_items(Items()),
    "generator": lambda _: rf.from_generator(lambda: map(large, range(ROWS))),
    "files": files,
    "map": lambda _: made(),
    "filter": lambda _: made().filter(len).take(33),
    "mix": lambda _: rf.mix([made()], [1], ROWS).map(dict),
}


def peak_rows(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / ROW_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FEEDS)
def test_the_probe_holds_few_rows_and_finds_the_types_of_the_first_32(name, tmp_path):
    feed = FEEDS[name](tmp_path)
    assert peak_rows(lambda: feed.schema) < 16
    assert feed.schema == {"x": rf.dense("float64"), "y": rf.dense("int64"), "data": rf.binary()}


def test_blocks_are_short_at_first_and_after_one_that_lost_its_rows():
    def load():
        feed = numbers(ROWS).map(lambda row: {**row, "data": np.zeros(ROW_BYTES, "uint8")})
        with feed.filter(lambda row: row["n"] > 2).batch(1).loader(0) as loader:
            assert next(iter(loader))["n"] == [3]

    assert peak_rows(load) < 12

"""Copying from several arrays at once gives the same rows as indexing their join."""

import mmap
import weakref
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.columns import buffers
from raydata_feed.columns.arrow import to_arrow
from raydata_feed.columns.block import Block, by_part, gather, join
from raydata_feed.columns.buffers import rows_of, stretches_of
from raydata_feed.columns.column import Compound, Nested, offsets_of
from tests.promises import read


@pytest.fixture
def validated(monkeypatch):
    """Make Arrow validate each array that is made from buffers, and collect their types."""
    types = []

    def from_buffers(kind, *arguments):
        array = pa.Array.from_buffers(kind, *arguments)
        array.validate(full=True)
        types.append(kind)
        return array

    checking = {**vars(pa), "Array": SimpleNamespace(from_buffers=from_buffers)}
    monkeypatch.setattr(buffers, "pa", SimpleNamespace(**checking))
    return types


def arrays_of(rng):
    """Return arrays at any address: in one buffer or apart, unaligned, strided or read-only."""
    dtype = np.dtype(rng.choice(["u1", "i2", "f4", "i8", "?", "c16", "M8[s]"]))
    shape, arrays = [(), (), (3,), (2, 5), (0,), (700,)][rng.integers(6)], []
    for _ in range(rng.integers(1, 5)):
        values = rng.integers(0, 100, (rng.integers(1, 40), *shape)).astype(dtype)
        shift = int(rng.integers(8))
        moved = np.frombuffer(bytes(shift) + values.tobytes(), dtype, offset=shift)
        arrays.append([values, values[::-1], moved.reshape(values.shape)][rng.integers(3)])
    return arrays


@pytest.mark.parametrize("page_bits", [5, 30])
def test_rows_and_stretches_equal_those_of_indexing(page_bits, validated, monkeypatch):
    monkeypatch.setattr(buffers, "_PAGE_BITS", page_bits)
    rng = np.random.default_rng(page_bits)
    for _ in range(400):
        arrays = arrays_of(rng)
        offsets, joined = offsets_of(list(map(len, arrays))), np.concatenate(arrays)
        rows = rng.integers(len(joined), size=rng.integers(1, 20))
        got = rows_of(arrays, by_part(offsets, rows))
        np.testing.assert_array_equal(got, joined[rows], strict=True)
        owners = rng.integers(len(arrays), size=rng.integers(20))
        lengths = np.diff(offsets)[owners]
        starts = (rng.random(len(owners)) * (lengths + 1)).astype(np.int64)
        stops = np.minimum(starts + rng.integers(rng.integers(1, 20), size=len(owners)), lengths)
        parts = [arrays[o][a:b] for o, a, b in zip(owners, starts, stops, strict=True)]
        got = stretches_of(arrays, owners, starts, stops)
        np.testing.assert_array_equal(got, np.concatenate([joined[:0], *parts]), strict=True)
    assert len(validated) > 50


def block_of(rng, rows):
    def lists(count, most, items):
        offsets = offsets_of(rng.integers(most + 1, size=count))
        return Nested("sequence", offsets, items(int(offsets[-1])))

    def tokens(count, most=30):
        return lists(count, most, lambda n: rng.integers(999, size=n).astype("u2"))

    columns = {
        "dense": rng.random((rows, 3)),
        "tiny": tokens(rows, 2),
        "tokens": tokens(rows),
        "nested": lists(rows, 3, tokens),
        "sparse": lists(rows, 3, lambda n: Compound(rf.sparse(999), {"indices": tokens(n)})),
    }
    return Block(columns, rng.integers(2**50, size=rows))


@pytest.mark.parametrize("seed", range(20))
def test_a_gather_equals_a_take_from_the_join(seed, validated):
    rng = np.random.default_rng(seed)
    sizes = [*rng.choice([0, 1, 7, 900], rng.choice([2, 9, 300 if seed < 6 else 3])), 3]
    blocks = [block_of(rng, size) for size in sizes]
    rows = rng.integers(sum(sizes), size=rng.choice([2, 50, 5000]))
    got, wanted = gather(blocks, offsets_of(sizes), rows), join(blocks).take(rows)
    assert got.ids.tolist() == wanted.ids.tolist()
    for name, column in wanted.columns.items():
        assert to_arrow(got.columns[name]).equals(to_arrow(column)), name


@pytest.mark.parametrize("readers", [0, 1])
def test_shuffled_shards_with_rows_of_a_megabyte(tmp_path, readers):
    def row(n):
        data = np.random.default_rng(n).bytes(2**20 + n)
        return {"n": n, "bytes": data, "dense": np.frombuffer(data, np.uint8, 2**20)}

    rf.from_items(list(map(row, range(40)))).write_recordio(tmp_path, num_workers=0)
    seen = []
    with rf.read_recordio(tmp_path).shuffle().batch(6).loader(readers) as loader:
        for batch in loader:
            for n, data, dense in zip(*batch.values(), strict=True):
                assert data == row(n)["bytes"]
                assert dense.tobytes() == data[: 2**20]
                seen.append(n)
    assert seen != sorted(seen) == list(range(40))


def test_the_distance_between_arrays_is_not_reserved():
    """A buffer that spans the gap between the arrays would fail under `ulimit -v`."""
    arrays = [np.arange(10), np.frombuffer(mmap.mmap(-1, 4096), np.int64)]
    usual = pa.default_memory_pool()
    pa.set_memory_pool(watched := pa.proxy_memory_pool(usual))
    try:
        size = stretches_of(arrays, np.arange(1000) % 2, np.full(1000, 1), np.full(1000, 4)).nbytes
    finally:
        pa.set_memory_pool(usual)
    assert size == 24_000 <= watched.max_memory() < 100_000


def test_a_sample_is_freed_before_the_next_row_runs():
    alive = weakref.WeakValueDictionary()

    def decode(sample):
        alive[sample["n"]] = sample["image"] = np.ones(9)
        return sample

    feed = rf.from_arrays({"n": np.arange(100)}).map(decode).map(lambda _: {"alive": len(alive)})
    assert max(read(feed)["alive"]) <= 2


def test_a_slice_of_fixed_lists_keeps_its_rows_and_names_the_one_with_a_null():
    pairs = pa.array([[0, None], [2, 3], [4, 5], [6, None]], pa.list_(pa.int64(), 2))
    assert read(rf.from_arrays(pa.table({"x": pairs.slice(1, 2)}))) == {"x": [[2, 3], [4, 5]]}
    with pytest.raises(rf.SchemaError, match="row 2"):
        read(rf.from_arrays(pa.table({"x": pairs.slice(1)})))

"""Copies from several arrays at once, beside plain indexing of their join."""

import mmap
import weakref

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.columns.buffers import rows_of, stretches_of
from tests.promises import read


def arrays_of(rng):
    """At any address: within one buffer or apart, unaligned, strided or read-only."""
    dtype = np.dtype(rng.choice(["u1", "i2", "f4", "i8", "?", "c16", "M8[s]"]))
    shape, arrays = [(), (3,), (2, 5), (0,)][rng.integers(4)], []
    for _ in range(rng.integers(1, 5)):
        values = rng.integers(0, 100, (rng.integers(1, 9), *shape)).astype(dtype)
        shift = int(rng.integers(8))
        moved = np.frombuffer(bytes(shift) + values.tobytes(), dtype, offset=shift)
        arrays.append([values, values[::-1], moved.reshape(values.shape)][rng.integers(3)])
    return arrays


@pytest.mark.parametrize("seed", range(4))
def test_rows_and_stretches_equal_those_of_indexing(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        arrays = arrays_of(rng)
        owners = rng.integers(len(arrays), size=rng.integers(20))
        lengths = np.array(list(map(len, arrays)))[owners]
        starts = (rng.random(len(owners)) * lengths).astype(np.int64)
        stops = np.minimum(starts + rng.integers(4, size=len(owners)), lengths)
        for got, ends in [
            (rows_of(arrays, owners, starts), starts + 1),
            (stretches_of(arrays, owners, starts, stops), stops),
        ]:
            parts = [arrays[o][a:b] for o, a, b in zip(owners, starts, ends, strict=True)]
            np.testing.assert_array_equal(got, np.concatenate([arrays[0][:0], *parts]), strict=True)


def test_the_distance_between_arrays_is_not_reserved():
    """That would fail under `ulimit -v`."""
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

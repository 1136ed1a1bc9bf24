"""The memory of batches: it is filled once, reused, and never taken from a user who keeps it."""

import gc
import threading
import time
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydata_feed as rf
from raydata_feed.primitives import batch_memory
from raydata_feed.primitives.batch_memory import BatchMemory, address_of
from raydata_feed.sources.arrays import Arrays
from tests.processes import wait_until

X = np.arange(512 * 4096, dtype=np.int32).reshape(512, 4096)
FEED = rf.from_arrays({"x": X, "ids": rf.Ragged(X.reshape(-1), np.arange(513) * 4096)})
KEEPERS = [
    lambda array: array,
    lambda array: array[1:].T.T,
    lambda array: torch.from_numpy(array)[1:].detach(),
    lambda array: torch.from_numpy(array).view(torch.uint8).numpy(),
    lambda array: torch.from_dlpack(array),
    lambda array: memoryview(array),
    lambda array: pa.array(array.reshape(-1)),
]


@pytest.mark.parametrize("readers", [None, 0, 1])
def test_whatever_is_kept_of_a_batch_stays_as_it_was_while_other_batches_are_overwritten(readers):
    kept, rng = [], np.random.default_rng(0)
    for feed in (FEED.shuffle(), FEED, FEED.cache())[: 1 if readers else 3]:
        with feed.batch(16).loader(readers, prefetch_bytes=2**23) as loader:
            for batch in islice(loader.cycle(), 100):
                for array in (batch["x"], batch["ids"].values.reshape(16, -1)):
                    assert np.array_equal(array, X[batch.row_ids])
                    if rng.random() < 0.1:
                        part = KEEPERS[len(kept) % len(KEEPERS)](array)
                        kept.append((part, np.asarray(part).copy()))
                    else:
                        array[:] = -1
    assert len(kept) > len(KEEPERS) and X.min() == 0
    assert all(np.array_equal(np.asarray(part), values) for part, values in kept)


@pytest.mark.parametrize("readers", [None, 0])
def test_a_batch_keeps_the_memory_that_its_rows_were_gathered_into(readers, monkeypatch):
    def noted(source, ids):
        block = take(source, ids)
        for array in (block.columns["x"], block.columns["ids"].items.reshape(len(ids), -1)):
            gathered.update(zip(map(address_of, array), ids.tolist(), strict=True))
        return block

    gathered, take, addresses = set(), Arrays.take, set()
    monkeypatch.setattr(Arrays, "take", noted)
    with (
        FEED.shuffle().batch(64).loader(readers, framework="torch", prefetch_bytes=2**23) as loader
    ):
        for batch in islice(loader.cycle(), 64):
            addresses.add(batch["x"].data_ptr())
            for tensor in (batch["x"], batch["ids"].values):
                assert (tensor.data_ptr(), int(batch.row_ids[0])) in gathered
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert len(addresses) < 16


def test_a_buffer_is_lent_again_only_when_its_last_view_has_gone():
    memory, shape, dtype = BatchMemory(), (2**10, 2**10), np.dtype("u1")
    first = memory.empty(shape, dtype)
    address, corner = address_of(first), torch.from_numpy(memory.shared(first, 2)[5:])[:, 3]
    del first
    assert address_of(second := memory.empty(shape, dtype)) != address
    del corner
    assert address_of(memory.empty(shape, dtype)) == address != address_of(second)


def test_kept_batches_hold_a_bounded_amount_beside_their_own_bytes(monkeypatch):
    monkeypatch.setattr(batch_memory, "_MOST_SHARED_BYTES", 2**23)
    tracemalloc.start()
    try:
        with FEED.select("x").shuffle().batch(4).loader(0) as loader:
            kept = [batch["x"] for batch in islice(loader.cycle(), 0, 2048, 64)]
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(kept) == 32 and held < 20 * 2**20  # A block for each would be 128 MiB.


def test_rows_from_a_reader_are_copied_out_during_the_trainers_step(monkeypatch):
    def noted(memory, shape, dtype):
        threads.add(threading.current_thread().name)
        return empty(memory, shape, dtype)

    def is_copied_ahead():
        batch = next(batches)
        time.sleep(0.005)
        assert np.array_equal(batch["x"], X[batch.row_ids])
        return "raydata_feed prefetcher" in threads

    threads, empty = set(), BatchMemory.empty
    monkeypatch.setattr(BatchMemory, "empty", noted)
    with FEED.select("x").shuffle().batch(64).loader(1) as loader:
        batches = loader.cycle()
        wait_until(is_copied_ahead)

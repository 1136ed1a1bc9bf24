import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.plan.batches import Batching, Share
from raydata_feed.plan.keys import key_of
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.windows import Shuffle, cut_windows
from tests.promises import epochs, ids_of, numbers, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")


@pytest.mark.parametrize("size", [0, 1, 2, 1000, 2**14, 2**14 + 1, 2**16, 100_003])
def test_a_permutation_has_each_row_once_and_an_inverse(size):
    order = Permutation(size, key_of(size))
    assert np.array_equal(np.sort(order.whole()), np.arange(size))
    assert np.array_equal(order.places_of(order.whole()), np.arange(size))


def test_small_orders_are_equally_likely():
    orders = [tuple(Permutation(4, key_of(seed)).whole()) for seed in range(12_000)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 500) ** 2 / 500).sum() < 50  # The 99.9% point of chi-squared is 49.7.


@pytest.mark.parametrize("size", [20_000, 2**20, 1_000_003])
def test_a_large_order_relates_a_row_neither_to_its_place_nor_to_its_neighbour(size):
    tenths = Permutation(size, key_of(1)).whole() * 10 // size
    for other in (np.arange(size) * 10 // size, np.roll(tenths, 1), np.arange(size) % 10):
        counts = np.bincount(tenths * 10 + other, minlength=100)
        assert ((counts - size / 100) ** 2 / (size / 100)).sum() < 130  # 81 degrees of freedom


def test_a_billion_rows_need_no_index():
    rows = Permutation(10**9, 5)[np.arange(9 * 10**8, 9 * 10**8 + 1000)]
    assert len(set(rows)) == 1000
    assert 0 <= rows.min() < 10**7 < 99 * 10**7 < rows.max() < 10**9


def test_neighbouring_seeds_share_no_epoch():
    orders = {
        tuple(numbers(50).shuffle(seed).batch(50).batch_at(0, epoch).row_ids)
        for seed in range(4)
        for epoch in range(4)
    }
    assert len(orders) == 16


@pytest.mark.parametrize("seed", range(30))
def test_windows_hold_each_chunk_once_and_keep_to_their_size(seed):
    rng = np.random.default_rng(seed)
    nbytes = rng.lognormal(5, rng.random() * 2, rng.integers(1, 300)).astype(np.int64)
    limit = int(rng.integers(1, nbytes.sum() + 100))
    windows = cut_windows(nbytes, Shuffle(seed, limit), epoch=seed)
    parts = [windows[number] for number in range(len(windows))]
    assert sorted(np.concatenate(parts)) == list(range(len(nbytes)))
    assert max(nbytes[part].sum() for part in parts) <= limit + nbytes.max()


@pytest.mark.parametrize("seed", range(100))
def test_shares_join_to_the_global_batch(seed):
    rng = np.random.default_rng(seed)
    rows, size, world, devices, micro = rng.integers([1, 1, 1, 1, 0], [200, 40, 9, 4, 6]).tolist()
    sizes = Batching(size).sizes(rows)
    layouts = [Share(rank, world, devices, micro or None).lay_out(sizes) for rank in range(world)]
    joined = [
        row
        for step in range(len(sizes))
        for layout in layouts
        for at in np.flatnonzero(layout.steps == step)
        for row in range(layout.starts[at], layout.starts[at] + layout.valid_rows[at])
    ]
    assert joined == list(range(rows))
    assert len({tuple(layout.steps) for layout in layouts}) == 1
    assert max(layout.valid_rows.max() for layout in layouts) <= (micro or size)


@pytest.mark.parametrize("seed", range(40))
def test_every_row_comes_once_for_any_chunks_batch_and_world(seed, tmp_path):
    rng = np.random.default_rng(seed)
    total = 0
    for number, rows in enumerate(rng.integers(0, 120, rng.integers(1, 6))):
        column = {"n": np.arange(total, total + rows)}
        write_parquet(tmp_path / f"{number}.parquet", column, int(rng.integers(1, 50)))
        total += rows
    feed, wanted = rf.read_parquet(tmp_path), list(range(total))
    if seed % 4:
        feed = feed.shuffle(seed, window_bytes=int(rng.integers(1, 2000)))
    if seed % 3 == 0:
        feed, wanted = feed.filter(lambda row: row["n"] % 3), [n for n in wanted if n % 3]
    if seed % 2:
        feed = feed.map_batches(dict, rows=int(rng.integers(1, 30)))
    size, world, drop_last = int(rng.integers(1, 60)), int(rng.integers(1, 7)), seed % 5 == 0
    feed = feed.batch(size, drop_last=drop_last)
    budget = int(rng.integers(1, 5000))
    ranks = [epochs(feed, rank=r, world_size=world, prefetch_bytes=budget) for r in range(world)]
    rows = [row for step in zip(*ranks, strict=True) for share in step for row in share[3]]
    assert all(row["n"] == row["id"] for row in rows)
    ids = [row["id"] for row in rows]
    assert ids == ids_of(feed.loader(0))
    assert len(set(ids)) == len(ids) == len(wanted) - (len(wanted) % size if drop_last else 0)
    assert set(ids) <= set(wanted)

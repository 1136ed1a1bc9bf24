"""The arithmetic of weights, of `pack` and of `mix`, against plain loops."""

from itertools import pairwise

import numpy as np
import pytest

from raydata_feed.plan.batches import Batching, Share
from raydata_feed.plan.mixing import shares_of, turns_between
from raydata_feed.plan.packing import pack
from raydata_feed.plan.weights import cut_buckets, cut_in_order

SEEDS = range(4)


def cases(seed, count=150):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        weights = rng.integers(rng.integers(1, 30), size=rng.integers(60))
        flags = rng.integers(2, size=2).astype(bool).tolist()
        heavy = str(rng.choice(["skip", "alone", "raise"]))
        yield rng, weights, Batching(0, flags[0], int(rng.integers(1, 40)), False, flags[1], heavy)


def batches_of(cut, first=0):
    return [part.tolist() for part in np.split(cut.order + first, cut.sizes.cumsum())[:-1]]


def by_a_loop(batching, weights):
    batches, budget = [[]], batching.budget
    for row, weight in enumerate(weights):
        if weight > budget and batching.heavy == "skip":
            continue
        held = sum(weights[batches[-1]])
        closes = held + weight > budget
        if batching.overshoot:
            closes = held >= budget or (weight > budget and batching.heavy == "alone")
        batches += [[]] * bool(closes and batches[-1])
        batches[-1].append(row)
    is_short = batching.drop_last and sum(weights[batches[-1]]) < budget
    return batches[:-1] if is_short or not batches[-1] else batches


@pytest.mark.parametrize("seed", SEEDS)
def test_batches_in_order_are_greedy_however_the_rows_arrive(seed):
    for rng, weights, batching in cases(seed):
        made, first, skipped = [], 0, 0
        stops = [*np.sort(rng.integers(len(weights) + 1, size=5)).tolist(), None]
        for stop in stops:
            cut = cut_in_order(batching, weights[first:stop], stop is None)
            made += batches_of(cut, first)
            first, skipped = first + cut.rows, skipped + cut.skipped
        assert made == by_a_loop(batching, weights)
        assert first == len(weights)
        assert skipped == (batching.heavy == "skip") * (weights > batching.budget).sum()


def test_rows_of_no_weight_do_not_make_an_endless_batch():
    weights, batching = np.zeros(200_000, np.int64), Batching(0, budget=5)
    assert cut_in_order(batching, weights, False).sizes.tolist() == [65536] * 3
    assert cut_buckets(batching, weights, True, 0).sizes.max() == 65536


@pytest.mark.parametrize("seed", SEEDS)
def test_buckets_hold_each_row_once_within_the_padded_budget(seed):
    for _, weights, batching in cases(seed):
        batches = batches_of(cut_buckets(batching, weights, False, seed))
        kept = [
            n for n, w in enumerate(weights) if w <= batching.budget or batching.heavy != "skip"
        ]
        assert sorted(row for batch in batches for row in batch) == kept
        for batch in batches:
            rows = len(batch) - batching.overshoot
            assert (
                len(batch) == 1
                or rows * max(weights[batch]) <= batching.budget - batching.overshoot
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_shares_by_weight_join_to_the_batch_and_are_balanced(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        sizes, (world, devices) = rng.integers(1, 30, 4), rng.integers(1, 6, 2).tolist()
        weights = rng.integers(rng.integers(1, 20), size=sizes.sum())
        weights[rng.integers(len(weights))] *= rng.integers(1, 20)
        micro = int(rng.integers(3)) or None
        layouts = [Share(r, world, devices, micro).lay_out(sizes, weights) for r in range(world)]
        assert len({tuple(layout.steps) for layout in layouts}) == 1
        for step, (first, stop) in enumerate(pairwise(np.append(0, sizes.cumsum()))):
            rows, shares = [], []
            for layout in layouts:
                own = layout.steps == step
                pairs = zip(layout.starts[own], layout.valid_rows[own], strict=True)
                mine = [row for start, count in pairs for row in range(start, start + count)]
                assert layout.weights[own].sum() == weights[mine].sum()
                assert layout.global_weights[step] == weights[first:stop].sum()
                assert mine or sizes[step] < world
                assert micro is None or layout.valid_rows.max() <= micro
                rows, shares = rows + mine, [*shares, weights[mine].sum()]
            assert rows == list(range(first, stop))
            assert max(shares) <= np.mean(shares) + weights[first:stop].max()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("splits", [True, False])
def test_packing_is_first_fit_and_places_each_token_once(seed, splits):
    for rng, tokens, _ in cases(seed):
        length = int(rng.integers(1, 30))
        pieces = pack(tokens if splits else np.minimum(tokens, length), length)
        pieces = pieces.of_rows(np.arange(len(pieces)))
        triples = zip(pieces.sequences, pieces.starts, pieces.lengths, strict=True)
        placed = sorted((row, start + t) for row, start, count in triples for t in range(count))
        kept = tokens if splits else np.minimum(tokens, length)
        assert placed == [(row, t) for row, count in enumerate(kept) for t in range(count)]
        assert not pieces.starts[tokens[pieces.sequences] <= length].any()
        bins = []
        for size in sorted(pieces.lengths, reverse=True):
            at = next((n for n, used in enumerate(bins) if used + size <= length), len(bins))
            bins[at : at + 1] = [sum(bins[at : at + 1]) + size]
        used = [pieces.lengths[start:stop].sum() for start, stop in pairwise(pieces.offsets)]
        assert sorted(used) == sorted(bins)


@pytest.mark.parametrize("is_drawn", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_turns_are_even_and_the_same_from_any_start(seed, is_drawn):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        weights = [1.0, *(rng.integers(4, size=rng.integers(6)) * rng.random()).tolist()]
        rows = int(rng.integers(1, 400))
        shares = shares_of(weights, rows)
        assert np.abs(np.array(weights) / sum(weights) * rows - shares).max() < 1
        keys = rng.integers(2**64, size=len(shares), dtype=np.uint64) if is_drawn else None
        turns = turns_between(shares, 0, rows, keys)[1]
        assert np.bincount(turns, minlength=len(shares)).tolist() == list(shares)
        start, stop = np.sort(rng.integers(rows + 1, size=2)).tolist()
        before, part = turns_between(shares, start, stop, keys)
        assert part.tolist() == turns[start:stop].tolist()
        assert before.tolist() == np.bincount(turns[:start], minlength=len(shares)).tolist()
        due = np.array(shares) * (stop - start) / rows
        most = (1 + len(shares) / 2) * (1 + is_drawn)
        assert np.abs(np.bincount(part, minlength=len(shares)) - due).max() <= most

"""The arithmetic of batches by weight: in the rows' order, or in buckets of similar weight."""

from typing import NamedTuple

import numpy as np

from raydata_feed.plan.batches import Batching
from raydata_feed.plan.permutation import Ints, Permutation

_SPAN_BATCHES, _FEWEST_SPAN_BATCHES = 128, 8
_MOST_SPAN_ROWS = 2**20
_WEIGHTLESS_ROWS = 2**16
"""However little they weigh, a batch has at most this many rows, or as many as its budget."""


class BatchCut(NamedTuple):
    """Batches cut from the first of some weighed rows, with a count of the skipped rows."""

    rows: int
    """This many of the first rows are used up, including skipped and dropped ones."""
    order: Ints
    """These are the indices of the rows that are in a batch, one batch after another."""
    sizes: Ints
    skipped: int


def span_rows(totals: Ints, weight: int, least_weight: int, most_bytes: int) -> int | None:
    """Return the row count of the span that starts here, or None if more rows are needed to tell.

    `totals` has the running totals of the rows' weights and of their bytes. The span ends when it
    reaches `weight`, or when it has reached both `most_bytes` and `least_weight`.
    """
    weights, nbytes = totals
    enough, least = weights.searchsorted([weights[0] + weight, weights[0] + least_weight]).tolist()
    rows = min(
        enough, max(least, int(nbytes.searchsorted(nbytes[0] + most_bytes))), _MOST_SPAN_ROWS
    )
    return rows if rows < len(weights) else None


def bucket_span_rows(batching: Batching, totals: Ints, most_bytes: int) -> int | None:
    """Return how many rows are bucketed together next, or None if more are needed to tell."""
    if budget := batching.budget:
        return span_rows(totals, _SPAN_BATCHES * budget, _FEWEST_SPAN_BATCHES * budget, most_bytes)
    size, nbytes = batching.size, totals[1]
    batches = -(-int(nbytes.searchsorted(nbytes[0] + most_bytes)) // size)
    rows = size * min(max(batches, _FEWEST_SPAN_BATCHES), _SPAN_BATCHES)
    return rows if rows < len(nbytes) else None


def cut_in_order(batching: Batching, weights: Ints, is_end: bool) -> BatchCut:
    """Return the batches that no later row could change, or all of them if `is_end`."""
    if not batching.budget:
        sizes = batching.sizes(
            len(weights) if is_end else len(weights) // batching.size * batching.size
        )
        order = np.arange(sizes.sum())
        return BatchCut(len(weights) if is_end else len(order), order, sizes, 0)
    kept = _kept(batching, weights)
    ends = _ends_in_order(batching, weights[kept], is_end)
    rows = len(weights) if is_end or ends[-1] == len(kept) else int(kept[ends[-1]])
    return BatchCut(rows, kept[: ends[-1]], np.diff(ends), rows - int(kept.searchsorted(rows)))


def _kept(batching: Batching, weights: Ints) -> Ints:
    if batching.heavy == "skip":
        return np.flatnonzero(weights <= batching.budget)
    return np.arange(len(weights))


def _ends_in_order(batching: Batching, weights: Ints, is_end: bool) -> list[int]:
    budget, count = batching.budget, len(weights)
    totals, most_rows = np.concatenate([[0], weights.cumsum()]), max(budget, _WEIGHTLESS_ROWS)
    alone = np.flatnonzero(weights > budget) if batching.heavy == "alone" else weights[:0]
    ends = [0]
    while (start := ends[-1]) < count:
        full = totals.item(start) + budget
        if batching.overshoot:
            stop = int(totals.searchsorted(full))
            if (heavy := int(alone.searchsorted(start))) < len(alone):
                stop = min(stop, alone.item(heavy))
        else:
            stop = int(totals.searchsorted(full, "right")) - 1
            stop += stop == count  # The next row may fit too.
        stop = min(max(stop, start + 1), start + most_rows)
        if stop > count and (not is_end or (batching.drop_last and totals[-1] < full)):
            break
        ends.append(min(stop, count))
    return ends


def cut_buckets(batching: Batching, weights: Ints, is_last: bool, key: int) -> BatchCut:
    """Cut one span into batches of rows with similar weights, in an order that `key` decides.

    `is_last` says that the epoch ended before the span was full.
    """
    kept = _kept(batching, weights)
    skipped, drops = len(weights) - len(kept), is_last and batching.drop_last
    # The short batch has the lightest rows, and those must not be dropped in every epoch.
    if drops and batching.size:
        kept = kept[: len(kept) // batching.size * batching.size]
    order = kept[heaviest_first(weights[kept])]
    room = batching.sizes(len(kept)) if batching.size else _padded_sizes(batching, weights[order])
    sizes = np.diff(np.minimum(room.cumsum(), len(kept)), prepend=0)
    turns = Permutation(len(sizes), key).whole()
    if drops and len(turns) and sizes[turns[-1]] < room[turns[-1]]:
        turns = turns[:-1]
    starts = (sizes.cumsum() - sizes)[turns]
    return BatchCut(len(weights), order[stretches(starts, sizes[turns])], sizes[turns], skipped)


def _padded_sizes(batching: Batching, falling: Ints) -> Ints:
    """Return how many rows each batch has room for, if each counts as much as its heaviest."""
    budget, sizes, start = batching.budget, [], 0
    while start < len(falling):
        size = max(budget, _WEIGHTLESS_ROWS)
        if heaviest := falling.item(start):
            size = max(-(-budget // heaviest) if batching.overshoot else budget // heaviest, 1)
        sizes.append(size)
        start += size
    return np.array(sizes, np.int64)


def heaviest_first(weights: Ints) -> Ints:
    """Return the indices that sort the weights from high to low. Equal ones keep their order."""
    lightness = weights.max(initial=0) - weights
    # A small type makes the stable sort a radix sort.
    return np.argsort(lightness.astype(np.min_scalar_type(lightness.max(initial=0))), kind="stable")


def stretches(starts: Ints, sizes: Ints) -> Ints:
    """Return the ranges `start` to `start + size`, for each start and size, as one array."""
    ends = sizes.cumsum()
    numbers: Ints = (starts - ends + sizes).repeat(sizes) + np.arange(ends[-1] if len(ends) else 0)
    return numbers

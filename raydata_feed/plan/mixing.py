"""The arithmetic of a mix: each feed's share of an epoch, and which feed gives each row."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.keys import keys_of
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.weights import stretches


def shares_of(weights: Sequence[float], rows: int) -> tuple[int, ...]:
    """Divide `rows` by weight into whole numbers. The largest remainders are rounded up."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) / total * rows for weight in weights]
    by_remainder = sorted(range(len(exact)), key=lambda part: -(exact[part] % 1))
    rounded_up = set(by_remainder[: rows - sum(map(int, exact))])
    return tuple(int(share) + (part in rounded_up) for part, share in enumerate(exact))


def turns_between(
    shares: Sequence[int], start: int, stop: int, keys: npt.NDArray[np.uint64] | None = None
) -> tuple[Ints, Ints]:
    """Return how many rows each feed has given before place `start`, and the feed at each place.

    A feed's row k is due between the times k / share and (k + 1) / share of the epoch, so its count
    keeps close to its share in every stretch. With a key for each feed that time is drawn at
    random, and with none it is the middle.
    """
    counts, margin = np.array(shares, np.int64), len(shares) + 1
    early, late = (start - margin) / counts.sum(), (stop + margin) / counts.sum()
    firsts = np.clip(np.floor(early * counts), 0, counts).astype(np.int64)
    sizes = np.clip(np.ceil(late * counts), 0, counts).astype(np.int64) - firsts
    feeds, rows = np.arange(len(counts)).repeat(sizes), stretches(firsts, sizes)
    fractions = 0.5 if keys is None else (keys_of(keys[feeds], rows) >> np.uint64(32)) / 2.0**32
    turns = feeds[((rows + fractions) / counts[feeds]).argsort(kind="stable")]
    skipped = start - int(firsts.sum())
    before = firsts + np.bincount(turns[:skipped], minlength=len(counts))
    return before, turns[skipped : skipped + stop - start]


def by_feed(turns: Ints) -> tuple[Ints, dict[int, slice]]:
    """Return the indices of these turns sorted by feed, and where each feed that has any is."""
    counts = np.bincount(turns)
    feeds, stops = np.flatnonzero(counts), counts.cumsum()
    slices = map(slice, (stops - counts)[feeds].tolist(), stops[feeds].tolist())
    return turns.argsort(kind="stable"), dict(zip(feeds.tolist(), slices, strict=True))


def start_in_version_1(share: int, rows: int | None, epoch: int) -> tuple[int, int]:
    """Return the pass over a feed, and the row of it, with which state version 1 began an epoch.

    Only the epoch that such a state was saved in starts there. `rows` is None for a feed whose
    positions cannot be computed.
    """
    if rows is None:
        return epoch * 2**40, 0
    if share >= rows:
        return epoch * -(-share // rows), 0
    number, turn = divmod(epoch, -(-rows // share))
    return number, min(turn * share, rows - share)

"""The mix cutter: whose turn each place is, and which passes over a feed an epoch reads."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from raydata_feed.plan.permutation import Ints

_MOST_PASSES = 2**40


def shares_of(weights: Sequence[float], rows: int) -> tuple[int, ...]:
    """Whole numbers that add up to `rows`. The largest remainders are rounded up."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) / total * rows for weight in weights]
    by_remainder = sorted(range(len(exact)), key=lambda part: -(exact[part] % 1))
    rounded_up = set(by_remainder[: rows - sum(map(int, exact))])
    return tuple(int(share) + (part in rounded_up) for part, share in enumerate(exact))


def turns_between(shares: Sequence[int], start: int, stop: int) -> tuple[Ints, Ints]:
    """How many rows each feed has given before place `start`, and the feed at each place from it.

    A feed's rows lie evenly over the epoch: its row k is due at the time (k + 1/2) / share.
    """
    counts, margin = np.array(shares, np.int64), len(shares) + 1
    early, late = (start - margin) / counts.sum(), (stop + margin) / counts.sum()
    firsts, lasts = (
        np.clip(np.ceil(time * counts - 0.5), 0, counts).astype(np.int64) for time in (early, late)
    )
    times = [(np.arange(a, b) + 0.5) / n for a, b, n in zip(firsts, lasts, counts, strict=True)]
    turns = np.arange(len(counts)).repeat(lasts - firsts)[
        np.concatenate(times).argsort(kind="stable")
    ]
    skipped = start - int(firsts.sum())
    before = firsts + np.bincount(turns[:skipped], minlength=len(counts))
    return before, turns[skipped : skipped + stop - start]


def first_row(share: int, rows: int | None, epoch: int) -> tuple[int, int]:
    """The pass over a feed with which an epoch begins, and the row of it.

    Epochs that need only part of a feed divide a pass among them. The last of them starts early
    enough to end with the pass, so that it repeats no row of its own.
    """
    if rows is None:
        return epoch * _MOST_PASSES, 0
    if share >= rows:
        return epoch * -(-share // rows), 0
    number, turn = divmod(epoch, -(-rows // share))
    return number, min(turn * share, rows - share)

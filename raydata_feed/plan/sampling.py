"""The arithmetic of `sample`: which rows an epoch draws, and how often.

The rows lie end to end on a line, each as long as its expected count, and the draws are points one
unit apart from a random start. So a row's count is its expectation, rounded up or down. This is
systematic sampling. The rows take a new order on the line in each epoch, or else data that repeats
with some period would be drawn in step with it.

Lengths are whole numbers, so that all processes agree and a row of weight 0 is never drawn.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.keys import key_of, keys_of
from raydata_feed.plan.permutation import Ints, Permutation

ROW_BITS = 40
"""An epoch draws fewer than 2 to the power of this many rows."""
_LINE_BITS = 52
"""A float holds every length on a line of this many bits."""
_GROUP_BITS = 16
_AT_ONCE = 2**20


def unit_of(rows: int) -> int:
    """Return the distance between two draws of an epoch of that many."""
    return 1 << (_LINE_BITS - rows.bit_length())


def bounds_of(weights: npt.NDArray[np.number], length: int) -> Ints:
    """Divide a line of that length by weight, and return where each part starts, and the end."""
    totals = np.zeros(len(weights) + 1)
    totals[1:] = weights
    np.cumsum(totals, out=totals)
    total, bounds = totals[-1], totals.view(np.int64)
    for start in range(0, len(totals), _AT_ONCE):
        some = totals[start : start + _AT_ONCE]
        bounds[start : start + _AT_ONCE] = np.rint(some / total * length)
    return bounds


@dataclass(frozen=True)
class Draws:
    """The draws that fall on the stretch of the line where one window's rows lie."""

    count: int
    length: int
    """This is the length of the stretch."""
    first: int
    """The first draw is this far into it."""
    unit: int
    key: int
    """It decides the order of the rows on the stretch."""


def draws_of(weights: npt.NDArray[np.number], rows: int, key: int) -> list[Draws]:
    """Divide an epoch's `rows` draws among windows with these total weights."""
    unit = unit_of(rows)
    bounds = bounds_of(weights, rows * unit)
    counts, firsts = np.divmod(key % unit - bounds, unit)
    each = zip((-np.diff(counts)).tolist(), np.diff(bounds).tolist(), firsts.tolist(), strict=False)
    return [Draws(*own, unit, key_of(key, window)) for window, own in enumerate(each)]


class Line:
    """One window's rows in their random order on the line, which needs no table of all rows.

    Up to 65,536 groups of neighbouring rows are shuffled. Within a group, the two halves change
    places or not, and so on within each half.
    """

    def __init__(self, bounds: Ints, draws: Draws) -> None:
        """Row i reaches from `bounds[i]` to `bounds[i + 1]` before the rows change their order."""
        self._bounds, self.draws, rows = bounds, draws, len(bounds) - 1
        self._levels = max((rows - 1).bit_length() - _GROUP_BITS, 0)
        groups = -(-rows >> self._levels)
        self._firsts = Permutation(groups, draws.key).whole() << self._levels
        stops = self._at(self._firsts + (1 << self._levels))
        self._ends = (stops - bounds[self._firsts]).cumsum()
        self._shifts = stops - self._ends

    def rows_at(self, numbers: Ints) -> Ints:
        """Return the row that each of these draws falls on."""
        points = self.draws.first + numbers * self.draws.unit
        groups = self._ends.searchsorted(points, "right")
        rows: Ints = self._firsts[groups]
        points += self._shifts[groups]
        for level in reversed(range(self._levels)):
            half = 1 << level
            start, middle, stop = (self._at(rows + part * half) for part in range(3))
            swaps = (keys_of(self.draws.key, ~(rows + half)) >> np.uint64(63)).view(np.int64)
            points += swaps * (middle - start)
            points -= (points >= stop) * (stop - start)
            rows += (points >= middle) * half
        return rows

    def _at(self, rows: Ints) -> Ints:
        return self._bounds.take(rows, mode="clip")

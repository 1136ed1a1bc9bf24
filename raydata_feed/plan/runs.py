"""`Run`: consecutive rows of an epoch, and the recipe for getting them."""

import bisect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_feed.plan.permutation import Ints, Permutation, Reordering


@dataclass(frozen=True)
class Window:
    epoch: int
    number: int
    rows: int
    following: int
    """The number of the next window."""


@dataclass(frozen=True, eq=False)
class Run:
    """Row i has place `places[i]` in its window, and is row `order[index[i]]` of `blocks` joined.

    With no blocks, the rows are those of a source with random access.
    """

    window: Window
    places: range | Ints
    index: range | Ints
    blocks: tuple[Any, ...] = ()
    offsets: Ints | None = None
    order: Permutation | Reordering | None = None

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> "Run":
        return replace(self, places=self.places[rows], index=self.index[rows])

    def count_before(self, place: int) -> int:
        return bisect.bisect_left(self.places, place)

    def whole_spans(self, rows: int, span: int) -> int:
        """The least count of `rows` or more that ends with a span, or with the run."""
        last = int(self.places[min(rows, len(self)) - 1])
        return self.count_before((last // span + 1) * span)

    def places_of(self, rows: Ints) -> Ints:
        return _pick(self.places, rows)

    def sources_of(self, rows: Ints) -> Ints:
        index = _pick(self.index, rows)
        return index if self.order is None else self.order[index]


def _pick(values: range | Ints, rows: Ints) -> Ints:
    return rows + values.start if isinstance(values, range) else values[rows]


def split_runs(runs: list[Run], rows: int) -> tuple[list[Run], list[Run]]:
    """The runs that hold the first `rows` rows, and those that hold the rest."""
    head: list[Run] = []
    for number, run in enumerate(runs):
        if len(run) > rows:
            return [*head, run[:rows]] if rows else head, [run[rows:], *runs[number + 1 :]]
        head.append(run)
        rows -= len(run)
    return head, []


def places_after(runs: list[Run], counts: Ints) -> tuple[Ints, Ints]:
    """The window and place at which reading goes on after each of these rising counts of rows."""
    windows, places, start = np.empty_like(counts), np.empty_like(counts), 0
    for run in runs:
        here = slice(*np.searchsorted(counts, [start, start + len(run)], "right"))
        after = run.places_of(counts[here] - 1 - start) + 1
        ended = after == run.window.rows
        windows[here] = np.where(ended, run.window.following, run.window.number)
        places[here] = np.where(ended, 0, after)
        start += len(run)
    return windows, places

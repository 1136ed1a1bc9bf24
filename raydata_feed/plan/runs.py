"""`Run`: consecutive rows of an epoch, and the recipe for getting them."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from raydata_feed.plan.permutation import Ints, Permutation, Reordering
from raydata_feed.plan.position import Position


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

    With a `maker`, they are the rows that its `take` makes from the blocks. With neither, they are
    those of a source with random access.
    """

    window: Window
    places: range | Ints
    index: range | Ints
    blocks: tuple[Any, ...] = ()
    offsets: Ints | None = None
    order: Permutation | Reordering | None = None
    maker: Any = None
    sizes: Ints | None = None
    """Once they are weighed: the rows' weights, above their bytes."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> "Run":
        sizes = None if self.sizes is None else self.sizes[:, rows]
        return replace(self, places=self.places[rows], index=self.index[rows], sizes=sizes)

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


def passed(run: Run, start: Position, span: int = 1) -> int:
    """How many of the run's rows come before the span that holds `start`."""
    is_start = (run.window.epoch, run.window.number) == (start.epoch, start.window)
    return run.count_before(start.place // span * span) if is_start else 0


def join_runs(first: Run, second: Run) -> Run:
    """Neighbours of one window, whose rows lie in their blocks in order."""
    assert first.offsets is not None and second.offsets is not None
    assert first.order is None and second.order is None
    rows = np.arange(len(first)), np.arange(len(second))
    places = np.concatenate([first.places_of(rows[0]), second.places_of(rows[1])])
    later = second.sources_of(rows[1]) + first.offsets[-1]
    index = np.concatenate([first.sources_of(rows[0]), later])
    sizes = np.concatenate([np.diff(first.offsets), np.diff(second.offsets)])
    # Blocks that are used up are let go, or a chain of joins would hold the whole window.
    is_used = (sizes > 0) & (np.cumsum(sizes) > index[0])
    is_used[-1] |= not is_used.any()
    blocks = tuple(compress(first.blocks + second.blocks, is_used))
    offsets = np.concatenate([[0], np.cumsum(sizes[is_used])])
    return Run(first.window, places, index - sizes[~is_used].sum(), blocks, offsets)


def coalesced(runs: Sequence[Run]) -> list[Run]:
    """With neighbours that were cut from one run of a source with random access joined again."""
    joined = list(runs[:1])
    for run in runs[1:]:
        last, before, after = joined[-1], joined[-1].places, run.places
        is_plain = run.offsets is None and run.maker is None and run.window == last.window
        if (
            is_plain
            and isinstance(before, range)
            and isinstance(after, range)
            and before.stop == after.start
        ):
            rows = range(before.start, after.stop)
            joined[-1] = replace(last, places=rows, index=rows, sizes=None)
        else:
            joined.append(run)
    return joined


def split_runs(runs: list[Run], rows: int) -> tuple[list[Run], list[Run]]:
    """The runs that hold the first `rows` rows, and those that hold the rest."""
    head: list[Run] = []
    for number, run in enumerate(runs):
        if len(run) > rows:
            return [*head, run[:rows]] if rows else head, [run[rows:], *runs[number + 1 :]]
        head.append(run)
        rows -= len(run)
    return head, []


def places_after(runs: Sequence[Run], counts: Ints) -> tuple[Ints, Ints]:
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

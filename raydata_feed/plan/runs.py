"""`Run`, which is some consecutive rows of an epoch and says how to get them."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Protocol

import numpy as np

from raydata_feed.plan.permutation import Ints, Permutation, Reordering
from raydata_feed.plan.position import Position, ResumePoints


@dataclass(frozen=True)
class Window:
    """The rows that are shuffled together. Each has a place, which is its index in that order."""

    epoch: int
    number: int
    rows: int
    following: int
    """The number of the next window."""


class Builder(Protocol):
    """It makes rows, such as packed ones, from the blocks of other rows."""

    def take(self, indices: Ints, worker: Any, inputs: Sequence[Any]) -> Any:
        """Return a block with those of its rows."""


@dataclass(frozen=True, eq=False)
class Run:
    """Some consecutive rows of one window, and where their values are.

    Row i has place `places[i]` in its window, and is row `order[index[i]]` of `blocks` joined. With
    a `builder`, the rows are those that its `take` makes from the blocks. With neither blocks nor a
    builder, they are rows of a source with random access.
    """

    window: Window
    places: range | Ints
    index: range | Ints
    blocks: tuple[Any, ...] = ()
    offsets: Ints | None = None
    order: Permutation | Reordering | None = None
    builder: Builder | None = None
    sizes: Ints | None = None
    """Once the rows are weighed, it has shape (2, rows): weights in row 0, and bytes in row 1."""
    siblings: Ints | None = None
    """Right after a step that makes several rows of one, it numbers the rows that share a place."""
    draw_numbers: range | Ints | None = None
    """From such a step or `sample` on, they key the rows' random draws, since ids repeat."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> "Run":
        sizes = None if self.sizes is None else self.sizes[:, rows]
        siblings = None if self.siblings is None else self.siblings[rows]
        numbers = None if self.draw_numbers is None else self.draw_numbers[rows]
        places, index = self.places[rows], self.index[rows]
        return replace(
            self, places=places, index=index, sizes=sizes, siblings=siblings, draw_numbers=numbers
        )

    def picked(self, rows: Ints) -> "Run":
        """Return the run of the rows with these rising indices."""
        return replace(
            self,
            places=self.places_of(rows),
            index=_pick(self.index, rows),
            sizes=None if self.sizes is None else self.sizes[:, rows],
            siblings=None if self.siblings is None else self.siblings[rows],
            draw_numbers=self.draw_numbers_of(rows),
        )

    def count_before(self, place: int) -> int:
        """Return how many of its rows have a place before that one."""
        return bisect.bisect_left(self.places, place)

    def whole_spans(self, rows: int, span: int) -> int:
        """Return the least count of `rows` or more that ends with a span, or with the run."""
        last = int(self.places[min(rows, len(self)) - 1])
        return self.count_before((last // span + 1) * span)

    def places_of(self, rows: Ints) -> Ints:
        return _pick(self.places, rows)

    def draw_numbers_of(self, rows: Ints) -> Ints | None:
        return None if self.draw_numbers is None else _pick(self.draw_numbers, rows)

    def stored_indices(self, rows: Ints) -> Ints:
        """Return the indices of these rows in the joined blocks, or among the selected rows."""
        index = _pick(self.index, rows)
        return index if self.order is None else self.order[index]


def _pick(values: range | Ints, rows: Ints) -> Ints:
    return rows + values.start if isinstance(values, range) else values[rows]


def passed(run: Run, start: Position, span: int | None = None) -> int:
    """Return how many of the run's rows come before `start`, or before the `span` that holds it."""
    if (run.window.epoch, run.window.number) != (start.epoch, start.window):
        return 0
    if span is not None:
        return run.count_before(start.place // span * span)
    first = run.count_before(start.place)
    if run.siblings is None:
        return first
    siblings = run.siblings[first : run.count_before(start.place + 1)]
    return first + int(siblings.searchsorted(start.sibling))


def join_runs(first: Run, second: Run) -> Run:
    """Join two neighbouring runs of one window, whose rows lie in their blocks in order."""
    assert first.offsets is not None and second.offsets is not None
    assert first.order is None and second.order is None
    rows = np.arange(len(first)), np.arange(len(second))
    places = np.concatenate([first.places_of(rows[0]), second.places_of(rows[1])])
    later = second.stored_indices(rows[1]) + first.offsets[-1]
    index = np.concatenate([first.stored_indices(rows[0]), later])
    sizes = np.concatenate([np.diff(first.offsets), np.diff(second.offsets)])
    # Blocks that are used up are dropped, or a chain of joins would hold the whole window.
    is_used = (sizes > 0) & (np.cumsum(sizes) > index[0])
    is_used[-1] |= not is_used.any()
    blocks = tuple(compress(first.blocks + second.blocks, is_used))
    offsets = np.concatenate([[0], np.cumsum(sizes[is_used])])
    index -= sizes[~is_used].sum()
    numbers = draw_numbers_of([first, second])
    return Run(first.window, places, index, blocks, offsets, draw_numbers=numbers)


def draw_numbers_of(runs: Sequence[Run]) -> Ints | None:
    """Return the draw numbers of the runs' rows, if they have any."""
    held = (run.draw_numbers for run in runs if run.draw_numbers is not None)
    numbers = [_pick(own, np.arange(len(own))) for own in held]
    return np.concatenate(numbers) if numbers else None


def coalesced(runs: Sequence[Run]) -> list[Run]:
    """Join again the neighbours that were cut from one run of a source with random access."""
    joined = list(runs[:1])
    for run in runs[1:]:
        last, before, after = joined[-1], joined[-1].places, run.places
        is_plain = run.offsets is None and run.builder is None and run.window == last.window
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
    """Return the runs that hold the first `rows` rows, and those that hold the rest."""
    head: list[Run] = []
    for number, run in enumerate(runs):
        if len(run) > rows:
            return [*head, run[:rows]] if rows else head, [run[rows:], *runs[number + 1 :]]
        head.append(run)
        rows -= len(run)
    return head, []


def places_after(runs: Sequence[Run], counts: Ints) -> ResumePoints:
    """Return where reading goes on after each of these rising counts of rows."""
    windows, places, start = np.empty_like(counts), np.empty_like(counts), 0
    siblings = np.zeros_like(counts)
    for run in runs:
        here = slice(*np.searchsorted(counts, [start, start + len(run)], "right"))
        last = counts[here] - 1 - start
        if run.siblings is None:
            after = run.places_of(last) + 1
            ended = after == run.window.rows
            windows[here] = np.where(ended, run.window.following, run.window.number)
            places[here] = np.where(ended, 0, after)
        else:  # More rows may follow at the same place.
            windows[here], places[here] = run.window.number, run.places_of(last)
            siblings[here] = run.siblings[last] + 1
        start += len(run)
    rare = siblings.tolist() if siblings.any() else ()
    return ResumePoints(windows.tolist(), places.tolist(), siblings=rare)

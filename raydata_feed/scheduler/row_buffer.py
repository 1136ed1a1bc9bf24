"""`RowBuffer`, which holds the rows that a planner has received and has not yet given to a task."""

from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate, repeat

import numpy as np

from raydata_feed.plan.marks import NO_ROWS, Mark, is_whole, renamed, union
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position, ResumePoints
from raydata_feed.plan.provenance import Stretch, Taken, spent_of
from raydata_feed.plan.runs import Run, join_runs, passed, split_runs
from raydata_feed.plan.windows import DEFAULT_WINDOW_BYTES
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.prefetch import EpochEnd, PrefetchQueue


class RowBuffer:
    """Runs of one epoch, in order. Where they end follows timing, so no batch may depend on it."""

    def __init__(self, cursor: Cursor, upstream: PrefetchQueue, span: int | None = None) -> None:
        """Its rows begin at the cursor's start, or with the `span` of places that holds it."""
        self._cursor, self._upstream, self._span = cursor, upstream, span
        self.runs: list[Run] = []
        self.rows = 0
        self.totals = np.zeros((2, 1), np.int64)
        """If the rows are weighed, this has the running totals of their weights and their bytes."""
        self.end: EpochEnd | None = None
        """It is set once the epoch has no more rows, until `next_epoch` is called."""
        self.position = cursor.start._replace(step=0, emitted=0)
        """Reading would go on here with the first row, if all earlier ones left by `advance`."""
        self.before: Stretch | Mark | None = None
        """This is the last row that `trace` has seen, or the feed's mark before the first."""

    @property
    def span_bytes(self) -> int:
        """The most bytes in a span of buckets or packing, which is read again to resume."""
        shuffle = self._cursor.recipe.shuffle
        return max((shuffle.window_bytes if shuffle else DEFAULT_WINDOW_BYTES) // 2, 1)

    def weights(self, rows: int | None = None) -> Ints:
        """Return the weights of the first `rows` rows, or of all."""
        return np.diff(self.totals[0, : None if rows is None else rows + 1])

    def poll(self) -> bool:
        """Receive the next rows or the epoch's end, and tell whether either was there."""
        if (item := self._upstream.poll()) is None:
            return False
        self._cursor.wake()
        if isinstance(item, EpochEnd):
            self.end = item
        elif len(run := item[passed(item, self._cursor.start, self._span) :]):
            passes_over = self._span is None and self._cursor.origin.passes_over
            for unused in self._without_used(run) if passes_over else (run,):
                self._append(unused)
        return True

    def _append(self, run: Run) -> None:
        self.runs.append(run)
        self.rows += len(run)
        if run.sizes is not None:
            totals = self.totals - self.totals[:, :1]
            more = run.sizes.astype(np.int64).cumsum(axis=1) + totals[:, -1:]
            self.totals = np.concatenate([totals, more], axis=1)

    def _without_used(self, run: Run) -> Iterator[Run]:
        """Yield the run's rows but those that were used before the run's last change."""
        spent = spent_of(self._cursor.stretch_of(run), self._cursor.origin.used)
        if not len(used := spent[is_whole(spent), 0]):
            yield run
            return
        stop = int(used[-1]) + 1
        yield from filter(len, [run.picked(np.delete(np.arange(stop), used)), run[stop:]])

    def spent_in(self, runs: Sequence[Run]) -> Ints:
        """Return the table of these rows' pieces that were used before the run's last change."""
        cursor = self._cursor
        if not cursor.origin.passes_over:
            return NO_ROWS
        tables = (spent_of(cursor.stretch_of(run), cursor.origin.used) for run in runs)
        firsts = accumulate(map(len, runs), initial=0)
        return union([renamed(t, t[:, 0] + n) for t, n in zip(tables, firsts, strict=False)])

    def trace(self, runs: Sequence[Run], begun: Sequence[Run] = ()) -> Taken:
        """Return the provenance of the rows just removed, and of any `begun` after them."""
        stretches, ends_family = tuple(map(self._cursor.stretch_of, (*runs, *begun))), True
        if runs and self.runs and runs[-1].siblings is not None:
            last, following = runs[-1], self.runs[0]
            ends_family = (last.window, last.places[-1]) != (following.window, following.places[0])
        taken = Taken(stretches, self.before, self.spent_in((*runs, *begun)), ends_family)
        if runs:
            self.before = stretches[len(runs) - 1].last_row()
            self._cursor.forget_records(self.before)
        return taken

    def more(self) -> Generator[None, None, bool]:
        """Wait for one more run, and return False if the epoch has none."""
        before = self.rows
        while self.end is None and self.rows == before:
            if not self.poll():
                yield None
        return self.rows > before

    def whole_spans(self, span: int) -> Generator[None, None, Run | None]:
        """Wait for a first run that ends with a span or with its window, and return that much.

        It returns None at the epoch's end.
        """
        if not self.runs and not (yield from self.more()):
            return None
        while True:
            run = self.runs[0]
            stop = int(run.places[-1]) + 1
            is_last = stop == run.window.rows
            if whole := len(run) if is_last else run.count_before(stop - stop % span):
                return run[:whole]
            has_next = len(self.runs) > 1 or (yield from self.more())
            if not has_next or self.runs[1].window != run.window:
                return run
            self.runs[:2] = [join_runs(*self.runs[:2])]

    def positions(self, counts: Ints) -> list[Position]:
        """Return the position after each of these rising counts of rows, with a step of 0."""
        positions = [self.position] * int(counts.searchsorted(1))
        for epoch, points in self.resume_points(counts):
            positions += points.positions(epoch, repeat(0))
        return positions

    def resume_points(self, counts: Ints) -> Iterator[tuple[int, ResumePoints]]:
        """Yield the positions after those of these rising counts that are not 0, by epoch."""
        start = 0
        for run in self.runs:
            here = counts[slice(*counts.searchsorted([start, start + len(run)], "right"))] - start
            if len(here):
                yield run.window.epoch, self._cursor.resume_points([run], here)
            start += len(run)

    def take(self, rows: int) -> list[Run]:
        """Remove the first `rows` rows, and return them."""
        taken, self.runs = split_runs(self.runs, rows)
        self.rows -= rows
        self.totals = self.totals[:, min(rows, self.totals.shape[1] - 1) :]
        return taken

    def advance(self, rows: int) -> list[Run]:
        """Do as `take` does, and move `position` past those rows."""
        (self.position,) = self.positions(np.array([rows]))
        return self.take(rows)

    def next_epoch(self) -> EpochEnd:
        """Return the end of the epoch, and let the rows of the next one in."""
        end, self.end = self.end, None
        assert end is not None
        return end

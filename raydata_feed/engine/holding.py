"""`Holding`: rows that a cutter has taken from the one before it, and has not cut yet."""

from collections.abc import Generator

import numpy as np

from raydata_feed.engine.cursor import Cursor, Marks
from raydata_feed.engine.flow import Ahead, EpochEnd
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, passed, split_runs
from raydata_feed.plan.windows import DEFAULT_WINDOW_BYTES


class Holding:
    def __init__(self, cursor: Cursor, upstream: Ahead) -> None:
        self._cursor, self._upstream = cursor, upstream
        self.runs: list[Run] = []
        self.rows = 0
        self.totals = np.zeros((2, 1), np.int64)
        """Where the rows are weighed: the running totals of their weights, and of their bytes."""
        self.end: EpochEnd | None = None
        """Set once the epoch has no more rows. Clear it to go on to the next."""
        self.position = cursor.start._replace(step=0, emitted=0)
        """Where reading would go on with the first row that it holds."""

    @property
    def span_bytes(self) -> int:
        """A span is held beside the shuffle's windows, and read again to resume."""
        shuffle = self._cursor.program.recipe.shuffle
        return max((shuffle.window_bytes if shuffle else DEFAULT_WINDOW_BYTES) // 2, 1)

    def weights(self, rows: int | None = None) -> Ints:
        return np.diff(self.totals[0, : None if rows is None else rows + 1])

    def poll(self) -> bool:
        """Take the next rows, or the epoch's end, if they are there."""
        if (piece := self._upstream.poll()) is None:
            return False
        if isinstance(piece, EpochEnd):
            self.end = piece
        elif len(run := piece[passed(piece, self._cursor.start) :]):
            self.runs.append(run)
            self.rows += len(run)
            if run.sizes is not None:
                totals = self.totals - self.totals[:, :1]
                more = run.sizes.astype(np.int64).cumsum(axis=1) + totals[:, -1:]
                self.totals = np.concatenate([totals, more], axis=1)
        return True

    def more(self) -> Generator[None, None, None]:
        while not self.poll():
            yield None

    def marks_after(self, counts: Ints) -> Marks:
        return self._cursor.marks_after(self.runs, counts)

    def positions(self, counts: Ints) -> list[Position]:
        """After each of these rising counts of rows. Their steps are 0."""
        positions = [self.position] * int(counts.searchsorted(1))
        start = 0
        for run in self.runs:
            here = counts[slice(*counts.searchsorted([start, start + len(run)], "right"))] - start
            if len(here):
                marks = self._cursor.marks_after([run], here)
                positions += [
                    Position(run.window.epoch, 0, *mark) for mark in zip(*marks, strict=True)
                ]
            start += len(run)
        return positions

    def take(self, rows: int) -> list[Run]:
        (self.position,) = self.positions(np.array([rows]))
        taken, self.runs = split_runs(self.runs, rows)
        self.rows -= rows
        self.totals = self.totals[:, min(rows, self.totals.shape[1] - 1) :]
        return taken

    def next_epoch(self) -> EpochEnd:
        end, self.end = self.end, None
        assert end is not None
        return end

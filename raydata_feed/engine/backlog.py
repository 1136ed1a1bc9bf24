"""`Backlog`: the rows that a stage has taken from the cutter before it, and not yet cut."""

from collections.abc import Generator

from raydata_feed.engine.flow import Ahead, EpochEnd
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, join_runs, passed


class Backlog:
    """Where the runs before it end follows timing, so no answer here depends on that."""

    def __init__(self, upstream: Ahead, start: Position, row: int, span: int) -> None:
        """Rows come from the `span` that holds `start`, which is row `row` of its epoch."""
        self._upstream, self._start, self._span = upstream, start, span
        self._runs: list[Run] = []
        self._end: EpochEnd | None = None
        self.row = row
        """The number in its epoch of the next row to cut, if no later step drops any."""

    def begin(self) -> Generator[None, None, None]:
        while (yield from self._more()):
            early = passed(self._runs[-1], self._start)
            self.row -= early
            if early < len(self._runs[-1]):
                return

    def front(self, span: int) -> Generator[None, None, Run | EpochEnd]:
        """The next rows, up to the end of a span or of their window."""
        runs = self._runs
        if not runs and not (yield from self._more()):
            end, self._end, self.row = self._end, None, 0
            assert end is not None
            return end
        while True:
            run = runs[0]
            stop = int(run.places[-1]) + 1
            if (
                whole := len(run)
                if stop == run.window.rows
                else run.count_before(stop - stop % span)
            ):
                return run[:whole]
            if (len(runs) == 1 and not (yield from self._more())) or runs[1].window != run.window:
                return run
            runs[:2] = [join_runs(*runs[:2])]

    def rows_up_to(self, stop: int) -> Generator[None, None, int]:
        """How many of its first `stop` rows the epoch has."""
        while (seen := self.row + sum(map(len, self._runs))) < stop and (yield from self._more()):
            pass
        return min(seen, stop)

    def drop(self, rows: int) -> None:
        """Of those that `front` gave."""
        rest = self._runs[0][rows:]
        self._runs[:1], self.row = [rest] if len(rest) else [], self.row + rows

    def _more(self) -> Generator[None, None, bool]:
        while self._end is None:
            piece = yield from self._upstream.pop()
            if isinstance(piece, EpochEnd):
                self._end = piece
            elif len(run := piece[passed(piece, self._start, self._span) :]):
                self._runs.append(run)
                return True
        return False

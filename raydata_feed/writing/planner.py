"""The last planner of a writer, which cuts runs into files at boundaries that no timing affects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.plan.runs import Run
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job, inputs_of, priority_of
from raydata_feed.scheduler.prefetch import EpochEnd, PendingResult, Planner, PrefetchQueue
from raydata_feed.scheduler.row_buffer import RowBuffer
from raydata_feed.sources.protocol import Indexed
from raydata_feed.worker.gather import Gather
from raydata_feed.writing.receipts import FileSeries, Receipt
from raydata_feed.writing.tasks import Filler, Write

SHARD_BYTES = 32 * 2**20
"""A shard has about this size, which is also what each writer holds in the object store."""
_MOST_ROWS = 2**20
_WEIGHED_AT_ONCE = 2**14
_GATHERED_BYTES = 4 * 2**20


@dataclass(frozen=True)
class FilePlanner:
    """A planner that posts a `Write` task for each file.

    For each file it yields a tuple with the handle of the receipt, or the receipt from `finished`.
    """

    series: FileSeries
    fill: Filler
    rows_per_file: int | None
    basis: str
    finished: Mapping[int, Receipt]
    on_made: Callable[[int], None]
    """It is called with the count of rows that have just come out of the phases."""

    def __call__(self, cursor: Cursor, upstream: PrefetchQueue) -> Planner:
        start, workers = cursor.start, cursor.num_readers
        unfinished: list[Job] = []
        for held in self._files(cursor, upstream):
            if held is None:
                yield None
                continue
            runs, nbytes = held
            rows = sum(map(len, runs))
            (end,) = cursor.resume_points(runs, np.array([rows])).positions(0, [start.step + 1])
            kept = self.finished.get(start.step)
            if kept and (kept.start, kept.end, kept.shard.rows) == (start, end, rows):
                yield PendingResult((), partial(self.finished.get, start.step))
            else:
                at_once = max(1, rows * _GATHERED_BYTES // nbytes)
                gather = Gather.of(cursor.probe, runs)
                task = Write(self.series, self.fill, gather, at_once, start, end, self.basis)
                job = Job(
                    task, 0, priority_of(runs[0], len(cursor.program.phases)), inputs_of(runs)
                )
                unfinished.append(cursor.post(job))
                yield PendingResult((job,), partial(_handle, job))
            start = end
            del held, runs
            while len(unfinished := [job for job in unfinished if not job.done]) > workers:
                yield None
        yield EpochEnd(0)

    def _files(
        self, cursor: Cursor, upstream: PrefetchQueue
    ) -> Iterator[tuple[list[Run], int] | None]:
        """Yield the runs of each file and about their size, or None while it waits for more."""
        most_rows = self.rows_per_file or _MOST_ROWS
        most_bytes = 2**62 if self.rows_per_file else SHARD_BYTES
        buffer, rows, nbytes = RowBuffer(cursor, upstream), 0, 0
        while (yield from buffer.more()):
            run = buffer.runs[-1]
            self.on_made(len(run))
            while len(run):
                count, size = _fitting(run[: most_rows - rows], most_bytes - nbytes, cursor)
                run, rows, nbytes = run[count:], rows + count, nbytes + size
                if rows == most_rows or nbytes >= most_bytes:
                    yield buffer.take(rows), nbytes
                    rows = nbytes = 0
        if rows:
            yield buffer.take(rows), nbytes


def _handle(job: Job) -> tuple[object]:
    return (job.handle,)


def _fitting(run: Run, room: int, cursor: Cursor) -> tuple[int, int]:
    """Return how many of the run's rows it takes to fill `room` bytes, and their size."""
    row_bytes = _row_bytes(run, cursor)
    if isinstance(row_bytes, int):
        count = min(len(run), -(-room // row_bytes))
        return count, count * row_bytes
    sizes = np.cumsum(row_bytes, dtype=np.int64)
    count = min(len(sizes), int(np.searchsorted(sizes, room)) + 1)
    return count, int(sizes[count - 1])


def _row_bytes(run: Run, cursor: Cursor) -> int | Array:
    """Return the size in bytes of each of the run's first rows, or one mean size for all.

    The result must not depend on timing. The bounds of a phase's blocks do, so a phase reports each
    row's size unless all are equal. The blocks that a source loads do not, so their mean serves.
    """
    summaries = [job.summary for job in run.blocks]
    if summaries and summaries[0].row_bytes is not None:
        return summaries[0].row_bytes[run.index[0] : run.index[-1] + 1]  # type: ignore[no-any-return]
    if summaries:
        return max(sum(s.nbytes for s in summaries) // sum(s.rows for s in summaries), 1)
    source = cast(Indexed, cursor.recipe.source)
    if source.row_bytes is not None:
        rows = run.stored_indices(np.arange(min(len(run), _WEIGHED_AT_ONCE)))
        return source.row_bytes[cursor.recipe.selection.at(rows)] + 16
    return source.nbytes // source.num_rows + 8

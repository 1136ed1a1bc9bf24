"""The run of a window whose rows some load tasks have made."""

from raydata_feed.columns.column import offsets_of
from raydata_feed.errors import StateError
from raydata_feed.plan.permutation import Permutation, Reordering
from raydata_feed.plan.runs import Run, Window
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job


def whole_window(
    cursor: Cursor,
    epoch: int,
    number: int,
    following: int,
    jobs: tuple[Job, ...],
    order: Permutation | Reordering | None = None,
) -> Run:
    """Return the rows of these finished jobs in the epoch's order, or in `order` if it is given.

    `number` and `following` are the numbers of this window and of the next.
    """
    is_past_end = bool(jobs) and all(job.summary.is_past_end for job in jobs)
    jobs = tuple(job for job in jobs if job.summary.rows)
    offsets = offsets_of([job.summary.rows for job in jobs])
    rows, start = range(offsets[-1]), cursor.start
    if (epoch, number) == (start.epoch, start.window) and (
        is_past_end or start.place >= max(len(rows), 1)
    ):
        raise StateError.past_the_end(cursor.recipe.source)
    window = Window(epoch, number, len(rows), following)
    shuffled = order or cursor.row_order(epoch, number, len(rows))
    return Run(window, rows, rows, jobs, offsets, shuffled)

"""The run of a window from which `sample` draws rows."""

from raydata_feed.errors import StateError
from raydata_feed.plan.runs import Run, Window
from raydata_feed.plan.sampling import Draws
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job
from raydata_feed.worker.drawn_rows import DrawBuilder


def drawn_window(
    cursor: Cursor, epoch: int, number: int, draws: Draws, before: int, jobs: tuple[Job, ...]
) -> Run:
    """Return a window with a place for each of its draws, which follow `before` others.

    `jobs` have loaded its rows, unless the source has random access.
    """
    start, places = cursor.start, range(draws.count)
    if (epoch, number) == (start.epoch, start.window) and start.place > draws.count:
        raise StateError.past_the_end(cursor.recipe.source)
    return Run(
        Window(epoch, number, draws.count, number + 1),
        places,
        places,
        tuple(job for job in jobs if job.summary.rows),
        order=cursor.row_order(epoch, number, draws.count),
        builder=DrawBuilder(draws),
        draw_numbers=range(before, before + draws.count),
    )

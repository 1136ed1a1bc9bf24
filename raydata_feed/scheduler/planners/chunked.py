"""The planner of a chunked source, whose windows are known from its metadata."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run
from raydata_feed.recipe.windows import ChunkPlan, mixing_warning
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.planners.loaded_window import whole_window
from raydata_feed.scheduler.planners.sampled import drawn_window
from raydata_feed.scheduler.prefetch import PendingResult, Planner
from raydata_feed.worker.tasks import LoadChunks


def plan_chunked(cursor: Cursor, start: Position) -> Planner:
    program, plan = cursor.program, _chunk_plan(cursor)
    windows, is_shuffled = plan.windows(start.epoch), program.recipe.shuffle is not None
    # The only window of small data stays decoded, since it is the one that the next epoch needs.
    keep = program.cached or len(windows) == 1
    sampling = program.recipe.sampling
    draws = sampling.of_windows(start.epoch, plan.numbers, windows) if sampling else []
    before = [0, *accumulate(own.count for own in draws)]
    for number in range(start.window, len(windows)):
        if draws and not draws[number].count:
            continue
        posted = []
        for chunks, nbytes in plan.loads(start.epoch, number, program.cached):
            job = Job(LoadChunks(cursor.probe, chunks), start.epoch, (number, -1), estimate=nbytes)
            posted.append(cursor.post(job, ("chunks", chunks), keep))
        jobs = tuple(posted)
        run = partial(whole_window, cursor, start.epoch, number, number + 1)
        if draws:
            run = partial(drawn_window, cursor, start.epoch, number, draws[number], before[number])
        yield PendingResult(jobs, partial(_loaded, cursor, run, jobs), is_window=is_shuffled)


def _loaded(cursor: Cursor, run: Callable[[tuple[Job, ...]], Run], jobs: tuple[Job, ...]) -> Run:
    estimate, nbytes = sum(job.estimate for job in jobs), sum(job.nbytes for job in jobs)
    cursor.memory.count_window(cursor.state.path, _chunk_plan(cursor), estimate, nbytes)
    return run(jobs)


def _chunk_plan(cursor: Cursor) -> ChunkPlan:
    state, recipe = cursor.state, cursor.recipe
    if (plan := state.chunk_plans.get(recipe.shuffle)) is None:
        plan = ChunkPlan(recipe, cursor.probe.stop, cursor.num_readers, cursor.windows_ahead)
        state.chunk_plans[recipe.shuffle] = plan
        if recipe.limits:  # Only now is it known which chunks the `take` leaves.
            cursor.stats.warn(mixing_warning(recipe, plan))
    return plan

"""How far a planner runs ahead, how large its blocks are, and how lost blocks are retried."""

import itertools

import pytest

from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.prefetch import PendingResult, PlanFailure, PrefetchQueue
from raydata_feed.scheduler.retry import MOST_LOSSES, BlockLostError, retrying_lost_blocks
from raydata_feed.worker.worker import Summary


def planner(jobs, nbytes=10, is_window=False):
    for number in itertools.count():
        jobs.append(Job("task", 0, estimate=nbytes))
        yield PendingResult((jobs[-1],), lambda number=number: number, is_window)


@pytest.mark.parametrize(
    ("depth", "budget", "is_window", "ahead"),
    [(3, 1000, False, 3), (9, 45, False, 4), (9, 1, False, 1), (9, 1000, True, 1)],
)
def test_depth_and_bytes_bound_the_work_ahead_but_never_stop_it(depth, budget, is_window, ahead):
    jobs = []
    PrefetchQueue(planner(jobs, is_window=is_window), lambda: depth, lambda: budget).fill()
    assert len(jobs) == ahead


def test_results_come_in_order_whichever_job_ends_first():
    jobs = []
    queue = PrefetchQueue(planner(jobs), lambda: 2, lambda: 1000)
    assert queue.poll() is None
    jobs[1].done = True
    assert queue.poll() is None
    jobs[0].done = True
    assert [queue.poll() for _ in range(3)] == [0, 1, None]


def test_a_planners_error_comes_after_the_results_before_it_and_stays():
    def failing():
        yield PendingResult((), lambda: "first")
        raise KeyError("late")

    queue = PrefetchQueue(failing(), lambda: 5, lambda: 1000)
    assert queue.poll() == "first"
    for _ in range(2):
        with pytest.raises(PlanFailure) as caught:
            queue.poll()
        assert isinstance(caught.value.error, KeyError)


def settled_rows(row_bytes, row_seconds):
    sizer = BlockSizer(16, 10**6, 2**20)
    for _ in range(10):
        rows = sizer.rows
        sizer.record(rows, Summary(rows, rows * row_bytes, seconds=rows * row_seconds))
    return sizer.rows


def test_blocks_grow_until_their_size_or_their_time_is_right():
    assert settled_rows(1024, 1e-9) == 1024
    assert settled_rows(1, 0.01) == pytest.approx(20, abs=1)
    assert settled_rows(1, 60) == 1
    assert settled_rows(0, 0) == 10**6


def test_the_short_last_block_of_an_epoch_does_not_shrink_the_next():
    sizer = BlockSizer(100_000, 10**6, 2**25)
    sizer.record(10, Summary(10, 80, seconds=0.005))
    assert sizer.rows == 100_000
    sizer.record(10, Summary(10, 80, seconds=1))
    assert sizer.rows < 10


def read_with_losses(losses_before_each, counts):
    got, left = [], list(losses_before_each)

    def attempt():
        for number in range(len(got), len(left)):
            if left[number]:
                left[number] -= 1
                raise BlockLostError("lost")
            yield number

    for item in retrying_lost_blocks(attempt, counts.append):
        got.append(item)
    return got


def test_only_losses_in_a_row_count_towards_giving_up():
    counts = []
    assert read_with_losses([MOST_LOSSES, 0, 2], counts) == [0, 1, 2]
    assert counts == [*range(1, MOST_LOSSES + 1), 1, 2]
    with pytest.raises(BlockLostError):
        read_with_losses([0, MOST_LOSSES + 1], [])

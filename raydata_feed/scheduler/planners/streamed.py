"""The planner of a streamed source, whose chunks come to light only as its shards are read.

A window's number says where its reading starts: a group of shards (or one shard, with no shuffle)
in the high bits, and a chunk of each in the low ones.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import cast

import numpy as np

from raydata_feed.plan.position import Position
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.plan.windows import FEWEST_CHUNKS, OPEN_SHARDS, Shuffle
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.planners.loaded_window import whole_window
from raydata_feed.scheduler.prefetch import PendingResult, Planner, wait_for
from raydata_feed.sources.protocol import Streamed
from raydata_feed.worker.streams import ChunkRule
from raydata_feed.worker.tasks import LoadShard

_GROUP = 2**32


def plan_streamed(cursor: Cursor, start: Position) -> Planner:
    recipe = cursor.recipe
    bounds = np.arange(cast(Streamed, recipe.source).num_shards + 1) << INDEX_BITS
    shards = np.flatnonzero(np.diff(recipe.selection.before(cursor.probe.stop).count_below(bounds)))
    if recipe.shuffle is None:
        return _in_order(cursor, start, shards.tolist())
    shards = shards[recipe.shuffle.shard_order(start.epoch, len(shards))]
    return _in_turns(cursor, start, shards.tolist(), recipe.shuffle)


def _load(cursor: Cursor, epoch: int, window: int, shard: int, chunk: int) -> Job:
    program = cursor.program
    drawn = 0 if program.cached else epoch
    task = LoadShard(
        cursor.probe, drawn, shard, chunk, ChunkRule.of(program.recipe.shuffle, program.span)
    )
    job = Job(task, epoch, (window, -1), affinity=(drawn, shard))
    return cursor.post(job, key=("shard", drawn, shard, chunk), keep=program.cached)


def _in_turns(cursor: Cursor, start: Position, shards: list[int], shuffle: Shuffle) -> Planner:
    """Plan shuffled windows, to which each open shard gives a chunk in turn until they are full."""
    first_group, chunk = divmod(start.window, _GROUP)
    groups = -(-len(shards) // OPEN_SHARDS)
    number, nbytes = start.window, 0
    jobs: list[Job] = []
    for group in range(first_group, groups):
        # The groups are of equal size, so that the last is not one shard alone.
        live = shards[len(shards) * group // groups : len(shards) * (group + 1) // groups]
        while live:
            turn = [_load(cursor, start.epoch, number, shard, chunk) for shard in live]
            yield from wait_for(turn)
            jobs += turn
            nbytes += sum(job.summary.stream_bytes for job in turn)
            if (start.epoch, number) == (cursor.start.epoch, start.window):
                cursor.memory.count_stream(cursor.state.path, sum(job.nbytes for job in jobs))
            live = [shard for shard, job in zip(live, turn, strict=True) if not job.summary.ended]
            chunk = chunk + 1 if live else 0
            following = (group if live else group + 1) * _GROUP + chunk
            is_last = following == groups * _GROUP
            if nbytes >= shuffle.window_bytes or is_last:
                if not is_last and len(shards) < FEWEST_CHUNKS:
                    cursor.stats.warn(_few_shards(cursor, len(shards)))
                window = partial(whole_window, cursor, start.epoch, number, following, tuple(jobs))
                yield PendingResult(tuple(jobs), window, is_window=True)
                number, nbytes, jobs = following, 0, []


def _few_shards(cursor: Cursor, shards: int) -> str:
    return (
        f"{cursor.recipe.source} is larger than the shuffle's window and has only {shards} "
        "shard(s), too few to mix rows that come in order; raise window_bytes, or give it "
        f"{FEWEST_CHUNKS} shards or more"
    )


class _OpenShard:
    """The chunks of one shard that have been asked for and not yet passed on."""

    def __init__(self, cursor: Cursor, epoch: int, group: int, shard: int, chunk: int) -> None:
        self._cursor, self._epoch, self._group, self._shard = cursor, epoch, group, shard
        self.window = group * _GROUP + chunk
        self._next_chunk = chunk + 1
        self._last = self._load(chunk)
        self.jobs = deque([self._last])

    def _load(self, chunk: int) -> Job:
        return _load(self._cursor, self._epoch, self._group * _GROUP + chunk, self._shard, chunk)

    def read_ahead(self, budget: int) -> None:
        """Post the next chunk, if the last one is done and the budget has room."""
        last = self._last
        has_room = not self.jobs or sum(job.nbytes for job in self.jobs) + last.nbytes <= budget
        if last.done and last.error is None and not last.summary.ended and has_room:
            self._last = self._load(self._next_chunk)
            self.jobs.append(self._last)
            self._next_chunk += 1


def _in_order(cursor: Cursor, start: Position, shards: list[int]) -> Planner:
    """Plan one shard after another. Spare readers read later shards as far as the budget goes."""
    first, chunk = divmod(start.window, _GROUP)
    unopened: Iterator[_OpenShard] = (
        _OpenShard(cursor, start.epoch, group, shards[group], chunk if group == first else 0)
        for group in range(first, len(shards))
    )
    readers = cursor.num_readers
    opened = deque(islice(unopened, readers))
    while opened:
        for shard in opened:
            shard.read_ahead(cursor.budget // readers)
        head = opened[0]
        if not head.jobs[0].done:
            yield None
            continue
        job, number = head.jobs.popleft(), head.window
        yield from wait_for([job])
        head.window = (number // _GROUP + 1) * _GROUP if job.summary.ended else number + 1
        if job.summary.ended:
            opened.popleft()
            opened.extend(islice(unopened, 1))
        yield PendingResult(
            (job,), partial(whole_window, cursor, start.epoch, number, head.window, (job,))
        )

"""A uniform shuffle of more rows than memory holds, by way of files.

First the rows go to spill files. Each has a chunk for each of 256 partitions, and a hash of a row's
id chooses its partition; siblings share an id, so they go by their draw numbers. Then adjacent
partitions, read from all spill files, make a window, which is shuffled as any other. A partition
too large for that is split again, by the next byte of the hash. Random partitions and a uniform
order within each give a uniform order of the whole.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array, Schema, dense
from raydata_feed.formats.columns import decode_columns
from raydata_feed.formats.manifest import Shard
from raydata_feed.plan.keys import KeyPurpose, key_of, keys_of
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.runs import Run
from raydata_feed.plan.windows import Shuffle
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.planners.expanded import with_draw_numbers
from raydata_feed.scheduler.planners.loaded_window import whole_window
from raydata_feed.scheduler.prefetch import EpochEnd, PendingResult, Planner, wait_for
from raydata_feed.storage.file import each_of
from raydata_feed.worker.compiler import DRAW_NUMBERS
from raydata_feed.worker.worker import Summary, Task, Worker
from raydata_feed.writing.chunks import read_back, write_chunk
from raydata_feed.writing.receipts import FileSeries

_PARTITIONS = 256
_LEVELS = 7
"""Partitions nest this deep. A window's number is the hash prefix at which its range starts."""
_IDS = "\0ids"
_LOAD_BYTES = 16 * 2**20
_SPLIT_BYTES = 32 * 2**20


def into_partitions(
    level: int, stream: Any, blocks: Iterable[Block], compressor: str, worker: Worker
) -> list[Any]:
    """Write a spill file, partitioned by byte `level` of the rows' hashes, and return its index."""
    block = join(list(blocks))
    numbers: Any = block.columns.get(DRAW_NUMBERS, block.ids)
    keys = keys_of(key_of(KeyPurpose.BUCKETS, worker.program.draws.seed), numbers)
    partitions = (keys >> np.uint64(56 - 8 * level)).astype(np.uint8)
    order = np.argsort(partitions, kind="stable")
    index = []
    for start, stop in pairwise(offsets_of(np.bincount(partitions, minlength=_PARTITIONS))):
        rows = block.take(order[start:stop])
        columns = {_IDS: rows.ids, **rows.columns}
        index.append(write_chunk(stream, columns, compressor) if len(rows) else (0, 0, 0, 0))
    return index


@dataclass(frozen=True, eq=False)
class _PartitionRange:
    """Some adjacent partitions of one spill file."""

    name: str
    file_size: int
    offset: int
    chunks: Array

    @property
    def nbytes(self) -> int:
        return int(self.chunks[:, 3].sum())


@dataclass(frozen=True, eq=False)
class _ReadPartitions(Task):
    """It reads ranges of partitions. With `into`, it writes their rows to a new spill file.

    `into` has that file's name and its level.
    """

    series: FileSeries
    schema: Schema
    ranges: list[_PartitionRange]
    into: tuple[str, int] | None = None

    def __str__(self) -> str:
        return f"reading {self.series.folder / self.ranges[0].name} to shuffle it"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        folder = self.series.folder
        extra = {DRAW_NUMBERS: dense("int64")} if worker.program.is_expanded else {}
        read = partial(self._read, {_IDS: dense("int64"), **self.schema, **extra})
        block = join([b for bs in each_of(read, self.ranges, folder.is_remote) for b in bs])
        if self.into is None:
            numbers: Any = block.columns.pop(DRAW_NUMBERS, None)
            return block, Summary(len(block), block.nbytes, draw_numbers=numbers)
        name, level = self.into
        fill = partial(
            into_partitions, level, blocks=[block], compressor=self.series.compressor, worker=worker
        )
        return None, Summary(file=Shard.of(name, folder.write(name, fill)))

    def _read(self, schema: Schema, partitions: _PartitionRange) -> list[Block]:
        file = self.series.folder.file(partitions.name, partitions.file_size)
        blocks = []
        for record in read_back(file, partitions.chunks, partitions.offset):
            columns: Any = decode_columns(record, schema, schema)
            ids = columns.pop(_IDS)
            blocks.append(Block(columns, ids))
        return blocks


@dataclass(frozen=True, eq=False)
class SpillWindows:
    """The first planner of the second pass, which reads the spill files back as windows."""

    series: FileSeries
    schema: Schema
    shuffle: Shuffle
    spill_files: list[Shard]

    def __call__(self, cursor: Cursor) -> Planner:
        yield from cursor.wait_for_probe()
        yield from self._windows(cursor, self.spill_files, 0, 0)
        yield EpochEnd(0)

    def _windows(self, cursor: Cursor, spill_files: list[Shard], level: int, base: int) -> Planner:
        totals = sum(
            (spill_file.chunks for spill_file in spill_files), np.zeros((_PARTITIONS, 4), np.int64)
        )
        width = _PARTITIONS ** (_LEVELS - 1 - level)
        for first, stop in _groups(totals[:, 3].tolist(), self.shuffle.window_bytes):
            number, following = base + first * width, base + stop * width
            _, _, rows, nbytes = totals[first:stop].sum(axis=0).tolist()
            if not rows or following <= cursor.start.window:
                continue
            ranges = [
                _partition_range(spill_file, first, stop)
                for spill_file in spill_files
                if spill_file.chunk_sizes[first:stop].any()
            ]
            if nbytes > self.shuffle.window_bytes and rows > 1 and level + 1 < _LEVELS:
                jobs = self._post(cursor, number, ranges, _SPLIT_BYTES, level + 1)
                yield from wait_for(jobs)
                split = [file for job in jobs if (file := job.summary.file) is not None]
                yield from self._windows(cursor, split, level + 1, number)
            else:
                jobs = self._post(cursor, number, ranges, _LOAD_BYTES, None)
                order = self.shuffle.row_order(0, number, rows)
                window = partial(_window, cursor, number, following, jobs, order)
                yield PendingResult(jobs, window, is_window=True)

    def _post(
        self,
        cursor: Cursor,
        window: int,
        ranges: list[_PartitionRange],
        most: int,
        level: int | None,
    ) -> tuple[Job, ...]:
        jobs = []
        for first, stop in _groups([partitions.nbytes for partitions in ranges], most):
            name = self.series.working(f"{level}-{window}-{first}.recordio")
            task = _ReadPartitions(
                self.series, self.schema, ranges[first:stop], (name, level) if level else None
            )
            jobs.append(cursor.post(Job(task, 0, (window, -1))))
        return tuple(jobs)


def _window(
    cursor: Cursor, number: int, following: int, jobs: tuple[Job, ...], order: Permutation
) -> Run:
    return with_draw_numbers(whole_window(cursor, 0, number, following, jobs, order))


def _partition_range(spill_file: Shard, first: int, stop: int) -> _PartitionRange:
    return _PartitionRange(
        spill_file.name,
        spill_file.size,
        int(spill_file.chunk_sizes[:first].sum()),
        spill_file.chunks[first:stop],
    )


def _groups(sizes: list[int], most: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of adjacent items whose sizes add up to at most `most`, or single items."""
    first = total = 0
    for number, size in enumerate(sizes):
        if number > first and total + size > most:
            yield first, number
            first, total = number, 0
        total += size
    yield first, len(sizes)

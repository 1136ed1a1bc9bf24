"""The tasks that write a file of a series, and that check one which an earlier run wrote."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.errors import DataError, PathNotFoundError
from raydata_feed.formats.manifest import Shard
from raydata_feed.plan.position import Position
from raydata_feed.storage.folder import Folder
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.worker import Summary, Task, Worker
from raydata_feed.writing.chunks import CHUNK_BYTES, cut_chunks, read_back, write_chunk
from raydata_feed.writing.receipts import SHARDS, FileSeries, Receipt

_CHECKED_AT_ONCE = 16

Filler = Callable[[Any, Iterable[Block], str, Worker], list[Any]]
"""It writes blocks to a stream with a compressor, and returns the index of the chunks."""


def in_order(stream: Any, blocks: Iterable[Block], compressor: str, worker: Worker) -> list[Any]:
    """Write a shard, with the rows in the order given, and return its index."""
    chunks = cut_chunks(blocks, worker.program.recipe.source.name_row, CHUNK_BYTES)
    return [write_chunk(stream, chunk.columns, compressor) for chunk in chunks]


def _noting_nulls(blocks: Iterable[Block], nulls: list[bool]) -> Iterator[Block]:
    """Yield the blocks, and append to `nulls` whether each has any."""
    for block in blocks:
        nulls.append(any(map(has_nulls, block.columns.values())))
        yield block


@dataclass(frozen=True)
class Write(Task):
    """It gathers the rows of one file, writes the file, and returns its receipt."""

    series: FileSeries
    fill: Filler
    gather: Gather
    at_once: int
    """This many rows are gathered at a time."""
    start: Position
    end: Position
    basis: str

    @property
    def file_name(self) -> str:
        return self.series.name(number=self.start.step)

    def __str__(self) -> str:
        return f"writing {self.series.folder / self.file_name}"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        series, name = self.series, self.file_name
        series.require_seen()

        def fill(stream: Any) -> Receipt:
            blocks = self.gather.pieces(self.at_once, worker, inputs)
            nulls: list[bool] = []
            chunks = self.fill(stream, _noting_nulls(blocks, nulls), series.compressor, worker)
            shard = Shard.of(name, chunks, has_nulls=any(nulls))
            receipt = Receipt(shard, self.start, self.end, self.basis)
            # The receipt is written before the file appears, so that every finished file has one.
            series.record(receipt)
            return receipt

        # On some network file systems, only the node that wrote a shard can flush it.
        return series.folder.write(name, fill, durable=series.kind == SHARDS), Summary()


@dataclass(frozen=True)
class Check(Task):
    """It reads a whole file. Its summary has the row count, or 0 if the file is damaged."""

    folder: Folder
    shard: Shard

    def __str__(self) -> str:
        return f"checking {self.folder / self.shard.name}"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        file, chunks = self.folder.file(self.shard.name, self.shard.size), self.shard.chunks
        offsets = offsets_of(self.shard.chunk_sizes)
        try:
            for first in range(0, len(chunks), _CHECKED_AT_ONCE):
                list(read_back(file, chunks[first : first + _CHECKED_AT_ONCE], int(offsets[first])))
        except (DataError, PathNotFoundError):
            return None, Summary()
        return None, Summary(self.shard.rows)

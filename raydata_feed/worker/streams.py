"""The chunks of a streamed source.

A task names a shard and a chunk. A worker keeps the shard's iterator open, but only as a cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.fit import fit_columns
from raydata_feed.columns.samples import size_of
from raydata_feed.errors import DataError, FeedError
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.plan.windows import UNSHUFFLED_WINDOW_BYTES, Shuffle
from raydata_feed.sources.protocol import Streamed
from raydata_feed.sources.skips import skipped_in
from raydata_feed.sources.value_sample import sample_of_value
from raydata_feed.steps.chain import SOURCE
from raydata_feed.usercode.function import blame
from raydata_feed.usercode.seeding import Seed, States, get_states, set_states
from raydata_feed.worker.context import Context
from raydata_feed.worker.operations import probed_schema, row_namer, typed_block

_MOST_OPEN = 64
_LEAST_SAMPLE_BYTES = 128
"""A sample counts as this much at least, or a window of tiny rows would take minutes to fill."""


@dataclass(frozen=True)
class ChunkRule:
    """A chunk ends at `nbytes`, at `items` yields, or at `rows` doubled for each earlier chunk."""

    nbytes: int
    items: int = 2**INDEX_BITS
    rows: int = 2**INDEX_BITS

    @classmethod
    def of(cls, shuffle: Shuffle | None, span: int) -> "ChunkRule":
        if shuffle:
            return cls(max(shuffle.window_bytes // 64, 4096))
        # Short at first and never long, since a slow generator's consumer waits for whole chunks.
        return cls(UNSHUFFLED_WINDOW_BYTES, -(-1024 // span) * span, -(-32 // span) * span)


class Chunk(NamedTuple):
    items: list[dict[str, Any]]
    first_id: int
    nbytes: int
    """It is computed from the values alone, so that it may decide where windows end."""
    ended: bool
    is_past_end: bool = False
    """Whether the shard had ended with an earlier chunk."""
    skipped: Sequence[str] = ()
    """It has a line for each record that the source left out for an error."""


class ShardReader:
    """One pass over one shard. Its code draws from global generators that are its own."""

    def __init__(self, source: Streamed, shard: int, rule: ChunkRule, stop: int) -> None:
        self._source, self._shard, self._rule, self._stop = source, shard, rule, stop
        self._restart()

    def _restart(self) -> None:
        self._items = self._source.open(self._shard)
        self._chunk, self._next_id = 0, self._shard << INDEX_BITS
        self._states: States = {}

    def read(self, number: int, context: Context) -> Chunk:
        def work(seed: Seed) -> Chunk:
            if self._chunk > number:
                self._restart()
            seed(context.key(SOURCE, None, self._shard))
            set_states(self._states)
            chunk = self._next_chunk()
            while self._chunk <= number:
                if chunk.ended:
                    return Chunk([], self._next_id, 0, True, is_past_end=True)
                chunk = self._next_chunk()
            self._states = get_states()
            return chunk

        # To repeat a chunk is to read the shard again, so that is done ever more rarely.
        chunk = context.seeded(SOURCE, self._source.label, work, not number & (number + 1))
        if (self._shard, number) == (0, 0):
            _require_fresh_start(chunk, context)
        return chunk

    def _next_chunk(self) -> Chunk:
        items, first_id, nbytes, batched = [], self._next_id, 0, self._source.batched
        rule, least = self._rule, 0 if batched else _LEAST_SAMPLE_BYTES
        full_id = first_id + (rule.rows << min(self._chunk, 20))
        skipped: list[str] = []
        try:
            for item in self._items if self._next_id < self._stop else ():
                if rows := len(next(iter(item.values()), ())) if batched else 1:
                    items.append(item)
                if batched:
                    skipped += skipped_in(item)
                nbytes += size if (size := size_of(item)) > least else least
                self._next_id += rows
                if self._next_id >= self._stop:
                    break
                if nbytes >= rule.nbytes or len(items) >= rule.items or self._next_id >= full_id:
                    self._chunk += 1
                    return Chunk(items, first_id, nbytes, False, skipped=skipped)
        except Exception as error:
            if self._source.schema is None or not isinstance(error, FeedError):
                blame(error, self._source, self._source.name_row(self._next_id))
            self._restart()
            raise
        self._chunk += 1
        return Chunk(items, first_id, nbytes, True, skipped=skipped)


def _require_fresh_start(first_chunk: Chunk, context: Context) -> None:
    """Raise if the first shard begins otherwise than when this reader opened it before."""
    items, cache = first_chunk.items, context.cache
    began = ascii(sample_of_value(items[0])) if items else ""
    # Later epochs have other draws, so of those only an iterator that is used up can be told.
    is_other = cache.first_item not in (None, began) and (context.epoch == 0 or not began)
    if is_other:
        raise DataError(
            f"{context.source} began with {'other values' if began else 'no row'} when it was "
            "called again, so rows would be lost and batches would not repeat. Open files and make "
            "iterators inside the function, and draw only from the global generators of random, "
            "NumPy and torch, which are seeded for it"
        )
    if context.epoch == 0:
        cache.first_item = began


def read_chunk(shard: int, number: int, rule: ChunkRule, stop: int, context: Context) -> Chunk:
    """Return that chunk of the shard, with the worker's open iterator if it has one."""
    source, readers = cast(Streamed, context.source), context.cache.open_shards
    reader = readers.pop((shard, context.epoch), None) or ShardReader(source, shard, rule, stop)
    chunk = reader.read(number, context)
    context.skipped += chunk.skipped
    if not chunk.ended:
        readers[shard, context.epoch] = reader
        if len(readers) > _MOST_OPEN:
            readers.popitem(last=False)
    return chunk


def chunk_block(chunk: Chunk, as_samples: bool, context: Context) -> Block:
    """Return the chunk's rows as a block of columns, or of samples that need fit no schema."""
    source = cast(Streamed, context.source)
    if not source.batched:
        ids = chunk.first_id + np.arange(len(chunk.items))
        if as_samples:
            return Block.of_samples(chunk.items, ids, str(source))
        return typed_block(chunk.items, ids, SOURCE, source.declared, str(source), context)
    blocks, first_id = [], chunk.first_id
    for item in chunk.items:
        ids = first_id + np.arange(len(next(iter(item.values()))))
        schema = probed_schema(SOURCE, str(source), context)
        name_row = row_namer(ids, str(source), context)
        blocks.append(Block(fit_columns(item, schema, source.declared, name_row), ids))
        first_id += len(ids)
    return join(blocks)

"""How the probe reads a feed's first rows: a few at a time, since each may be very large."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.infer import PROBE_ROWS
from raydata_feed.sources.protocol import Source
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import Context
from raydata_feed.worker.expansion import SAMPLE_BYTES, ExpandOperation, Piece
from raydata_feed.worker.operations import Operation
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.remote_step import RemoteOperation

T = TypeVar("T")

FEW_BYTES = 32 * 2**20
"""Rows are taken this many bytes at a time, until blocks have been measured."""
MOST_AT_ONCE = 1024
_FEW_ROWS = 8
_GLIMPSE_BYTES = 256 * 2**20


def largest_row_bytes(source: Source) -> int:
    """Return about how large the source's largest row is, or 0 if only reading can tell."""
    if source.row_bytes is not None:
        return int(source.row_bytes.max(initial=0))
    nbytes = source.nbytes if source.chunks is None else int(source.chunks.nbytes.sum())
    return nbytes // source.num_rows if source.num_rows else 0


class Scanner:
    """It passes the rows of `blocks()` through operations, in storage order.

    The rows come in *stretches*, which have 32 rows at first and never reach past a chunk. Types
    are decided only at the end of one, so they do not depend on how few rows are taken at a time.
    """

    def __init__(
        self, program: Program, context: Context, blocks: Callable[[], Iterator[Block]]
    ) -> None:
        self.context, self._blocks = context, blocks
        self._span = math.lcm(program.first.span, program.first.load_span)
        self._has_chunks = program.recipe.source.access != "indexed"
        self._glimpsed: Counter[int] | None = None
        """During a glimpse, this counts the rows that each expansion has made."""
        self._glimpsed_bytes = self._expanded_rows = 0
        self.measure(largest_row_bytes(program.recipe.source), 1)

    def measure(self, nbytes: int, rows: int) -> None:
        """Note the size of some rows."""
        probe = self.context.probe
        probe.row_bytes = max(probe.row_bytes, nbytes // max(rows, 1))

    @property
    def fitting_rows(self) -> int:
        """How many of the largest rows so far may be held, which is no less than a group."""
        return max(FEW_BYTES // max(self.context.probe.row_bytes, 1), min(self._span, PROBE_ROWS))

    def every_row(self, operations: Sequence[Operation], shift: int = 0) -> Iterator[Rows]:
        """Yield the rows after `operations`. With a `shift`, each block first gives that many."""
        for rows in self._source_rows(operations, shift):
            yield from () if rows is None else self.through(operations, rows)

    def stretches(self, operations: Sequence[Operation]) -> Iterator[Rows]:
        """Yield the rows that show the types after `operations`, by stretches if they are small."""
        held: list[Rows] = []
        for rows in self.evidence(lambda rows: self.through(operations, rows), operations):
            if rows is not None and len(rows):
                held.append(rows)
            if held and (rows is None or sum(each.block.nbytes for each in held) > 2 * FEW_BYTES):
                rows, held = Rows.joined(held), []
                yield rows
        if held:
            yield Rows.joined(held)

    def evidence(
        self, work: Callable[[Rows], Iterable[T]], operations: Sequence[Operation]
    ) -> Iterator[T | None]:
        """Yield what `work` makes of each few rows with `operations`, and None after each stretch.

        The first rows of an expansion may all be of one row, and a document's last chunk is often
        the only short one. So the first stretch is a *glimpse*, which has the first rows and then
        only each last sibling.
        """
        expands = any(isinstance(operation, ExpandOperation) for operation in operations)
        self._glimpsed, self._glimpsed_bytes = Counter() if expands else None, 0
        source = self._source_rows(operations)
        if self._glimpsed is not None:
            while self._glimpsed_bytes < _GLIMPSE_BYTES and (rows := next(source, None)):
                yield from work(rows)
            is_whole = max(self._glimpsed.values(), default=0) <= PROBE_ROWS
            if not is_whole or self._glimpsed_bytes >= _GLIMPSE_BYTES:
                source = self._source_rows(operations)
            self._glimpsed, self._expanded_rows = None, 0
            yield None
        for rows in source:
            for made in [None] if rows is None else work(rows):
                yield made
                if self._expanded_rows >= PROBE_ROWS:
                    self._expanded_rows = 0
                    yield None

    def through(self, operations: Sequence[Operation], rows: Rows) -> Iterator[Rows]:
        """Yield what the operations make of these rows. Blocks may be empty."""
        for done, operation in enumerate(operations, 1):
            if not len(rows):
                break
            if isinstance(operation, ExpandOperation):
                for piece in self.pieces(operation, rows):
                    made = operation.rows_of(piece, rows.places, self.context)
                    yield from self.through(operations[done:], made)
                return
            rows = operation.apply(rows, self.context)
            self.measure(rows.block.nbytes, len(rows))
        yield rows

    def pieces(self, operation: ExpandOperation, rows: Rows) -> Iterator[Piece]:
        """Yield what an expansion makes of these rows, a few samples at a time."""
        seen = 0
        for piece in operation.pieces(rows, self.context):
            kept = np.arange(len(piece.samples))
            self.measure(int(piece.sizes.max(initial=0)), 1)
            if self._glimpsed is not None:
                is_last = np.diff(piece.parents, append=len(rows)) > 0
                is_last[-1:] &= piece.open_row is None
                kept = kept[is_last | (kept + self._glimpsed[operation.schema_key] < PROBE_ROWS)]
                self._glimpsed[operation.schema_key] += len(piece.samples)
                self._glimpsed_bytes += int((piece.sizes + SAMPLE_BYTES).sum())
            while len(kept):
                count = min(self._few(seen), self.fitting_rows)
                few, kept = kept[:count], kept[count:]
                seen, self._expanded_rows = seen + len(few), self._expanded_rows + len(few)
                yield piece.only(few)
            if self._glimpsed is not None and self._glimpsed_bytes >= _GLIMPSE_BYTES:
                return

    def _source_rows(
        self, operations: Sequence[Operation], shift: int = 0
    ) -> Iterator[Rows | None]:
        # A call of a teacher costs too much to start with single rows, and its input is measured.
        is_remote = any(isinstance(operation, RemoteOperation) for operation in operations)
        seen = left = 0
        for block in self._blocks():
            start = 0
            self.measure(block.nbytes, len(block))
            while start < len(block):
                left = shift if shift and not start else left
                left = left or min(max(seen, PROBE_ROWS), MOST_AT_ONCE)
                few = min(left if is_remote else self._few(seen), self.fitting_rows)
                few += -(seen + few) % self._span  # Groups must be those of the whole stretch.
                count = min(few, left, len(block) - start)
                yield Rows(block.cut(start, start + count), np.arange(seen, seen + count))
                seen, start, left = seen + count, start + count, left - count
                if not left or (self._has_chunks and start == len(block)):
                    left = 0
                    yield None

    @staticmethod
    def _few(seen: int) -> int:
        """Return how many rows to risk next, of which a function may make large ones."""
        return min(max(seen, 1), max(seen // 4, _FEW_ROWS), MOST_AT_ONCE)

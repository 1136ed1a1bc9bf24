"""The interface of a source, and the three ways to read stored rows.

A new source derives from `Indexed`, `Chunked` or `Streamed`. Other packages use a source's
attributes, and never test its class.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.plan.selection import INDEX_BITS, NO_STOP, Selection
from raydata_feed.primitives.timing import DECODING
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.sampling import content_sample
from raydata_feed.usercode.function import UserCode

Access = Literal["indexed", "chunked", "streamed", "mixed", "packed"]
"""It says how a source's rows are reached. The scheduler has a planner for each way."""
INSPECTED_ROWS = 256


@dataclass(frozen=True, eq=False)
class Chunks:
    """For each chunk, the range that its row ids lie in and about how large it is when decoded."""

    first_ids: Array
    stop_ids: Array
    nbytes: Array


class Source:
    """A picklable description of where rows come from. `str(source)` names it in errors."""

    access: ClassVar[Access]
    is_one_window: ClassVar[bool] = True
    """Whether an epoch is one window whatever its size, so that a shuffle is always uniform."""
    is_sequential: ClassVar[bool] = False
    """Whether a row can be reached only by reading the rows before it in its shard."""
    repeats_rows: ClassVar[bool] = False
    """Whether an epoch may hold a row twice. Draws are then keyed by places, and not by ids."""
    least_block_bytes: ClassVar[int] = 0
    """Blocks may grow this large, for rows so cheap that planning a small block costs more."""

    schema: Schema | None = None
    """It is None where only running user code can tell."""
    num_rows: int | None = None
    id_range: int | None = None
    """Row ids are below this. It is None where an id encodes a chunk or shard and an index."""
    chunks: Chunks | None = None
    """It is set if the source is read in chunks that its metadata lists."""
    columns: Columns | None = None
    """It is set if all rows are in memory."""
    has_outline: bool = False
    """Whether `outline` tells the sizes of rows that are not in memory, without reading them."""
    only_copies: bool = False
    """Whether reading its rows only copies local bytes, which several threads may do at once.

    A file that is cut meanwhile must then be an exception, since a crash would end the trainer.
    """
    row_bytes: Array | None = None
    """It has the size of each row, where the source knows that without reading."""
    files: Sequence[File] = ()
    code: UserCode | None = None
    label_names: list[str] | None = None
    _unprojected: "Source | None" = None
    """After `project`, this is the source that `first_pack_fields` reads."""

    @property
    def label(self) -> str:
        """The name of the stage in `stats()` that makes its rows."""
        return DECODING

    @property
    def nbytes(self) -> int:
        """About how large all rows are, or 0 if that is not known."""
        return 0

    @property
    def yields_samples(self) -> bool:
        """Whether its rows are Python samples that need fit no schema."""
        return False

    def identity(self) -> object:
        """Return plain data that tells this source's rows from others, wherever they are stored."""
        raise NotImplementedError

    def former_sources(self) -> Iterator["Source"]:
        """Yield copies with the identities under which state version 1 had its rows and order."""
        return iter(())

    def with_former_chunks(self) -> "Source":
        """Return the source with the chunks of state version 1, or itself if they are alike."""
        return self

    def upgrade_step(self) -> str | None:
        """Return what the user must change to get the values that state version 1 was saved for."""
        return None

    def content(self) -> object:
        """Return `identity` with checksums of the values in memory, which may take time."""
        return self.identity()

    def sampled_content(self) -> object:
        """Return plain data from a cheap sample of its values, wherever they are stored."""
        files = self.stored_files()
        return content_sample(files) if files else None

    def stored_files(self) -> Sequence[File]:
        """Return the files from which its rows are read."""
        return self.files

    def held_data(self) -> list[Any]:
        """Return the user's collections that decide its rows, with None for an absent one."""
        return []

    def outline(self, ids: Array) -> Columns:
        """Return columns with the weights and sizes of these rows, whose values may be blank."""
        raise NotImplementedError

    def name_row(self, row_id: int) -> str:
        """Return the words with which an error points to that row."""
        return f"row {row_id}"

    def project(self, names: tuple[str, ...]) -> Self:
        """Return a source of the same rows, of which no other field will be asked."""
        assert self.schema is not None
        narrow = copy.copy(self)
        narrow.schema = {name: self.schema[name] for name in names}
        narrow._unprojected = self._unprojected or self
        return narrow

    def first_pack_fields(self) -> Columns:
        """Return its first rows of the fields named like those of `pack`, even if left out.

        It returns nothing where that would run the user's code. A field that the feed leaves out
        need not be readable, so it also returns nothing for one that is not.
        """
        with suppress(SchemaError, DataError):
            source = (self._unprojected or self).widened(tuple(PACK_FIELDS))
            held = tuple(name for name in PACK_FIELDS if name in (source.schema or ()))
            if held and not source.code:
                return source.project(held).first_columns()
        return {}

    def first_columns(self) -> Columns:
        """Return the columns of a few of its first rows, if its schema is known."""
        for block in filter(len, self.scan(Selection(), INSPECTED_ROWS, INSPECTED_ROWS)):
            return block.cut(0, min(len(block), INSPECTED_ROWS)).columns
        return {}

    def widened(self, names: tuple[str, ...]) -> "Source":
        """Return a source with those of these fields that it stores, whatever `columns=` says."""
        return self

    def count_rows(self, selection: Selection) -> int | None:
        """Return how many of its rows are selected, or None if only reading can tell."""
        return None if self.num_rows is None else int(selection.count_below(self.num_rows))

    def require_ids(self, selection: Selection, ids: Array) -> None:
        """Raise if its metadata shows that it lacks one of the `ids` that `selection` names."""

    def scan(self, selection: Selection, first_rows: int, most_rows: int) -> Iterator[Block]:
        """Yield blocks that hold the selected rows in storage order, unless it `is_sequential`.

        Where it can choose, the blocks grow from `first_rows` to `most_rows` rows.
        """
        raise NotImplementedError


def first_of(files: Sequence[File]) -> str:
    """Return the words with which a source's name shows its files."""
    return files[0].path + f" and {len(files) - 1} more" * (len(files) > 1)


class Indexed(Source):
    """A source with random access to each row."""

    access = "indexed"
    num_rows: int

    def take(self, ids: Array) -> Block:
        """Return the rows with these ids, in this order."""
        raise NotImplementedError

    def take_pieces(self, ids: Array, starts: Array, lengths: Array) -> Block | None:
        """Return the rows with each sequence's items from `starts` on, up to `lengths`.

        It returns None if it cannot read just those, or if a row's sequences differ in length.
        """
        return None

    def scan(self, selection: Selection, first_rows: int, most_rows: int) -> Iterator[Block]:
        start, count = 0, int(selection.count_below(self.num_rows))
        while start < count:
            stop = min(start + min(max(start, first_rows), most_rows), count)
            yield self.take(selection.at(np.arange(start, stop)))
            start = stop


class Chunked(Source):
    """A source whose rows are decoded one chunk at a time, with the chunks in any order."""

    access = "chunked"
    is_one_window = False
    chunks: Chunks

    def read(self, chunk: int) -> Block:
        """Return all rows of that chunk."""
        raise NotImplementedError

    def read_each(self, chunks: Sequence[int]) -> Iterator[Block]:
        """Yield the rows of each chunk in turn. Remote chunks are fetched side by side."""
        return each_of(self.read, chunks, bool(self.files) and self.files[0].is_remote)

    def selected_rows(self, selection: Selection) -> Array:
        """Return the most selected rows that each chunk can hold."""
        below = selection.count_below
        rows: Array = below(self.chunks.stop_ids) - below(self.chunks.first_ids)
        return rows

    def count_rows(self, selection: Selection) -> int | None:
        return None if self.num_rows is None else int(self.selected_rows(selection).sum())

    def require_ids(self, selection: Selection, ids: Array) -> None:
        chunk = self.chunks.stop_ids.searchsorted(ids, "right")
        is_held = np.append(self.chunks.first_ids, NO_STOP)[chunk] <= ids
        selection.require_among(ids[is_held], 0, NO_STOP)

    def scan(self, selection: Selection, first_rows: int, most_rows: int) -> Iterator[Block]:
        return map(self.read, np.flatnonzero(self.selected_rows(selection)).tolist())


class Streamed(Source):
    """A source whose shards can each be read only from their start."""

    access = "streamed"
    is_one_window = False
    is_sequential = True
    num_shards: int
    batched: bool
    declared: Declared = Declared()

    @property
    def yields_samples(self) -> bool:
        return not self.batched and not self.declared

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        """Yield samples, or with `batched` the results of `as_columns`, for the caller to keep."""
        raise NotImplementedError

    def first_columns(self) -> Columns:
        if not (self.batched and self.num_shards):
            return {}
        return next(self.open(0), {})

    def require_ids(self, selection: Selection, ids: Array) -> None:
        selection.require_none_between(self.num_shards << INDEX_BITS, NO_STOP)

"""The three kinds of source: with random access, in chunks, and as streams."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Array, Schema
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.sampling import content_sample
from raydata_feed.timing import DECODING
from raydata_feed.usercode import UserCode


class Source:
    """A picklable description. `str(source)` names it in errors."""

    schema: Schema | None = None
    """None where only running user code can tell."""
    num_rows: int | None = None
    id_range: int | None = None
    """Row ids run from 0 to this. None where an id encodes a chunk or shard and an index."""
    files: Sequence[File] = ()
    code: UserCode | None = None
    label_names: list[str] | None = None
    is_packed = False
    repeats_rows = False
    """Whether an epoch may hold a row twice. Draws are then keyed by places, not by ids."""

    @property
    def label(self) -> str:
        """The stage in `stats()` that makes its rows."""
        return DECODING

    def identity(self) -> object:
        """Plain data that tells this source's rows from others, wherever they are stored."""
        raise NotImplementedError

    def content(self) -> object:
        """`identity`, with checksums of the values that it holds in memory. It may take time."""
        return self.identity()

    def sample(self) -> object:
        """Return plain data from a cheap sample of its values, wherever they are stored."""
        files = self.stored_files()
        return content_sample(files) if files else None

    def stored_files(self) -> Sequence[File]:
        return self.files

    def name_row(self, row_id: int) -> str:
        return f"row {row_id}"

    def project(self, names: tuple[str, ...]) -> Self:
        """The same rows, of which no other field will be asked."""
        assert self.schema is not None
        narrow = copy.copy(self)
        narrow.schema = {name: self.schema[name] for name in names}
        return narrow


def first_of(files: Sequence[File]) -> str:
    """How a source's name shows its files."""
    return files[0].path + f" and {len(files) - 1} more" * (len(files) > 1)


class Indexed(Source):
    num_rows: int
    row_bytes: Array | None = None
    """The size of each row, where the source knows it without reading."""

    @property
    def nbytes(self) -> int:
        """About how large all rows are."""
        return 0

    def take(self, ids: Array) -> Block:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Chunks:
    """For each chunk, the range that its row ids lie in and about how large it is when decoded."""

    first_ids: Array
    stop_ids: Array
    nbytes: Array


class Chunked(Source):
    chunks: Chunks

    def read(self, chunk: int) -> Block:
        raise NotImplementedError

    def read_each(self, chunks: Sequence[int]) -> Iterator[Block]:
        return each_of(self.read, chunks, bool(self.files) and self.files[0].is_remote)


class Streamed(Source):
    num_shards: int
    batched: bool
    declared: Declared = Declared()

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        """Samples; or with `batched`, the output of `as_columns`. They are the caller's to keep."""
        raise NotImplementedError

"""The source of `read_recordio`, which has a chunk for each chunk of the files."""

import copy
import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.block import Block, join
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.fit import Declared, fit_columns, wanted_fields
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError, DataError, FeedWarning, SchemaError
from raydata_feed.formats.damage import Damage, located
from raydata_feed.formats.faces import find_images, images_among
from raydata_feed.formats.files import MXNET, UNKNOWN, Extent, read_chunk
from raydata_feed.formats.layouts import IMAGES, TENSORS, RecordLayout, UnevenRows
from raydata_feed.formats.manifest import NAME, Shard
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.sources.protocol import Chunked, Chunks
from raydata_feed.sources.recordio_catalog import Listed, Scanned, orphan_problem, scan
from raydata_feed.sources.recordio_foreign import Foreign
from raydata_feed.storage.changes import watch
from raydata_feed.storage.file import File, each_of

_GROUP_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class RecordFile:
    """One RecordIO file, with the layout of its records and a table of its chunks."""

    file: File
    dialect: str
    layout: RecordLayout
    chunks: Array
    """It has each chunk's four `Extent` numbers, its rows if known, and its decoded size."""
    images: range | None = None
    """These offsets hold the images, in a file with insightface's header and identities too."""

    @classmethod
    def of_shard(cls, file: File, shard: Shard, layout: RecordLayout) -> "RecordFile":
        sizes, crcs, rows, nbytes = shard.chunks.T
        columns = offsets_of(sizes)[:-1], sizes, crcs, np.full_like(rows, UNKNOWN), rows, nbytes
        return cls(file, shard.dialect, layout, np.stack(columns, axis=1))

    @classmethod
    def of_scan(cls, scanned: Scanned, layout: RecordLayout, growth: float) -> "RecordFile":
        chunks = [
            (*extent, UNKNOWN if layout.kind == TENSORS else extent.records, extent.size * growth)
            for extent in scanned.extents
        ]
        return cls(scanned.file, scanned.dialect, layout, np.array(chunks, np.int64).reshape(-1, 6))

    def with_images_found(self) -> "RecordFile":
        """Return the file with only its images as rows, if it is one of insightface.

        An index counts all records, and so may a manifest, so the file itself is asked.
        """
        if self.dialect != MXNET or self.layout.kind != IMAGES:
            return self
        chunks, rows = self.chunks.copy(), self.chunks[:, 4]
        with self.file.open() as handle:
            images = find_images(self.file, handle, [Extent(*c[:4]) for c in chunks.tolist()])
            if images is None:
                return self
            starts, stops = chunks[:, 0], chunks[:, 0] + chunks[:, 1]
            chunks[(starts >= images.stop) | (stops <= images.start), 4] = 0
            is_mixed = (starts < images.start) | (stops > images.stop)
            for number in np.flatnonzero(is_mixed & (chunks[:, 4] != 0) & (rows != UNKNOWN)):
                where = Extent(*chunks[number, :4].tolist())
                records, found = read_chunk(self.file, handle, MXNET, where)
                chunks[number, 4] = len(images_among(records, found.offset, found.size, images))
        return replace(self, chunks=chunks, images=images)

    def read(
        self, handle: Any, number: int, wanted: Schema, fills: dict[str, Any] | None = None
    ) -> tuple[Block, Extent, int]:
        """Return a chunk's rows with ids from 0, its true extent, and the size of its records."""
        records, extent = self.records(handle, number)
        return self.parse(records, extent, number, wanted, fills), extent, sum(map(len, records))

    def records(self, handle: Any, number: int) -> tuple[list[memoryview], Extent]:
        """Return the verified records that hold a chunk's rows, and its true extent."""
        where = Extent(*self.chunks[number, :4].tolist())
        records, extent = read_chunk(self.file, handle, self.dialect, where)
        return images_among(records, extent.offset, extent.size, self.images), extent

    def parse(
        self,
        records: list[memoryview],
        extent: Extent,
        number: int,
        wanted: Schema,
        fills: dict[str, Any] | None,
    ) -> Block:
        """Return the rows in a chunk's records, with ids from 0."""
        blocks, rows, expected = [], 0, int(self.chunks[number, 4])

        def name_row(row: int) -> str:
            return f"row {rows + row} of the chunk at offset {extent.offset} of {self.file.path}"

        with located(self.file.path, extent.offset):
            try:
                for columns in self.layout.parts(records, wanted):
                    ids = np.arange(rows, rows + len(next(iter(columns.values()))))
                    fitted = fit_columns(columns, wanted, Declared(fills=fills or {}), name_row)
                    blocks.append(Block(fitted, ids))
                    rows += len(ids)
            except UnevenRows as uneven:
                raise SchemaError(
                    f"at {name_row(0)}, {uneven}; pick those that agree with columns=, or read "
                    'whole records with records="bytes"'
                ) from None
            if expected not in (UNKNOWN, rows):
                raise Damage(f"the chunk has {rows:,} rows, where {expected:,} are expected")
        return join(blocks)


class RecordIO(Chunked):
    """A source of RecordIO files, with or without a manifest."""

    schema: Schema

    def __init__(
        self,
        found: list[Listed | File],
        columns: tuple[str, ...] | None,
        foreign: Foreign,
    ) -> None:
        self._parts, layouts = _record_files(found, foreign)
        self._shown = next(iter(layouts))
        self.files = [part.file for part in self._parts]
        # Only files without checksums are watched. In any other, a replacement would fail them.
        watch([part.file for part in self._parts if (part.chunks[:, 2] == UNKNOWN).any()])
        self.schema = _common_schema(layouts, columns, foreign.declared)
        self._fills = foreign.declared.fills
        tables = [part.chunks for part in self._parts]
        table = np.concatenate([np.zeros((0, 6), np.int64), *tables])
        self._first_chunks = offsets_of(list(map(len, tables)))
        rows, nbytes = table[:, 4], table[:, 5]
        if (rows == UNKNOWN).any():
            bounds = np.arange(len(table) + 1) << INDEX_BITS
        else:
            bounds = offsets_of(rows)
            self.num_rows = self.id_range = int(bounds[-1])
        self.chunks = Chunks(bounds[:-1], bounds[1:], nbytes)
        # The digest has sizes and checksums but no names, since the same rows get shards of other
        # names when they are written again.
        digest = hashlib.sha256(table.astype("<i8").tobytes()).hexdigest()
        kinds = [(layout.kind, list(layout.schema)) for layout in layouts.values()]
        fields = [(name, repr(kind)) for name, kind in self.schema.items()]
        images = [(part.images.start, part.images.stop) for part in self._parts if part.images]
        self._identity: tuple[Any, ...] = digest, kinds, fields, *images
        if self._fills:
            self._identity += (repr(sorted(self._fills.items())),)

    def __str__(self) -> str:
        return f"read_recordio({self._shown})"

    def identity(self) -> object:
        return self._identity

    def sampled_content(self) -> object:
        """Return a sample only of MXNet's files. For others, the identity has all checksums."""
        return (
            super().sampled_content()
            if any(part.dialect == MXNET for part in self._parts)
            else None
        )

    def widened(self, names: tuple[str, ...]) -> "RecordIO":
        wide, chunks, kept = copy.copy(self), self.chunks, np.zeros(len(self.chunks.nbytes), bool)
        wide.schema = {}
        for number, part in enumerate(self._parts):
            stored = part.layout.schema
            if len(part.chunks) and (held := {n: stored[n] for n in names if n in stored}):
                wide.schema, kept[self._first_chunks[number]] = held, True
                break
        # Other files may lack these fields, so all chunks but that one are given no rows.
        stop_ids = np.where(kept, chunks.stop_ids, chunks.first_ids)
        wide.chunks = replace(chunks, stop_ids=stop_ids)
        return wide

    def name_row(self, row_id: int) -> str:
        chunk = int(np.searchsorted(self.chunks.stop_ids, row_id, "right"))
        return f"row {row_id} (in {self._locate(chunk)[0].file.path})"

    def read(self, chunk: int) -> Block:
        part, number = self._locate(chunk)
        with part.file.open() as handle:
            block = part.read(handle, number, self.schema, self._fills)[0]
        return Block(block.columns, block.ids + self.chunks.first_ids[chunk])

    def read_each(self, chunks: Sequence[int]) -> Iterator[Block]:
        # A shuffled window's chunks lie scattered, where the kernel cannot guess the next one.
        for part, number in map(self._locate, chunks[1:]):
            part.file.read_ahead(*part.chunks[number, :2].tolist())
        if self.files[0].is_remote:
            return super().read_each(chunks)
        numbers = np.array(chunks, np.int64)
        groups = self.chunks.nbytes[numbers].cumsum() // _GROUP_BYTES
        cut = np.split(numbers, np.flatnonzero(np.diff(groups)) + 1)
        return chain.from_iterable(self._read_together(group.tolist()) for group in cut)

    def _read_together(self, chunks: list[int]) -> Iterator[Block]:
        """Read all these chunks before parsing any.

        Each read empties the processor's cache, after which Python code is several times slower.
        """
        homes, read = list(map(self._locate, chunks)), []
        for part, own in groupby(homes, itemgetter(0)):
            with part.file.open() as handle:
                read += [part.records(handle, number) for _, number in own]
        for chunk, (part, number), (records, extent) in zip(chunks, homes, read, strict=True):
            block = part.parse(records, extent, number, self.schema, self._fills)
            yield Block(block.columns, block.ids + self.chunks.first_ids[chunk])

    def _locate(self, chunk: int) -> tuple[RecordFile, int]:
        number = int(np.searchsorted(self._first_chunks, chunk, "right")) - 1
        return self._parts[number], chunk - int(self._first_chunks[number])


def _record_files(
    found: list[Listed | File], foreign: Foreign
) -> tuple[list[RecordFile], dict[str, RecordLayout]]:
    """Return the files in order, and each layout by the path of a folder or file that has it."""
    unlisted = [item for item in found if isinstance(item, File)]
    names = foreign.names
    if 0 < len(unlisted) < len(found) and not names and not foreign.declared.types:
        raise DataError(
            f"{unlisted[0].path} is in no {NAME}, but the paths also hold a data set; name the "
            "folders or files to read in a list"
        )
    if orphan := next(filter(None, map(orphan_problem, unlisted)), None):
        if not names and not foreign.declared.types:
            raise DataError(f"{orphan}; restore it, or pass names= to read what is there")
        warnings.warn(orphan, FeedWarning, stacklevel=4)
    scanned = list(scan(unlisted))
    guessed, growth = foreign.layout(scanned) if unlisted else (None, 1.0)
    parts, layouts, remaining = [], {}, iter(scanned)
    for item in found:
        if isinstance(item, Listed):
            layout = layouts[item.folder.path] = item.manifest.layout
            if names and set(names) != set(layout.schema):
                raise ArgumentError(
                    f"{item.folder / NAME} names the fields {list(layout.schema)} already; leave "
                    "names= out, and pick fields with columns="
                )
            if foreign.kind not in (None, layout.kind):
                raise ArgumentError(
                    f"{item.folder / NAME} has {layout.kind} as records; leave records= out"
                )
            parts += [RecordFile.of_shard(item.file_of(s), s, layout) for s in item.shards]
        elif guessed:
            layouts[unlisted[0].path] = guessed
            parts.append(RecordFile.of_scan(next(remaining), guessed, growth))
    is_remote = any(part.file.is_remote and part.layout.kind == IMAGES for part in parts)
    return list(each_of(_with_rows_only, parts, is_remote)), layouts


def _with_rows_only(part: RecordFile) -> RecordFile:
    part = part.with_images_found()
    return replace(part, chunks=part.chunks[part.chunks[:, 4] != 0]) if part.images else part


def _common_schema(
    layouts: dict[str, RecordLayout], columns: tuple[str, ...] | None, declared: Declared
) -> Schema:
    # A feed that made no row may have left a data set with no field.
    schemas = {path: layout.schema for path, layout in layouts.items() if layout.schema}
    if not schemas:
        return dict(declared.types)
    (first_path, first), *others = schemas.items()
    declared.require_in(first, first_path)
    wanted = wanted_fields(columns, first, first_path) if columns else list(first)
    for path, schema in others:
        for name in [*wanted, *(() if columns else schema)]:
            if (name in first) != (name in schema):
                has, lacks = (first_path, path) if name in first else (path, first_path)
                raise SchemaError(
                    f"field {name!r} is in {has} but not in {lacks}; read the fields that all "
                    "have with columns="
                )
            if name not in declared.types and first[name] != schema[name]:
                raise SchemaError(
                    f"field {name!r} is {first[name]!r} in {first_path} but {schema[name]!r} in "
                    f"{path}; declare a type that holds both, as in "
                    + declaration(name, first[name])
                )
    return {name: declared.types.get(name, first[name]) for name in wanted}

"""The source of `read_arrow`."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.fit import Declared, as_columns, fit_columns, wanted_fields
from raydata_feed.columns.types import Schema
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.formats.ipc import read_index, schema_in
from raydata_feed.sources.arrow_chunks import ArrowChunk, chunks_of, read_chunk
from raydata_feed.sources.arrow_fields import ArrowFields, are_stored_plainly, features_in
from raydata_feed.sources.common_schema import common_schema
from raydata_feed.sources.protocol import Chunked, Chunks, first_of
from raydata_feed.storage.file import File, each_of


class _Form:
    """What the files that have one Arrow schema have in common."""

    def __init__(
        self, schema: bytes, file: File, columns: tuple[str, ...] | None, declared: Declared
    ) -> None:
        read_path = _refuse_path if file.is_remote else _read_local_path
        self.schema = schema
        self.fields = ArrowFields(features_in(schema_in(schema)), declared, columns, read_path)
        self.stored_as = {name: column for name, (column, _) in self.empty(file).items()}

    def holds_files(self, names: Iterable[str]) -> bool:
        columns = (self.stored_as[name] for name in names if name in self.stored_as)
        return self.fields.holds_files(schema_in(self.schema), columns)

    def empty(self, file: File) -> dict[str, tuple[str, Any]]:
        return self.fields.empty(schema_in(self.schema), file.path)


class ArrowFiles(Chunked):
    """A source of Arrow IPC files or streams. It finds all their batches when it is made."""

    schema: Schema

    def __init__(
        self, files: list[File], columns: tuple[str, ...] | None, declared: Declared
    ) -> None:
        self.files, self._declared = files, declared
        self._forms: list[_Form] = []
        self._chunks: list[tuple[int, ArrowChunk]] = []
        forms: dict[tuple[bytes, bool], _Form] = {}
        parts, file_rows = [], []
        for number, index in enumerate(each_of(read_index, files, files[0].is_remote)):
            file = files[number]
            if (key := (index.schema, file.is_remote)) not in forms:
                try:
                    forms[key] = _Form(index.schema, file, columns, declared)
                except UnicodeError:
                    raise DataError(f"{file.path} is damaged: a name is not UTF-8") from None
                parts.append((file.path, {n: a for n, (_, a) in forms[key].empty(file).items()}))
            self._forms.append(forms[key])
            self._chunks += [(number, chunk) for chunk in chunks_of(index)]
            file_rows.append(sum(batch.rows for batch in index.batches))
        fields = _fields_among([own for _, own in parts])
        declared.require_in(fields, files[0].path)
        if not (names := wanted_fields(columns, fields, files[0].path)):
            raise SchemaError(f"{files[0].path} has no column")
        self.schema = common_schema(parts, names, declared)
        first, *others = (form.fields.label_names(names) for form in forms.values())
        self.label_names = first if all(each == first for each in others) else None
        self._file_offsets = offsets_of(file_rows)
        offsets = offsets_of([chunk.rows for _, chunk in self._chunks])
        self.num_rows = self.id_range = int(offsets[-1])
        self._offsets = offsets
        self.chunks = Chunks(offsets[:-1], offsets[1:], self._decoded_sizes())
        self.only_copies = (
            are_stored_plainly(self.schema)
            and not any(file.is_remote for file in files)
            and not any(chunk.is_compressed for _, chunk in self._chunks)
            and not any(form.holds_files(names) for form in forms.values())
        )
        self._identity = [(file.name, file.size) for file in files], names, repr(declared)

    def __str__(self) -> str:
        return f"read_arrow({first_of(self.files)})"

    def identity(self) -> object:
        return self._identity

    def name_row(self, row_id: int) -> str:
        number = int(np.searchsorted(self._file_offsets, row_id, "right")) - 1
        name = f"row {row_id - self._file_offsets[number]} of {self.files[number].path}"
        return f"{name} (row id {row_id})" if number else name

    def read(self, chunk: int) -> Block:
        number, stored = self._chunks[chunk]
        form = self._forms[number]
        columns = {form.stored_as[name] for name in self.schema if name in form.stored_as}
        return self._block(chunk, read_chunk(self.files[number], form.schema, stored, columns))

    def _block(self, chunk: int, table: Any) -> Block:
        form, first = self._forms[self._chunks[chunk][0]], int(self._offsets[chunk])

        def name_row(row: int) -> str:
            return self.name_row(first + row)

        columns = {form.stored_as[name] for name in self.schema if name in form.stored_as}
        fields = form.fields.of({name: table[name] for name in columns}, self.schema, name_row)
        for name in fields.keys() & columns:
            # `Batch.to_arrow` notes there that a column's nulls are NaT.
            if any(key.startswith(b"raydata_feed") for key in table.field(name).metadata or ()):
                fields[name] = as_columns(table.select([name]), str(self))[name]
        fields = {name: fields.get(name, pa.nulls(len(table))) for name in self.schema}
        fitted = fit_columns(fields, self.schema, self._declared, name_row)
        return Block(fitted, np.arange(first, first + len(table)))

    def _decoded_sizes(self) -> Any:
        """Estimate each chunk's bytes, from the first chunk that is stored in the same way."""
        samples: dict[tuple[bool, bool], tuple[float, float]] = {}
        sizes = []
        for at, (_, chunk) in enumerate(self._chunks):
            if (way := (chunk.is_compressed, bool(chunk.dictionaries))) not in samples:
                samples[way] = self._sample(at)
            share, per_row = samples[way]
            # How far rows swell in decoding cannot be told from their stored size.
            sizes.append(max(chunk.stored_bytes * share, chunk.rows * (per_row if any(way) else 1)))
        return np.array(sizes, np.int64)

    def _sample(self, at: int) -> tuple[float, float]:
        """Return the decoded size of a chunk: as a share of all its columns, and for each row."""
        number, chunk = self._chunks[at]
        table = read_chunk(self.files[number], self._forms[number].schema, chunk, None)
        nbytes = whole = max(table.get_total_buffer_size(), 1)
        with suppress(SchemaError, DataError):  # The feed may leave these rows out.
            nbytes = sum(column.nbytes for column in self._block(at, table).columns.values())
        return nbytes / whole, nbytes / chunk.rows


def _fields_among(parts: list[dict[str, Any]]) -> list[str]:
    """Return all fields. A column of nulls is none if other files have members under its name."""
    names = dict.fromkeys(name for part in parts for name in part)
    divided = {name[:at] for name in names for at, mark in enumerate(name) if mark == "."}
    return [
        name
        for name in names
        if name not in divided or any(name in p and p[name].type != pa.null() for p in parts)
    ]


def _read_local_path(path: str) -> bytes:
    if "://" in path:
        raise ValueError("read_arrow follows no URL; load the data set and use from_huggingface")
    return Path(path).read_bytes()


def _refuse_path(path: str) -> bytes:
    raise ValueError(
        "a remote file may not name others; load the data set and use from_huggingface"
    )

"""The source behind a `ChunkedSource`, whose chunks a user's method reads."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import late_field_error
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import checksums, offsets_of
from raydata_feed.columns.fit import Declared, as_columns, fit_columns, fit_inferred
from raydata_feed.columns.samples import detached
from raydata_feed.columns.types import Schema
from raydata_feed.columns.values import values_of
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.sources.common_schema import common_schema
from raydata_feed.sources.generator import identities_of
from raydata_feed.sources.protocol import Chunked, Chunks
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.storage.sampling import spread
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.function import UserCode, blame

_SAMPLED_CHUNKS = 3


class OwnStore(Chunked):
    """A source that reads a few of its chunks when it is made, for their types and sizes."""

    schema: Schema
    code: UserCode

    def __init__(
        self,
        name: str,
        read: Callable[[Any], Any],
        keys: list[Any],
        counts: list[int] | None,
        declared: Declared,
    ) -> None:
        self.code = UserCode(read, name, Purpose.SOURCE)
        self._keys, self._counts, self._declared = keys, counts, declared
        self._bounds = np.arange(len(keys) + 1) << INDEX_BITS
        if counts is not None:
            self._bounds = offsets_of(counts)
            self.num_rows = self.id_range = sum(counts)
        sampled = self._sampled_columns()
        fields = list(
            dict.fromkeys([*(n for own in sampled.values() for n in own), *declared.fills])
        )
        if sampled:
            declared.require_in(fields, str(self))
        elif not (fields := list(declared.types)):
            raise SchemaError(f"{self} has no row to show its fields; declare them with schema=")
        parts = [(self._name_chunk(chunk), columns) for chunk, columns in sampled.items()]
        self.schema = self._all_fields = common_schema(parts, fields, declared)
        blocks = {chunk: self._block(chunk, columns) for chunk, columns in sampled.items()}
        self._checksums = {chunk: _checksums(block) for chunk, block in blocks.items()}
        nbytes = np.full(len(keys), max((block.nbytes for block in blocks.values()), default=0))
        if counts is not None:
            per_row = max((block.nbytes // len(block) for block in blocks.values()), default=0)
            nbytes = np.diff(self._bounds) * per_row
        self.chunks = Chunks(self._bounds[:-1], self._bounds[1:], nbytes)
        self._identity = (
            name,
            keys and identities_of(keys),
            counts,
            repr(self.schema),
            repr(declared),
        )
        self._sample = sample_of_data_set(keys), self._checksums

    def __str__(self) -> str:
        return self.code.role

    @property
    def label(self) -> str:
        return f"{self}.read"

    def identity(self) -> object:
        return self._identity

    def sampled_content(self) -> object:
        return self._sample

    def held_data(self) -> list[Any]:
        return [self._keys]

    def name_row(self, row_id: int) -> str:
        chunk = int(self._bounds.searchsorted(row_id, "right")) - 1
        return f"row {row_id - self._bounds[chunk]} of {self._name_chunk(chunk)}"

    def read(self, chunk: int) -> Block:
        block = self._block(chunk, self._columns(chunk))
        if chunk in self._checksums and _checksums(block) != self._checksums[chunk]:
            raise DataError(
                f"{self._name_chunk(chunk)} has other rows than when the feed was built; read must "
                "return the same rows in the same order each time, so build the feed again if the "
                "store has changed"
            )
        return Block({name: block.columns[name] for name in self.schema}, block.ids)

    def _name_chunk(self, chunk: int) -> str:
        return f"chunk {self._keys[chunk]!r:.200} of {self}"

    def _sampled_columns(self) -> dict[int, dict[str, Any]]:
        """Read the first, the middle and the last chunk, and more only while those are empty."""
        numbers = np.flatnonzero(np.diff(self._bounds)).tolist()
        chosen = [numbers[at] for at in spread(len(numbers), _SAMPLED_CHUNKS)]
        sampled = {chunk: columns for chunk in chosen if (columns := self._columns(chunk))}
        for chunk in numbers:
            if not sampled and chunk not in chosen and (columns := self._columns(chunk)):
                sampled[chunk] = columns
        return sampled

    def _columns(self, chunk: int) -> dict[str, Any]:
        """Return what the user's method reads, or {} if that has no row."""
        holder = self._name_chunk(chunk)
        try:
            made = self.code.fn(self._keys[chunk])
        except Exception as error:
            blame(error, self.label, f"chunk {self._keys[chunk]!r:.200}")
            raise
        is_bare = isinstance(made, pa.Table | pa.RecordBatch) and not made.num_columns
        if is_bare or (isinstance(made, Mapping) and not made):
            columns = {}
        else:
            columns = detached(as_columns(made, f"what read returns for {holder}", self._declared))
        rows = len(next(iter(columns.values()), ()))
        if self._counts is not None and rows != self._counts[chunk]:
            raise DataError(
                f"{holder} has {rows:,} rows, but num_rows gave {self._counts[chunk]:,} when the "
                "feed was built; build the feed again if the store has changed"
            )
        return columns if rows else {}

    def _block(self, chunk: int, columns: dict[str, Any]) -> Block:
        schema, first = self._all_fields, int(self._bounds[chunk])
        if not (rows := len(next(iter(columns.values()), ()))):
            return Block(
                {name: kind.empty() for name, kind in schema.items()}, np.zeros(0, np.int64)
            )

        def name_row(row: int) -> str:
            return self.name_row(first + row)

        for name in columns:
            if name not in schema:
                values = values_of(fit_inferred({name: columns[name]}, str(self), name_row)[name])
                # A column of only nulls tells nothing, and may stand for a struct's members.
                for row in (at for at, value in enumerate(values) if value is not None):
                    raise late_field_error(name, values[row], name_row(row), list(schema))
        known = {name: column for name, column in columns.items() if name in schema}
        known = known or {next(iter(schema)): [None] * rows}
        fitted = fit_columns(known, schema, self._declared, name_row)
        return Block(fitted, np.arange(first, first + rows))


def _checksums(block: Block) -> list[list[int]]:
    return list(map(checksums, block.columns.values()))

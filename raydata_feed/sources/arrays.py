"""The source of `from_arrays`, and the bare row numbers that `from_items` starts from."""

import copy
from itertools import chain
from typing import Any, Self

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, Compound, Nested, checksums, cut, is_stretch, take
from raydata_feed.columns.fit import Declared, as_columns, fit_columns, schema_of_columns
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.columns.types import Array, Schema
from raydata_feed.sources.protocol import INSPECTED_ROWS, Indexed
from raydata_feed.sources.value_sample import sampled_indices

_SAMPLED_BYTES, _SAMPLED_ROWS = 4 * 2**20, 1024


class Arrays(Indexed):
    """A source whose columns are all in memory."""

    schema: Schema
    columns: Columns

    def __init__(self, table: Any, declared: Declared) -> None:
        given = as_columns(table, str(self), declared)
        declared.require_in(given, str(self))
        self.schema = schema_of_columns(given, declared, str(self))
        self.columns = fit_columns(given, self.schema, declared, self.name_row)
        self.num_rows = self.id_range = len(next(iter(self.columns.values())))
        for column in chain(
            *(c.parts.values() if isinstance(c, Compound) else [c] for c in self.columns.values())
        ):
            if isinstance(column, Nested) and isinstance(column.items, np.ndarray):
                # Computed here, the offsets are shared by all readers; otherwise each would compute
                # its own.
                _ = column.byte_offsets
        self._identity = self.num_rows, [(n, repr(kind)) for n, kind in self.schema.items()]

    def __str__(self) -> str:
        return "from_arrays"

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def identity(self) -> object:
        return self._identity

    def content(self) -> object:
        return self._identity, list(map(checksums, self.columns.values()))

    def sampled_content(self) -> object:
        """Return checksums of some rows, or of all if the data is small.

        Saved state holds a digest of this, so it must not change.
        """
        most = self.num_rows
        if (nbytes := self.nbytes) > _SAMPLED_BYTES:
            most = max(min(most * _SAMPLED_BYTES // nbytes, _SAMPLED_ROWS), 3)
        rows = sampled_indices(self.num_rows, most)
        return [checksums(take(column, rows)) for column in self.columns.values()]

    def project(self, names: tuple[str, ...]) -> Self:
        narrow = super().project(names)
        narrow.columns = {name: self.columns[name] for name in names}
        if self._unprojected is None:
            # Only the inspected rows are kept, since all that is kept travels to the readers.
            pack_fields = narrow._unprojected = copy.copy(self)
            pack_fields.num_rows = min(self.num_rows, INSPECTED_ROWS)
            pack_fields.schema = {
                name: kind for name, kind in self.schema.items() if name in PACK_FIELDS
            }
            pack_fields.columns = {
                n: cut(self.columns[n], 0, pack_fields.num_rows) for n in pack_fields.schema
            }
        return narrow

    def take(self, ids: Array) -> Block:
        if is_stretch(ids):
            first, stop = int(ids[0]), int(ids[-1]) + 1
            return Block({n: cut(column, first, stop) for n, column in self.columns.items()}, ids)
        return Block({name: take(column, ids) for name, column in self.columns.items()}, ids)


class RowNumbers(Indexed):
    """Rows with no field, for a step to fill."""

    def __init__(self, num_rows: int) -> None:
        self.num_rows = self.id_range = num_rows

    def __str__(self) -> str:
        return "from_items"

    def identity(self) -> object:
        return self.num_rows

    def take(self, ids: Array) -> Block:
        return Block({}, ids)

"""The source of `from_arrays`, and the bare row numbers that `from_items` starts from."""

import copy
from itertools import chain
from typing import Any, Self

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import (
    Column,
    Columns,
    Compound,
    Nested,
    arrays_in,
    checksums,
    cut,
    is_stretch,
    take,
)
from raydata_feed.columns.fit import Declared, as_columns, fit_columns, schema_of_columns
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.columns.types import Array, Schema, Sequence
from raydata_feed.sources.guarded_columns import file_ranges, take_guarded
from raydata_feed.sources.mapped_columns import converted_bytes, mapped_columns, take_mapped
from raydata_feed.sources.outlines import blank_rows, plain_item
from raydata_feed.sources.protocol import INSPECTED_ROWS, Indexed
from raydata_feed.sources.value_sample import sampled_indices
from raydata_feed.storage import guarded_copy
from raydata_feed.usercode.memmaps import is_in_memmap, require_uncut

_SAMPLED_BYTES, _SAMPLED_ROWS = 4 * 2**20, 1024


class Arrays(Indexed):
    """A source whose columns are all in memory, or in memmaps."""

    schema: Schema

    def __init__(self, table: Any, declared: Declared) -> None:
        self._mapped = mapped_columns(table, declared.types)
        """These columns are converted to their fields' types only as their rows are taken."""
        if self._mapped:
            table = {**table, **{n: np.empty((len(c), 0)) for n, c in self._mapped.items()}}
        given = as_columns(table, str(self), declared)
        declared.require_in(given, str(self))
        self.num_rows = self.id_range = len(next(iter(given.values())))
        given |= {name: take_mapped(c, np.arange(1)) for name, c in self._mapped.items()}
        self.schema = schema_of_columns(given, declared, str(self))
        fitted = fit_columns(given, self.schema, declared, self.name_row)
        self._sizes = {name: column.nbytes for name, column in fitted.items()}
        for name, mapped in self._mapped.items():
            self._sizes[name] = converted_bytes(mapped, self.schema[name], fitted.pop(name))
        self._files = file_ranges(fitted | self._mapped)
        """For each column that is mapped from files, this says which bytes they must have."""
        self._hold(fitted)
        for column in chain(
            *(c.parts.values() if isinstance(c, Compound) else [c] for c in fitted.values())
        ):
            if isinstance(column, Nested) and isinstance(column.items, np.ndarray):
                # Computed here, the offsets are shared by all readers; otherwise each would compute
                # its own.
                _ = column.byte_offsets
        self._identity = self.num_rows, [(n, repr(kind)) for n, kind in self.schema.items()]

    def _hold(self, ready: Columns) -> None:
        self._files = {n: own for n, own in self._files.items() if n in ready or n in self._mapped}
        self._ready, self.has_outline = ready, bool(self._mapped or self._files)
        self.columns = None if self.has_outline else ready
        arrays = chain(*map(arrays_in, (ready | self._mapped).values()))
        self._in_memmaps = [array for array in arrays if is_in_memmap(array)]
        self.only_copies = guarded_copy.IS_AVAILABLE or not self._in_memmaps

    def __str__(self) -> str:
        return "from_arrays"

    @property
    def nbytes(self) -> int:
        return sum(self._sizes[name] for name in self.schema)

    def identity(self) -> object:
        return self._identity

    def content(self) -> object:
        self._require_uncut()
        sums: list[object] = list(map(checksums, self._ready.values()))
        for name, column in self._mapped.items():
            step = max(self.num_rows * _SAMPLED_BYTES // self._sizes[name], 1)
            for start in range(0, self.num_rows, step):
                rows = np.arange(start, min(start + step, self.num_rows))
                sums.append(checksums(take_mapped(column, rows)))
        return self._identity, sums

    def sampled_content(self) -> object:
        """Return checksums of some rows, or of all if the data is small.

        Saved state holds a digest of this, so it must not change.
        """
        most = self.num_rows
        if (nbytes := self.nbytes) > _SAMPLED_BYTES:
            most = max(min(most * _SAMPLED_BYTES // nbytes, _SAMPLED_ROWS), 3)
        rows = sampled_indices(self.num_rows, most)
        self._require_uncut()
        return [checksums(self._rows_of(name, rows)) for name in self.schema]

    def project(self, names: tuple[str, ...]) -> Self:
        narrow = super().project(names)
        narrow._mapped = {name: self._mapped[name] for name in names if name in self._mapped}
        narrow._hold({name: self._ready[name] for name in names if name in self._ready})
        if self._unprojected is None:
            # Only the inspected rows are kept, since all that is kept travels to the readers.
            pack_fields = narrow._unprojected = copy.copy(self)
            rows = pack_fields.num_rows = min(self.num_rows, INSPECTED_ROWS)
            pack_fields.schema = {
                name: kind for name, kind in self.schema.items() if name in PACK_FIELDS
            }
            pack_fields._mapped = {n: c for n, c in self._mapped.items() if n in PACK_FIELDS}
            pack_fields._hold(
                {n: cut(column, 0, rows) for n, column in self._ready.items() if n in PACK_FIELDS}
            )
        return narrow

    def take(self, ids: Array) -> Block:
        self._require_uncut()
        if self.columns is not None and is_stretch(ids):
            first, stop = int(ids[0]), int(ids[-1]) + 1
            return Block({n: cut(column, first, stop) for n, column in self._ready.items()}, ids)
        return Block({name: self._rows_of(name, ids) for name in self.schema}, ids)

    def take_pieces(self, ids: Array, starts: Array, lengths: Array) -> Block | None:
        self._require_uncut()
        stored, cut, sizes = self._ready | self._mapped, Columns(), None
        for name, kind in self.schema.items():
            if not isinstance(kind, Sequence):
                cut[name] = self._rows_of(name, ids)
                continue
            column = stored[name]
            if not (isinstance(column, Nested) and isinstance(column.items, np.ndarray)):
                return None
            firsts, stops = np.split(self._take(name, column.offsets, np.append(ids, ids + 1)), 2)
            if sizes is not None and not np.array_equal(sizes, stops - firsts):
                return None
            sizes, firsts = stops - firsts, firsts + starts
            # Every other row of these offsets is a piece.
            offsets = np.stack([firsts, np.minimum(firsts + lengths, stops)], axis=1).reshape(-1)
            pieces, rows = Nested("sequence", offsets, column.items), np.arange(len(ids)) * 2
            is_guarded = name in self._files
            cut[name] = self._take(name, pieces, rows) if is_guarded else take_mapped(pieces, rows)
        fitted = fit_columns(cut, self.schema, Declared(), lambda row: self.name_row(int(ids[row])))
        return Block(fitted, ids)

    def outline(self, ids: Array) -> Columns:
        self._require_uncut()
        return {name: self._outline_of(name, ids) for name in self.schema}

    def _outline_of(self, name: str, ids: Array) -> Column:
        kind, column = self.schema[name], self._mapped.get(name, self._ready.get(name))
        # The weight of a number or of a mask depends on its values.
        if (item := plain_item(kind)) is not None and item.kind != "b":
            if isinstance(column, np.ndarray):
                return blank_rows(kind, np.full(len(ids), column.shape[1]))
            if isinstance(column, Nested) and isinstance(column.items, np.ndarray):
                ends = self._take(name, column.offsets, np.concatenate([ids, ids + 1]))
                return blank_rows(kind, ends[len(ids) :] - ends[: len(ids)])
        return self._rows_of(name, ids)

    def _rows_of(self, name: str, ids: Array) -> Column:
        if name not in self._mapped:
            return self._take(name, self._ready[name], ids)  # type: ignore[no-any-return]
        rows, kind = {name: self._take(name, self._mapped[name], ids)}, {name: self.schema[name]}
        return fit_columns(rows, kind, Declared(), lambda row: self.name_row(int(ids[row])))[name]

    def _take(self, name: str, column: Any, rows: Array) -> Any:
        if name not in self._files:
            return (take_mapped if name in self._mapped else take)(column, rows)
        try:
            return take_guarded(column, rows, self._files[name])
        finally:  # The page in which a file was cut gives zeros, and no error.
            self._require_uncut()

    def _require_uncut(self) -> None:
        for array in self._in_memmaps:
            require_uncut(array)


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

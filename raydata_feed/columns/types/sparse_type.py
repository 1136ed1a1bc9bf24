"""The sparse type: ids below a limit, with or without a value for each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.columns.arrays import Array, as_array, is_foreign_sparse
from raydata_feed.columns.build import build_part, foreign_rows
from raydata_feed.columns.cast import cast
from raydata_feed.columns.column import Column, Compound, Nested
from raydata_feed.columns.field_type import (
    CandidateType,
    FieldType,
    Schema,
    Slicer,
    innermost,
    is_list_fill,
    type_of,
)
from raydata_feed.columns.infer import unify
from raydata_feed.columns.mismatch import InvalidValue, Mismatch
from raydata_feed.columns.sparse import Sparse, SparseRow, from_foreign, unchecked_sparse
from raydata_feed.columns.types.compound_type import (
    CompoundType,
    array_wrapper,
    numbers_part,
    require_counts,
)
from raydata_feed.columns.types.dense_type import Dense, dense
from raydata_feed.columns.types.sequence_type import Sequence, SequenceCandidate
from raydata_feed.primitives.arguments import whole_number

_ID = Dense(np.dtype(np.int64))
_IDS = Sequence(_ID)


@dataclass(frozen=True, repr=False)
class SparseType(CompoundType):
    """The type of a field whose rows are ids below `dim`, or (id, value) pairs."""

    dim: int
    value: Dense | None = None

    tag = "sparse"
    value_class = SparseRow
    fill_example = "[]"
    blank = ()

    def __repr__(self) -> str:
        return f"rf.sparse({self.dim}" + (f', "{self.value.dtype}")' if self.value else ")")

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self.value.dtype if self.value else None

    @property
    def parts(self) -> Schema:
        ids: Schema = {"indices": _IDS}
        return ids | {"values": Sequence(self.value)} if self.value else ids

    @classmethod
    def infer(cls, value: Any) -> CandidateType | None:
        if isinstance(value, SparseRow):
            return value.kind
        if not is_foreign_sparse(value) or (rows := from_foreign(value)) is None:
            return None
        kind = SparseType(rows.dim, Dense(rows.values.dtype))
        return kind if _is_one_row(value) else SequenceCandidate(kind)

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> "SparseType | None":
        if isinstance(one, SparseType) and isinstance(other, SparseType):
            if one.dim != other.dim or not one.value or not other.value:
                return None
            value: Any = unify(one.value, other.value)
            return SparseType(one.dim, value)
        # A user's function may have rebuilt some of the rows as plain lists.
        if isinstance(one, SparseType) and isinstance(other, SequenceCandidate):
            return one
        if isinstance(other, SparseType) and isinstance(one, SequenceCandidate):
            return other
        return None

    @classmethod
    def from_batch(cls, given: Any, what: str) -> Compound | None:
        if not isinstance(given, Sparse):
            return None
        offsets = as_array(given.indptr).astype(np.int64)
        ids = numbers_part(given.indices, offsets, f"the ids of {what}", is_flat=True)
        if given.values is None:
            return Compound(SparseType(given.dim), {"indices": ids})
        values: Any = numbers_part(given.values, offsets, f"the values of {what}", is_flat=True)
        kind = SparseType(given.dim, Dense(values.items.dtype))
        return Compound(kind, {"indices": ids, "values": values})

    def build(self, values: list[Any], classes: set[type]) -> Compound:
        rows = list(map(_as_row, values))
        if self.value is None:
            return self.cast(Compound(self, {"indices": self._build_ids(rows)}))
        try:
            ids = [[id for id, _ in row] for row in rows]
        except (TypeError, ValueError):
            found = Mismatch.of_value(values[0]).found
            raise InvalidValue(0, f"{found}, where {self!r} takes (id, value) pairs") from None
        numbers = [[value for _, value in row] for row in rows]
        parts = {
            "indices": build_part(ids, _IDS),
            "values": build_part(numbers, Sequence(self.value)),
        }
        return self.cast(Compound(self, parts))

    def _build_ids(self, rows: list[Any]) -> Column:
        if any(isinstance(id, bool | np.bool_) for row in rows if _is_list(row) for id in row[:1]):
            raise InvalidValue(0, "bools, which are no ids; for a mask, pass np.flatnonzero(mask)")
        try:
            return build_part(rows, _IDS)
        except Mismatch as mismatch:
            if mismatch.found != "shape (2,)":
                raise
            advice = f'(id, value) pairs, which need rf.sparse({self.dim}, "float32") or the like'
            raise InvalidValue(0, advice) from None

    def cast(self, column: Column) -> Compound:
        """Sequences of ids, and sequences of (id, value) pairs, can be cast too."""
        return super().cast(column if isinstance(column, Compound) else self._of_sequences(column))

    def _of_sequences(self, column: Column) -> Compound:
        if self.value is None:
            return Compound(self, {"indices": cast(column, _IDS)})
        number = innermost(type_of(column))
        dtype = number.dtype if isinstance(number, Dense) else self.value.dtype
        pairs: Any = cast(column, Sequence(Dense(dtype, (2,))))
        ids, values = (Nested("sequence", pairs.offsets, part.copy()) for part in pairs.items.T)
        return Compound(self, {"indices": cast(ids, _IDS), "values": values})

    def check(self, parts: dict[str, Any]) -> None:
        ids, dim = parts["indices"], self.dim
        if "values" in parts:
            require_counts(parts["values"], np.diff(ids.offsets), "{} values for {} ids")
        if (wrong := np.flatnonzero((ids.items < 0) | (ids.items >= dim))).size:
            found = f"the id {ids.items[wrong[0]]}, but with dim={dim} ids run from 0 to {dim - 1}"
            raise InvalidValue(int(wrong[0]), found).within(ids.offsets)

    def fill_value(self, fill: Any) -> Any:
        return fill if is_list_fill(fill) else None

    def to_values(self, column: Any) -> list[SparseRow]:
        ids = column.parts["indices"]
        items = ids.items.tolist()
        if self.value:
            items = list(zip(items, _numbers(column.parts["values"].items), strict=True))
        bounds = pairwise(ids.offsets.tolist())
        return [SparseRow(items[start:stop], self) for start, stop in bounds]

    def slicer(self, name: str, column: Any, framework: str) -> Slicer:
        arrays = [part.items for part in column.parts.values()]
        slicers = [type_of(array).slicer(name, array, framework) for array in arrays]
        return self._slicer(column, slicers, array_wrapper(framework))

    def item_slicer(self, name: str, column: Any, framework: str) -> Slicer:
        arrays = [part.items for part in column.parts.values()]
        slicers = [type_of(array).item_slicer(name, array, framework) for array in arrays]
        return self._slicer(column, slicers, array_wrapper("numpy"))

    def _slicer(self, column: Any, slicers: list[Slicer], wrap: Callable[[Array], Any]) -> Slicer:
        offsets, dim = column.parts["indices"].offsets, self.dim
        slice_ids, slice_values = slicers[0], slicers[1] if self.value else None

        def slice_rows(start: int, stop: int) -> Sparse:
            indptr = offsets[start : stop + 1]
            start, stop = indptr.item(0), indptr.item(-1)
            values = slice_values(start, stop) if slice_values else None
            return unchecked_sparse(wrap(indptr - start), slice_ids(start, stop), values, dim)

        return slice_rows

    @property
    def arrow_name(self) -> str:
        return f"sparse {self.dim}"

    @classmethod
    def of_parts(cls, arrow_name: str, parts: dict[str, FieldType | None]) -> "SparseType | None":
        if not (dim := re.fullmatch(r"sparse ([1-9]\d{0,18})", arrow_name)):
            return None
        value = getattr(parts.get("values"), "item", None)
        return SparseType(int(dim[1]), Dense(value.dtype) if isinstance(value, Dense) else None)

    def to_json(self) -> dict[str, Any]:
        return {"type": self.tag, "dim": self.dim, "value": self.value and self.value.to_json()}

    @classmethod
    def from_json(cls, entry: Any, parse: Callable[[Any], FieldType]) -> "SparseType | None":
        match entry:
            case {"dim": int(dim), "value": None}:
                return sparse(dim)
            case {"dim": int(dim), "value": {"type": "dense", "shape": []}}:
                value: Any = parse(entry["value"])
                return sparse(dim, value.dtype)
        return None


def sparse(dim: int, dtype: npt.DTypeLike | None = None) -> SparseType:
    """Return the field type of a sparse vector, which is a list of ids or of (id, value) pairs.

    In a batch, such a field is a `Sparse`.

    Args:
        dim: The length of the vector. Ids run from 0 to `dim - 1`.
        dtype: The type of the values. With None, a row has ids alone.

    Returns:
        A field type, for `schema=`.

    Raises:
        ArgumentError: If `dim` is not a whole number from 1 up, or `dtype` is no number type.

    Example:
        >>> rf.from_arrays({"tags": [[0, 7], [3]]}, schema={"tags": rf.sparse(10)}).schema
        {'tags': rf.sparse(10)}
    """
    return SparseType(whole_number("dim", dim, 1), None if dtype is None else dense(dtype))


def _is_one_row(matrix: Any) -> bool:
    """Return whether a sparse array of SciPy or torch is one row, and not a sequence of rows.

    SciPy keeps a single row as a matrix. Torch has vectors, so its matrices are always sequences.
    """
    return bool(matrix.ndim == 1 or (hasattr(matrix, "tocoo") and matrix.shape[0] == 1))


def _is_list(row: Any) -> bool:
    return isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1


def _as_row(value: Any) -> Any:
    """Return a dict, a set or a foreign sparse row as a list, and a tensor as an array."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if is_foreign_sparse(value) and _is_one_row(value):
        return foreign_rows(value)[0]
    return sorted(value) if isinstance(value, set | frozenset) else as_array(value)


def _numbers(values: Array) -> list[Any]:
    """Return Python numbers, or NumPy's where those would lose a time's unit or a NaN's bits."""
    is_narrow = values.dtype.char in "efF"
    keeps_type = values.dtype.kind in "mM" or (is_narrow and np.isnan(values).any())
    return list(values) if keeps_type else values.tolist()

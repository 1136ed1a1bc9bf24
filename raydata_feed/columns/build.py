"""Columns of a given type from a list of Python values, one for each row."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array, is_foreign_sparse, is_pyg, with_nones
from raydata_feed.columns.cast import cast, cast_numbers, empty
from raydata_feed.columns.column import Column, Compound, Nested, concat, offsets_of
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.infer import is_one_row
from raydata_feed.columns.misfit import Invalid, Misfit, Null
from raydata_feed.columns.pyg import sample_of
from raydata_feed.columns.sparse import SparseRow, from_foreign
from raydata_feed.columns.types import (
    Array,
    Dense,
    FieldType,
    GraphType,
    Sequence,
    SparseType,
    Text,
)

_LISTS = {list, tuple, range, SparseRow}
_PLAIN = {bool, int, float, complex, np.ndarray, *_LISTS}


def build(values: list[Any], target: FieldType, fill: Any = None) -> Column:
    """Raises `Misfit` for the first row that does not fit. `fill` stands in for each None."""
    if not values:
        return empty(target)
    if fill is not None:
        values = [_filled(value, target, fill) for value in values]
    try:
        return _build(values, target)
    except Misfit:
        pass
    # Row by row finds the row at fault, and admits values that only clash with each other.
    columns = []
    for row, value in enumerate(values):
        try:
            columns.append(_build([value], target))
        except Misfit as misfit:
            raise type(misfit)(row, misfit.found) from None
    return concat(columns)


def filler(target: FieldType, fill: Any) -> Any:
    """What stands in for a missing value of type `target`, if `fill` is meant for that level."""
    is_list = isinstance(fill, list | tuple | np.ndarray)
    if isinstance(target, Sequence | SparseType):
        return fill if is_list else None
    if isinstance(target, Dense) and target.shape and not is_list:
        return np.full(target.shape, fill)
    return None if is_list and not (isinstance(target, Dense) and target.shape) else fill


def _filled(value: Any, target: FieldType, fill: Any) -> Any:
    if type(value) not in _PLAIN:
        value = with_nones(value)
    if value is None:
        return filler(target, fill)
    if isinstance(value, list | tuple):
        if isinstance(target, Sequence):
            return [_filled(item, target.item, fill) for item in value]
        if isinstance(target, Dense) and target.shape:
            return [_filled(item, Dense(target.dtype, target.shape[1:]), fill) for item in value]
    return value


def _build(values: list[Any], target: FieldType) -> Column:
    if not values:
        return empty(target)
    kinds = set(map(type, values))
    if type(None) in kinds:
        raise Null(0, "a null")
    if isinstance(target, GraphType):
        return cast(_graphs(values, target), target)
    if isinstance(target, SparseType):
        return cast(_sparse(values, target), target)
    if not isinstance(target, Dense | Sequence):
        return _strings(values, kinds, isinstance(target, Text))
    if not all(kind in _PLAIN or issubclass(kind, np.generic) for kind in kinds):
        values = [_rows_of(v) if is_foreign_sparse(v) else as_array(with_nones(v)) for v in values]
        kinds = set(map(type, values))
    if isinstance(target, Dense):
        return _dense(values, kinds, target)
    return _sequence(values, kinds, target)


def _strings(values: list[Any], kinds: set[type], text: bool) -> Nested:
    allowed = str if text else (bytes, bytearray, memoryview)
    if not all(issubclass(kind, allowed) for kind in kinds):
        raise _wrong_kind(values[0])
    try:
        encoded = list(map(str.encode if text else bytes, values))
    except UnicodeEncodeError:
        raise Misfit(0, "text that UTF-8 cannot hold") from None
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    return Nested("text" if text else "binary", offsets, np.frombuffer(b"".join(encoded), np.uint8))


def _dense(values: list[Any], kinds: set[type], target: Dense) -> Array:
    try:
        array = np.array(values)
    except ValueError:
        raise Misfit(0, "items of unequal length") from None
    except OverflowError:
        raise Misfit(0, "times that no one unit holds") from None
    if array.dtype == object:
        if any(item is None for item in array.flat):
            raise Null(0, "a null")
        raise _wrong_kind(values[0])
    if array.shape[1:] != target.shape:
        raise Misfit(
            0, f"shape {array.shape[1:]}" if array.ndim > 1 else _wrong_kind(values[0]).found
        )
    if _may_differ(values, kinds) and _may_have_changed(array, target.dtype):
        if len(values) > 1:
            raise Misfit(0, "values of several types")
        items: Any = build(list(values[0]), Dense(target.dtype, target.shape[1:]))
        return np.expand_dims(items, 0)
    return cast_numbers(array, target.dtype)


def _may_differ(values: list[Any], kinds: set[type]) -> bool:
    """Whether NumPy may have had to find one type for numbers of several."""
    if len(kinds) > 1 or kinds & _LISTS:
        return True
    if kinds <= {np.ndarray, np.datetime64, np.timedelta64}:
        return len({value.dtype for value in values}) > 1
    return kinds == {int}  # Some may need uint64.


def _may_have_changed(joined: Array, dtype: np.dtype[Any]) -> bool:
    """Beside floats, large integers round. Beside a finer unit, far times wrap round."""
    if joined.dtype.kind not in "fc":
        return joined.dtype.kind in "mM"
    exact = 2.0 ** min(np.finfo(dtype).nmant + 1 if dtype.kind in "fc" else 53, 53)
    with np.errstate(invalid="ignore"):
        return bool((np.abs(joined) >= np.float64(exact)).any())


def _sequence(values: list[Any], kinds: set[type], target: Sequence) -> Nested:
    if not kinds <= {list, tuple, range, np.ndarray, SparseRow}:
        raise _wrong_kind(values[0])
    try:
        offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    except TypeError:
        raise _wrong_kind(values[0]) from None
    if kinds == {np.ndarray} and len({(row.dtype, row.shape[1:]) for row in values}) == 1:
        joined = np.concatenate(values)
        if joined.dtype.kind not in "OUST":
            return Nested("sequence", offsets, cast(joined, target.item))
    items = list(chain.from_iterable(values))
    # One sequence alone may be taken apart item by item, as `build` does with rows.
    return Nested("sequence", offsets, (build if len(values) == 1 else _build)(items, target.item))


def _sparse(values: list[Any], target: SparseType) -> Compound:
    rows, types = list(map(_sparse_row, values)), target.parts
    if target.value is None:
        try:
            return Compound(target, {"indices": _build(_without_bools(rows), types["indices"])})
        except Misfit as misfit:
            if misfit.found != "shape (2,)":
                raise
            advice = f'(id, value) pairs, which need rf.sparse({target.dim}, "float32") or the like'
            raise Invalid(0, advice) from None
    try:
        ids = [[id for id, _ in row] for row in rows]
    except (TypeError, ValueError):
        raise Invalid(
            0, f"{_wrong_kind(values[0]).found}, where {target!r} takes (id, value) pairs"
        ) from None
    numbers = [[value for _, value in row] for row in rows]
    parts = {"indices": _build(ids, types["indices"]), "values": _build(numbers, types["values"])}
    return Compound(target, parts)


def _without_bools(rows: list[Any]) -> list[Any]:
    if any(isinstance(id, bool | np.bool_) for row in rows if _is_list(row) for id in row[:1]):
        raise Invalid(0, "bools, which are no ids; for a mask, pass np.flatnonzero(mask)")
    return rows


def _is_list(row: Any) -> bool:
    return isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1


def _sparse_row(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if is_foreign_sparse(value) and is_one_row(value):
        return _rows_of(value)[0]
    return sorted(value) if isinstance(value, set | frozenset) else as_array(value)


def _rows_of(matrix: Any) -> Any:
    if (rows := from_foreign(matrix)) is None:
        raise _wrong_kind(matrix)
    return rows.to_list()


def _graphs(values: list[Any], target: GraphType) -> Compound:
    graphs = [sample_of(value)["graph"] if is_pyg(value) else value for value in values]
    if not all(isinstance(graph, Graph) for graph in graphs):
        raise _wrong_kind(values[0])
    nodes, edges = [graph.num_nodes for graph in graphs], [graph.edges for graph in graphs]
    parts = {"num_nodes": _build(nodes, Dense(np.dtype(np.int64)))}
    try:
        parts["edges"] = _rows(edges, Dense(np.dtype(np.int64), (2,)))
    except Misfit as misfit:
        found = misfit.found
        if (shape := edges[0].shape)[1:] != (2,):
            found = f"shape {shape}, as of an edge_index that must be transposed"
        raise Invalid(0, f"edges with {found}; they are (source, target) pairs of ids") from None
    for what, kinds, features, counts in (
        ("node", target.node_feat, [graph.node_feat for graph in graphs], nodes),
        ("edge", target.edge_feat, [graph.edge_feat for graph in graphs], list(map(len, edges))),
    ):
        for given, count in zip(features, counts, strict=True):
            if count and given.keys() != kinds.keys():
                raise _other_features(what, given, kinds)
        for name, kind in kinds.items():
            try:
                parts[f"{what}_{name}"] = _rows([given.get(name, ()) for given in features], kind)
            except Misfit as misfit:
                raise Misfit(0, f"{misfit.found} in the {what} feature {name!r}") from None
    return Compound(target, parts)


def _rows(arrays: list[Any], kind: Dense) -> Nested:
    """A sequence for each array. One with no row fits whatever its type."""
    arrays = [a if type(a) is np.ndarray else np.asarray(as_array(a)) for a in arrays]
    if not all(array.ndim for array in arrays):
        raise Misfit(0, "a single value")
    filled = [array for array in arrays if len(array)]
    items: Any = _build(filled, Sequence(kind))
    return Nested("sequence", offsets_of(list(map(len, arrays))), items.items)


def _other_features(what: str, given: Mapping[str, Any], kinds: Mapping[str, Dense]) -> Misfit:
    if lacking := [name for name in kinds if name not in given]:
        return Invalid(0, f"no {what} feature {lacking[0]!r}; all graphs need the same features")
    extra = next(name for name in given if name not in kinds)
    return Misfit(0, f"the {what} feature {extra!r}")


def _wrong_kind(value: Any) -> Misfit:
    return Misfit(0, f"the {type(value).__name__} value {repr(value)[:60]}")

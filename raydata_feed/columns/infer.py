"""Field types from the first values of a field."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array, is_foreign_sparse, is_pyg, with_nones
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.pyg import sample_of
from raydata_feed.columns.sparse import SparseRow, from_foreign
from raydata_feed.columns.types import (
    DENSE_KINDS,
    Binary,
    Dense,
    FieldType,
    GraphType,
    Sequence,
    SparseType,
    Text,
    innermost,
)

PROBE_ROWS = 32
"""A type is taken from this many rows."""
PROBE_LIMIT = 4096
"""While the rows say too little (empty lists, nulls), the probe goes on to this many."""


class NoType(Exception):
    """No field type holds the values."""


@dataclass(frozen=True)
class _List:
    """A sequence whose item type may still be open."""

    item: "Guess"


@dataclass(frozen=True)
class _Graph:
    """The features of nodes and of edges: None until a graph has had some nodes or edges."""

    node_feat: dict[str, Dense] | None
    edge_feat: dict[str, Dense] | None


Guess = Dense | Text | Binary | SparseType | _List | _Graph | None


def guess(value: Any) -> Guess:
    if value is None:
        return None
    if isinstance(value, str):
        return Text()
    if isinstance(value, bytes | bytearray | memoryview):
        return Binary()
    if isinstance(value, SparseRow):
        return value.kind
    if isinstance(value, list | tuple | range):
        if isinstance(item := reduce(merge, map(guess, value), None), _Graph):
            raise NoType("a list of graphs, which no field type holds")
        return _List(item)
    if isinstance(value, Graph) or is_pyg(value):
        graph = value if isinstance(value, Graph) else sample_of(value)["graph"]
        return _Graph(
            _features(graph.node_feat, graph.num_nodes), _features(graph.edge_feat, graph.num_edges)
        )
    if is_foreign_sparse(value) and (rows := from_foreign(value)) is not None:
        kind = SparseType(rows.dim, Dense(rows.values.dtype))
        return kind if is_one_row(value) else _List(kind)
    if not isinstance(value, np.ndarray) and (items := with_nones(value)) is not value:
        return guess(items)
    array = np.asarray(value) if isinstance(value, int | float | complex) else as_array(value)
    if not isinstance(array, np.ndarray) or (array.dtype.kind in "OV" and not array.ndim):
        raise NoType(f"a value of type {type(value).__name__}, which no field type holds")
    if array.dtype.kind not in DENSE_KINDS:
        return guess(array.tolist())
    if array.shape == (0,) and array.dtype == np.float64:  # np.array([]) says nothing of its items.
        return _List(None)
    return Dense(array.dtype.newbyteorder("="), array.shape)


def is_one_row(matrix: Any) -> bool:
    """SciPy keeps one row as a matrix. Torch has vectors, so its matrices are sequences."""
    return bool(matrix.ndim == 1 or (hasattr(matrix, "tocoo") and matrix.shape[0] == 1))


def _features(features: dict[str, Any], rows: int) -> dict[str, Dense] | None:
    arrays = {name: np.asarray(as_array(values)) for name, values in features.items()}
    if not rows:  # np.array([]) says nothing of its items.
        arrays = {n: a for n, a in arrays.items() if a.ndim != 1 or a.dtype != np.float64}
    for name, array in arrays.items():
        if array.dtype.kind not in DENSE_KINDS:
            raise NoType(f"a graph whose feature {name!r} is not an array of numbers")
    kinds = {name: Dense(a.dtype.newbyteorder("="), a.shape[1:]) for name, a in arrays.items()}
    return kinds if rows or kinds else None


def _merged_features(
    one: dict[str, Dense] | None, other: dict[str, Dense] | None
) -> dict[str, Dense] | None:
    """All features of either, so that the fault is then found in the graph that lacks one."""
    if one is None or other is None:
        return other if one is None else one
    features = {**other, **one}
    for name in one.keys() & other.keys():
        wider = merge(one[name], other[name]) if one[name].shape == other[name].shape else None
        features[name] = wider if isinstance(wider, Dense) else one[name]
    return features


def merge(one: Guess, other: Guess) -> Guess:
    """The narrowest type that holds both."""
    if one is None or other is None or one == other:
        return one or other
    if isinstance(one, _Graph) and isinstance(other, _Graph):
        return _Graph(
            _merged_features(one.node_feat, other.node_feat),
            _merged_features(one.edge_feat, other.edge_feat),
        )
    if isinstance(one, SparseType) and one.value and isinstance(other, SparseType):
        if one.dim == other.dim and other.value:
            value: Any = merge(one.value, other.value)
            return SparseType(one.dim, value)
    elif isinstance(one, SparseType) and isinstance(other, _List):
        return one  # A function has rebuilt some rows as plain lists.
    elif isinstance(other, SparseType) and isinstance(one, _List):
        return other
    elif isinstance(one, Dense) and isinstance(other, Dense) and one.shape == other.shape:
        try:
            wider = np.promote_types(one.dtype, other.dtype)
            # NumPy's answer for int64 and uint64 is a float, which would round both.
            is_whole = {one.dtype.kind, other.dtype.kind} == {"i", "u"} and wider.kind == "f"
            return Dense(np.dtype(np.uint64) if is_whole else wider, one.shape)
        except TypeError:
            pass
    elif (first := _as_list(one)) and (second := _as_list(other)):
        return _List(merge(first.item, second.item))
    raise NoType(f"a value of type {settle(other)!r} after {settle(one)!r}")


def _as_list(kind: Guess) -> _List | None:
    if isinstance(kind, Dense) and kind.shape:
        return _List(Dense(kind.dtype, kind.shape[1:]))
    return kind if isinstance(kind, _List) else None


def is_open(kind: Guess) -> bool:
    if isinstance(kind, _Graph):
        return kind.node_feat is None or kind.edge_feat is None
    return is_open(kind.item) if isinstance(kind, _List) else kind is None


def settle(kind: Guess) -> FieldType:
    """What no value has shown is int64; a later value that does not fit names the declaration."""
    if isinstance(kind, _List):
        return Sequence(settle(kind.item))
    if isinstance(kind, _Graph):
        return GraphType.of(kind.node_feat or {}, kind.edge_feat or {})
    return kind or Dense(np.dtype(np.int64))


class Evidence:
    """The type of a field's first values. One that clashes is left for the cast to report."""

    def __init__(self, fill: Any = None) -> None:
        self._fill, self._seen = fill, 0
        self._kind: Guess = None

    @property
    def is_enough(self) -> bool:
        return self._seen >= (PROBE_LIMIT if is_open(self._kind) else PROBE_ROWS)

    @property
    def type(self) -> FieldType:
        return settle(self._kind or guess(self._fill))

    def add(self, value: Any) -> None:
        if not self.is_enough:
            try:
                self._kind, self._seen = merge(self._kind, guess(value)), self._seen + 1
            except NoType:
                self._seen = PROBE_LIMIT


def infer(values: list[Any], fill: Any = None) -> FieldType:
    evidence = Evidence(fill)
    for value in values[:PROBE_LIMIT]:
        evidence.add(value)
    return evidence.type


def widen(kind: FieldType, value: Any) -> FieldType | None:
    """The type to declare so that `value` fits too, if there is one."""
    try:
        wider = settle(merge(_as_guess(kind), guess(value)))
    except NoType:
        return None
    have, want = innermost(kind), innermost(settle(guess(value)))
    if wider == kind and have != want and isinstance(want, Dense) and want.dtype.kind in "mM":
        return settle(guess(value))  # The finer unit of time is the one with the shorter range.
    return None if wider == kind else wider


def _as_guess(kind: FieldType) -> Guess:
    if isinstance(kind, GraphType):
        return _Graph(kind.node_feat, kind.edge_feat)
    return _List(_as_guess(kind.item)) if isinstance(kind, Sequence) else kind

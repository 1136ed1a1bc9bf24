"""Field types, and the functions that users declare them with."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import whole_number

Array = npt.NDArray[Any]
DENSE_KINDS = "biufcmM"
MOST_NODES = 2**31 - 1


@dataclass(frozen=True, repr=False)
class Dense:
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f'rf.dense("{self.dtype}"' + (f", {self.shape})" if self.shape else ")")


@dataclass(frozen=True, repr=False)
class Text:
    def __repr__(self) -> str:
        return "rf.text()"


@dataclass(frozen=True, repr=False)
class Binary:
    def __repr__(self) -> str:
        return "rf.binary()"


@dataclass(frozen=True, repr=False)
class Sequence:
    item: "FieldType"

    def __repr__(self) -> str:
        if isinstance(self.item, Dense) and not self.item.shape:
            return f'rf.sequence("{self.item.dtype}")'
        return f"rf.sequence({self.item!r})"


@dataclass(frozen=True, repr=False)
class SparseType:
    dim: int
    value: Dense | None = None

    def __repr__(self) -> str:
        return f"rf.sparse({self.dim}" + (f', "{self.value.dtype}")' if self.value else ")")

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self.value.dtype if self.value else None

    @property
    def parts(self) -> "Schema":
        """The plain fields that hold it."""
        ids: Schema = {"indices": Sequence(Dense(np.dtype(np.int64)))}
        return ids | {"values": Sequence(self.value)} if self.value else ids


@dataclass(frozen=True, repr=False)
class GraphType:
    """The features are sorted by name, so that their order tells no two types apart."""

    of_nodes: tuple[tuple[str, Dense], ...] = ()
    of_edges: tuple[tuple[str, Dense], ...] = ()

    @classmethod
    def of(cls, node_feat: Mapping[str, Dense], edge_feat: Mapping[str, Dense]) -> "GraphType":
        return cls(tuple(sorted(node_feat.items())), tuple(sorted(edge_feat.items())))

    def __repr__(self) -> str:
        given = [
            f"{argument}={{{', '.join(f'{json.dumps(n)}: {kind!r}' for n, kind in features)}}}"
            for argument, features in (("node_feat", self.of_nodes), ("edge_feat", self.of_edges))
            if features
        ]
        return f"rf.graph({', '.join(given)})"

    @property
    def node_feat(self) -> dict[str, Dense]:
        return dict(self.of_nodes)

    @property
    def edge_feat(self) -> dict[str, Dense]:
        return dict(self.of_edges)

    @property
    def parts(self) -> "Schema":
        """Edges keep their graph's own node ids, so that no gather has to shift them."""
        return {
            "num_nodes": Dense(np.dtype(np.int64)),
            "edges": Sequence(Dense(np.dtype(np.int32), (2,))),
            **{f"node_{name}": Sequence(kind) for name, kind in self.of_nodes},
            **{f"edge_{name}": Sequence(kind) for name, kind in self.of_edges},
        }


CompoundType = SparseType | GraphType
FieldType = Dense | Text | Binary | Sequence | SparseType | GraphType
Schema = dict[str, FieldType]


def dense(dtype: npt.DTypeLike, shape: int | tuple[int, ...] | list[int] = ()) -> Dense:
    """A number, or an array of one shape. Its column is an array of shape (rows, *shape)."""
    try:
        parsed = None if dtype is None else np.dtype(dtype)
    except TypeError:
        parsed = None
    if parsed is None or parsed.kind not in DENSE_KINDS:
        raise ArgumentTypeError(
            f"dtype must be a NumPy number type or bool, such as 'float32', not {dtype!r}; "
            "strings are rf.text() or rf.binary()"
        )
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    what = "each size in shape (one that varies needs rf.sequence)"
    return Dense(parsed.newbyteorder("="), tuple(whole_number(what, size) for size in sizes))


def text() -> Text:
    """A `str`. Its column is a list."""
    return Text()


def binary() -> Binary:
    """A `bytes`. Its column is a list."""
    return Binary()


def sequence(item: FieldType | npt.DTypeLike) -> Sequence:
    """Any number of `item`, which is a dtype or a field type. Its column is a `Ragged`."""
    if isinstance(item, GraphType):
        raise ArgumentTypeError("a sequence cannot hold graphs; give each graph a field or a row")
    return Sequence(item if isinstance(item, FieldType) else dense(item))


def sparse(dim: int, dtype: npt.DTypeLike | None = None) -> SparseType:
    """Ids below `dim`; with `dtype`, (id, value) pairs. Its column is a `Sparse`."""
    return SparseType(whole_number("dim", dim, 1), None if dtype is None else dense(dtype))


def graph(
    node_feat: Mapping[str, Any] | None = None, edge_feat: Mapping[str, Any] | None = None
) -> GraphType:
    """A `Graph` with these features, each a dtype or `rf.dense`. Its column is a `GraphBatch`."""
    return GraphType.of(_features("node_feat", node_feat), _features("edge_feat", edge_feat))


def _features(argument: str, given: Any) -> dict[str, Dense]:
    kinds = declared_schema(given) if isinstance(given, Mapping | None) else {"": Text()}
    features = {n: k for n, k in kinds.items() if isinstance(n, str) and isinstance(k, Dense)}
    if len(features) < len(kinds):
        raise ArgumentTypeError(
            f'{argument} must be a dict of name to dense type, such as {{"x": '
            f'rf.dense("float32", 3)}}, not {given!r}'
        )
    return features


def innermost(kind: FieldType) -> FieldType:
    return innermost(kind.item) if isinstance(kind, Sequence) else kind


def dtypes_in(kind: FieldType) -> list[np.dtype[Any]]:
    kind = innermost(kind)
    if isinstance(kind, CompoundType):
        return [dtype for part in kind.parts.values() for dtype in dtypes_in(part)]
    return [kind.dtype] if isinstance(kind, Dense) else []


def declared_schema(schema: Mapping[str, Any] | None) -> Schema:
    """The `schema=` that a user gave. A bare dtype stands for a dense scalar."""
    if schema is None:
        return {}
    if not isinstance(schema, Mapping):
        raise ArgumentTypeError(f"schema must be a dict of name to field type, not {schema!r}")
    declared: Schema = {}
    for name, kind in schema.items():
        try:
            declared[name] = kind if isinstance(kind, FieldType) else dense(kind)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"in the schema of field {name!r}, {error}") from None
    return declared

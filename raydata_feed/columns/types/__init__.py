"""The field types, each in its own file, and the functions that users declare them with.

`columns/field_type.py` documents the interface that they implement.
"""

from raydata_feed.columns.arrays import DENSE_KINDS, Array
from raydata_feed.columns.field_type import FIELD_TYPES, FieldType, Schema, innermost
from raydata_feed.columns.types.compound_type import CompoundType
from raydata_feed.columns.types.decimal_type import DecimalType, decimal
from raydata_feed.columns.types.dense_type import Dense, declared_schema, dense
from raydata_feed.columns.types.graph_type import GraphType, graph
from raydata_feed.columns.types.json_type import Json, json
from raydata_feed.columns.types.pixels_type import Pixels, pixels
from raydata_feed.columns.types.sequence_type import Sequence, sequence
from raydata_feed.columns.types.sparse_type import SparseType, sparse
from raydata_feed.columns.types.string_types import Binary, Text, binary, text

# A new type is added here. Where two types recognise one value, the earlier one gets it: a sparse
# row is also a list, so `SparseType` comes before `Sequence`. `Json` takes what is left.
_ALL: list[type[FieldType]] = [
    Dense,
    Text,
    Binary,
    SparseType,
    Sequence,
    GraphType,
    DecimalType,
    Pixels,
    Json,
]
FIELD_TYPES.update({cls.tag: cls for cls in _ALL})

__all__ = [
    "DENSE_KINDS",
    "Array",
    "Binary",
    "CompoundType",
    "DecimalType",
    "Dense",
    "FieldType",
    "GraphType",
    "Json",
    "Pixels",
    "Schema",
    "Sequence",
    "SparseType",
    "Text",
    "binary",
    "decimal",
    "declared_schema",
    "dense",
    "graph",
    "innermost",
    "json",
    "pixels",
    "sequence",
    "sparse",
    "text",
]

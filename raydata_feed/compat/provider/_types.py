"""The types of a provider's slots, under all their names."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import raydata_feed as rf
from raydata_feed.primitives.arguments import whole_number

__all__ = [
    "DataType",
    "InputType",
    "SequenceType",
    "dense_array",
    "dense_slot",
    "dense_vector",
    "dense_vector_sequence",
    "dense_vector_sub_sequence",
    "index_slot",
    "integer_sequence",
    "integer_value",
    "integer_value_sequence",
    "integer_value_sub_sequence",
    "sparse_binary_vector",
    "sparse_binary_vector_sequence",
    "sparse_binary_vector_sub_sequence",
    "sparse_float_vector",
    "sparse_float_vector_sequence",
    "sparse_float_vector_sub_sequence",
    "sparse_non_value_slot",
    "sparse_value_slot",
    "sparse_vector",
    "sparse_vector_sequence",
    "sparse_vector_sub_sequence",
]


class SequenceType(IntEnum):
    """The number of levels of sequences around a step."""

    NO_SEQUENCE = 0
    SEQUENCE = 1
    SUB_SEQUENCE = 2


class DataType(IntEnum):
    Dense = 0
    SparseNonValue = 1
    SparseValue = 2
    Index = 3


@dataclass(frozen=True)
class InputType:
    dim: int
    seq_type: int
    type: int

    def __post_init__(self) -> None:
        whole_number("dim", self.dim, 1)
        if self.seq_type not in list(SequenceType) or self.type not in list(DataType):
            raise rf.ArgumentError(f"{self} needs a SequenceType and a DataType")


def field_type(slot: InputType) -> Any:
    kind: Any = {
        DataType.Dense: rf.dense("float32", slot.dim),
        DataType.SparseNonValue: rf.sparse(slot.dim),
        DataType.SparseValue: rf.sparse(slot.dim, "float32"),
        DataType.Index: rf.dense("int32"),
    }[DataType(slot.type)]
    for _ in range(slot.seq_type):
        kind = rf.sequence(kind)
    return kind


def dense_slot(dim: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """A step is `dim` floats."""
    return InputType(dim, seq_type, DataType.Dense)


def sparse_non_value_slot(dim: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """A step is a list of ids below `dim`."""
    return InputType(dim, seq_type, DataType.SparseNonValue)


def sparse_value_slot(dim: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """A step is a list of (id, value) pairs."""
    return InputType(dim, seq_type, DataType.SparseValue)


def index_slot(value_range: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """A step is an int below `value_range`."""
    return InputType(value_range, seq_type, DataType.Index)


def dense_vector_sequence(dim: int) -> InputType:
    return dense_slot(dim, SequenceType.SEQUENCE)


def dense_vector_sub_sequence(dim: int) -> InputType:
    return dense_slot(dim, SequenceType.SUB_SEQUENCE)


def sparse_binary_vector_sequence(dim: int) -> InputType:
    return sparse_non_value_slot(dim, SequenceType.SEQUENCE)


def sparse_binary_vector_sub_sequence(dim: int) -> InputType:
    return sparse_non_value_slot(dim, SequenceType.SUB_SEQUENCE)


def sparse_float_vector_sequence(dim: int) -> InputType:
    return sparse_value_slot(dim, SequenceType.SEQUENCE)


def sparse_float_vector_sub_sequence(dim: int) -> InputType:
    return sparse_value_slot(dim, SequenceType.SUB_SEQUENCE)


def integer_value_sequence(value_range: int) -> InputType:
    return index_slot(value_range, SequenceType.SEQUENCE)


def integer_value_sub_sequence(value_range: int) -> InputType:
    return index_slot(value_range, SequenceType.SUB_SEQUENCE)


dense_vector = dense_array = dense_slot
sparse_binary_vector = sparse_non_value_slot
sparse_float_vector = sparse_vector = sparse_value_slot
sparse_vector_sequence = sparse_float_vector_sequence
sparse_vector_sub_sequence = sparse_float_vector_sub_sequence
integer_value = index_slot
integer_sequence = integer_value_sequence

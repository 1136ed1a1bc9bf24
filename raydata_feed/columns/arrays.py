"""Recognising tensors, images and other array-like values, and turning them into arrays."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Array = npt.NDArray[Any]
DENSE_KINDS = "biufcmM"
"""These are the kinds of NumPy dtype that a column may have: bools, numbers and times."""


def as_array(value: Any) -> Any:
    """Return a tensor, an image or another array-like value as an array, and others unchanged."""
    if hasattr(value, "detach"):
        if is_foreign_sparse(value) or is_pyg(value):
            return value
        value = value.detach().cpu()
        # NumPy has no bfloat16, and float32 holds each of its values.
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    return value


def with_nones(value: Any) -> Any:
    """Return an array that has missing values as a list with None, and other values unchanged.

    NumPy would unmask the missing values, or turn them into NaN.
    """
    is_plain = type(value).__name__ == "ndarray"  # This spares it the import of `np.ma`.
    if not is_plain and isinstance(value, np.ma.MaskedArray):
        return value.tolist() if np.ma.is_masked(value) else value
    array = pa.array(value) if is_pandas_with_nulls(value) else value
    has_nulls = isinstance(array, pa.Array | pa.ChunkedArray) and array.null_count
    return array.to_pylist() if has_nulls else value


def is_pandas_with_nulls(value: Any) -> bool:
    """Return whether it is a column of a pandas type, such as Int64, with a missing value."""
    if not hasattr(value, "isna") or isinstance(getattr(value, "dtype", None), np.dtype | None):
        return False
    return bool(value.isna().any())


def are_offsets(array: Any, total: int | None = None) -> bool:
    """Return whether the array has whole numbers that rise from 0, up to `total` if given."""
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        return False
    return not array[0] and total in (None, array[-1]) and not (array[1:] < array[:-1]).any()


def is_foreign_sparse(value: Any) -> bool:
    """Return whether the value is a sparse array of SciPy or torch."""
    kind = type(value)
    if hasattr(kind, "is_sparse_csr"):
        return bool(value.is_sparse or value.is_sparse_csr)
    return hasattr(kind, "tocoo")


def is_pyg(value: Any) -> bool:
    """Return whether the value is a PyG `Data` object, without importing PyG."""
    return hasattr(type(value), "edge_stores")

"""Arrays from tensors, images and whatever else offers one."""

from typing import Any

import numpy as np
import pyarrow as pa


def as_array(value: Any) -> Any:
    """An array for a tensor, an image or whatever offers one; other values as they are."""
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
    """A list for an array with missing values, which NumPy would unmask or turn into floats.

    Other values are returned as they are.
    """
    if isinstance(value, np.ma.MaskedArray):
        return value.tolist() if np.ma.is_masked(value) else value
    array = pa.array(value) if is_pandas_with_nulls(value) else value
    has_nulls = isinstance(array, pa.Array | pa.ChunkedArray) and array.null_count
    return array.to_pylist() if has_nulls else value


def is_pandas_with_nulls(value: Any) -> bool:
    """Whether it is a column of one of pandas' own types, such as Int64, with a missing value."""
    if not hasattr(value, "isna") or isinstance(getattr(value, "dtype", None), np.dtype | None):
        return False
    return bool(value.isna().any())


def are_offsets(array: Any, total: int | None = None) -> bool:
    """Whether they are whole numbers that rise from 0, and to `total` if it is given."""
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        return False
    return not array[0] and total in (None, array[-1]) and not (array[1:] < array[:-1]).any()


def is_foreign_sparse(value: Any) -> bool:
    """Whether it is a sparse array of SciPy or torch."""
    kind = type(value)
    if hasattr(kind, "is_sparse_csr"):
        return bool(value.is_sparse or value.is_sparse_csr)
    return hasattr(kind, "tocoo")


def is_pyg(value: Any) -> bool:
    return hasattr(type(value), "edge_stores")

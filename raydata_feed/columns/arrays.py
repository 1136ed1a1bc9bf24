"""Arrays from tensors, images and whatever else offers one."""

from typing import Any

import numpy as np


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

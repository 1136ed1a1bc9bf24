"""A cheap sample of users' Python data, which tells different data from the same loaded again.

Saved state holds digests of these samples, so what they take must not change.
"""

import dataclasses
import os
import posixpath
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array, is_pyg
from raydata_feed.columns.graph import Graph
from raydata_feed.plan.keys import KeyPurpose, key_of, keys_of
from raydata_feed.plan.permutation import Ints

_BREADTHS = (256, 8, 4, 2)
"""This many items are taken from a container at each depth."""
_CHARACTERS, _NUMBERS, _FIELDS, _DEEPEST_DATA_SET = 256, 256, 32, 4


def sampled_indices(count: int, most: int) -> Ints:
    """Return all indices below `count`, or else the first, the last and random ones between."""
    if count <= most:
        return np.arange(count)
    drawn = keys_of(key_of(KeyPurpose.SAMPLE), np.arange(most - 2)) % np.uint64(count)
    return np.unique(np.append(drawn.astype(np.int64), [0, count - 1]))


def without_folder(text: str) -> str:
    """Return text as it is, but only the file's name if it is an absolute path or a URL.

    Data may be moved, and a folder may then have any name.
    """
    if not os.path.isabs(text) and "://" not in text[:16]:
        return text
    name = posixpath.basename(text)
    return name if "." in name else ""


def sample_of_value(value: Any, depth: int = 0) -> Any:
    """Return some of its numbers and text as plain data, or None if it is of an unknown kind."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str | os.PathLike):
        return without_folder(str(value))[:_CHARACTERS]
    if isinstance(value, bytes):
        return len(value), value[:_CHARACTERS], value[len(value) // 2 :][:_CHARACTERS]
    if not isinstance(value, list | tuple | Mapping) and hasattr(value, "dtype"):
        array = _as_array(value)
        if array is not None and array.dtype.kind in "OSU" and array.ndim:
            return _sample_of_items(array, depth)
        if array is not None and not array.dtype.hasobject:
            return array.shape, array.flat[sampled_indices(array.size, _NUMBERS)].tobytes()
    if depth == len(_BREADTHS):
        return None
    if (fields := _fields_of(value)) is not None:
        named = [item for item in islice(fields.items(), _FIELDS) if isinstance(item[0], str | int)]
        return sorted((str(key), ascii(sample_of_value(own, depth + 1))) for key, own in named)
    if isinstance(value, list | tuple | range):
        return _sample_of_items(value, depth)
    if hasattr(value, "iloc") and hasattr(value, "columns"):  # It is a data frame of pandas.
        rows = value.iloc[sampled_indices(len(value), _BREADTHS[depth])].to_dict("records")
        return sample_of_value(rows, depth)
    if hasattr(value, "to_pylist") and hasattr(value, "slice"):  # It is Arrow's.
        indices = sampled_indices(len(value), _BREADTHS[1])
        return sample_of_value([value.slice(row, 1).to_pylist()[0] for row in indices], depth)
    return None


def sample_of_data_set(items: Any, depth: int = 0) -> Any:
    """Return a sample of a list, or of what a data set holds for each row. No item is looked up.

    Looking one up is user code, which may be slow and may draw at random.
    """
    if (sample := sample_of_value(items)) is not None and not dataclasses.is_dataclass(items):
        return sample
    if depth == _DEEPEST_DATA_SET or (rows := _length(items)) is None:
        return None
    samples = []
    for name, held in sorted(getattr(items, "__dict__", {}).items()):
        group = list(islice(held.values(), _FIELDS)) if isinstance(held, Mapping) else [held]
        if isinstance(held, list | tuple) and len(held) != rows:
            group = list(held[:_FIELDS])
        for each in group if "cache" not in name.lower() else ():
            is_data_set = hasattr(each, "__getitem__") and hasattr(each, "__dict__")
            if _length(each) == rows or (is_data_set and not hasattr(each, "shape")):
                samples.append(sample_of_data_set(each, depth + 1))
    return list(filter(None, samples)) or None


def _sample_of_items(items: Sequence[Any] | np.ndarray[Any, Any], depth: int) -> Any:
    if depth == len(_BREADTHS):
        return None
    indices = sampled_indices(len(items), _BREADTHS[depth]).tolist()
    return len(items), [sample_of_value(items[index], depth + 1) for index in indices]


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    # A tensor on a GPU is left out, since all of it would be copied.
    if getattr(value, "is_cuda", False):
        return None
    array = as_array(value)
    return array if isinstance(array, np.ndarray) else None


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Graph):
        return {"nodes": value.num_nodes, "edges": value.edges, "of nodes": value.node_feat}
    if is_pyg(value):
        return dict(value.to_dict())
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return getattr(value, "__dict__", None) if is_record else None


def _length(value: Any) -> int | None:
    try:
        return None if isinstance(value, str | bytes | type) else len(value)
    except Exception:  # Some objects have a `__len__` that only raises.
        return None

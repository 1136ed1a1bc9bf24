"""The fast way of `from_items` for a Hugging Face `Dataset`, which gives just what `[i]` gives.

A data set is plain if no code stands between its Arrow data and its rows: it has no transform, and
no feature that is decoded. With the format "numpy" or "torch", it must hold only numbers.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import is_list
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, Sample, fit_columns
from raydata_feed.columns.types import Array, FieldType, Schema, innermost, sequence
from raydata_feed.errors import SchemaError
from raydata_feed.sources.hf_table import DatasetTable, is_dataset, reads_its_table, shown_columns
from raydata_feed.steps.bulk import Bulk
from raydata_feed.storage.sampling import spread

_is = pa.types
_SIZED_ROWS = 4
_INT64_LISTS = sequence("int64")


class PlainDataset:
    """The rows of a plain `Dataset`. Readers get this in its place if it `gives_python`."""

    def __init__(self, dataset: Any) -> None:
        self.gives_python = dataset.format["type"] is None
        """Whether its samples are Python lists and numbers, which `samples` can make."""
        self._table = DatasetTable(dataset, shown_columns(dataset))

    def __len__(self) -> int:
        return self._table.num_rows

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, row: int) -> Sample:
        return self.samples([row])[0]

    def samples(self, ids: list[int]) -> list[Sample]:
        samples: list[Sample] = pa.table(self._table.take(np.array(ids, np.int64))).to_pylist()
        return samples

    @property
    def bulk(self) -> Bulk:
        return Bulk(self.__getitem__, self.samples, self._row_bytes)

    @cached_property
    def _row_bytes(self) -> int:
        rows = (self._table.take(np.array([row])) for row in spread(len(self), _SIZED_ROWS))
        return max((sum(array.nbytes for array in row.values()) for row in rows), default=0)

    def columns(self, ids: Array, schema: Schema, declared: Declared) -> Columns | None:
        """Return the columns that its samples would make, or None if only those can tell."""
        if not schema.keys() <= set(self._table.names):
            return None
        values = {}
        for name, array in self._table.only(schema).take(ids).items():
            kind = schema[name]
            if self.gives_python:
                is_alike = _casts_alike(array, kind)
                values[name] = _widened(array, kind) if is_alike else array.to_pylist()
            elif _casts_alike(array, kind) and _is_rounded_alike(array.type, kind):
                values[name] = _widened(array, kind)
            else:
                return None
        try:
            return fit_columns(values, schema, declared, str)
        except SchemaError:  # The samples raise it again, with their row.
            return None


class PlainDatasetCache:
    """It holds the plain form of a data set until that changes, as by `set_transform`."""

    def __init__(self) -> None:
        self._latest: tuple[Any, PlainDataset | None] = None, None

    def of(self, items: Any) -> PlainDataset | None:
        if not is_dataset(items) or not reads_its_table(items) or not _is_plain(items):
            return None
        key = id(items.data), id(items._indices), items.format["type"], shown_columns(items)
        if self._latest[0] != key:
            self._latest = key, PlainDataset(items)
        return self._latest[1]


def _is_plain(dataset: Any) -> bool:
    form, names = dataset.format, shown_columns(dataset)
    features = dataset.info.features  # `dataset.features` makes a deep copy each time.
    if not names or any(_is_decoded(features[name]) for name in names):
        return False
    if form["type"] is None:
        return not form["format_kwargs"]
    kinds = (_item_type(dataset.data.schema.field(name).type) for name in names)
    return (
        form["type"] in ("numpy", "torch")
        and not form["format_kwargs"]
        and set(names) == set(form["columns"])
        and all(_tag_of(kind) == "dense" and kind != pa.uint64() for kind in kinds)
    )


def _is_decoded(feature: Any) -> bool:
    """Tell whether a value of the feature differs from what Arrow makes of the stored one."""
    if isinstance(feature, dict | list):
        return any(map(_is_decoded, feature.values() if isinstance(feature, dict) else feature))
    if hasattr(feature, "feature"):
        return _is_decoded(feature.feature)
    is_array = hasattr(feature, "shape")
    return is_array or (hasattr(feature, "decode_example") and getattr(feature, "decode", True))


def _casts_alike(array: Any, kind: FieldType) -> bool:
    """Tell whether casting the array gives the column that building it from its values gives."""
    while is_list(array.type) and not array.null_count:
        array = array.values
    return not array.null_count and _tag_of(array.type) == innermost(kind).tag


def _widened(array: Any, kind: FieldType) -> Any:
    """Return lists of narrow integers as int64 if the field has those, which needs no check."""
    item = array.type.value_type if _is.is_large_list(array.type) else None
    if kind != _INT64_LISTS or item is None or not _is.is_integer(item) or item.bit_width == 64:
        return array
    return array.cast(pa.large_list(pa.int64()))


def _tag_of(kind: Any) -> str | None:
    if _is.is_integer(kind) or _is.is_boolean(kind) or kind in (pa.float32(), pa.float64()):
        return "dense"
    return {pa.large_string(): "text", pa.large_binary(): "binary"}.get(kind)


def _item_type(kind: Any) -> Any:
    return _item_type(kind.value_type) if is_list(kind) else kind


def _is_rounded_alike(stored: Any, kind: FieldType) -> bool:
    """The formats of tensors round most floats to float32, which a cast to another would not."""
    dtype = getattr(innermost(kind), "dtype", None)
    return bool(_item_type(stored) != pa.float64() or dtype == np.float32)

"""Taking the columns out of Arrow tables and data frames."""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from raydata_feed.columns.arrow import is_list_of_objects
from raydata_feed.columns.infer import MixedValues
from raydata_feed.columns.null_times import NAT, null_meaning, with_nat
from raydata_feed.errors import ArgumentTypeError, SchemaError

PANDAS_INDEX = "__index_level_"
"""pandas saves the unnamed index of a filtered frame under a name that starts with this."""
_NO_ARROW_TYPE = pa.ArrowException, OverflowError, TypeError, ValueError


def columns_of_frame(frame: Any, holder: str, divided: Collection[str]) -> dict[str, Any]:
    """Return each column as an Arrow array, or as Python values if it has no Arrow type.

    `divided` has the columns of which the user has named a member.
    """
    if not isinstance(frame, pa.Table | pa.RecordBatch):
        if not hasattr(frame, "__arrow_c_stream__"):
            raise ArgumentTypeError(
                f"{holder} must be a dict of columns or an Arrow table, not {type(frame).__name__}"
            )
        try:
            if _library_of(frame) == "pandas" and frame.ndim == 2:
                return _distinct(list(_of_pandas(frame, divided)), holder)
            if _library_of(frame) == "polars" and hasattr(frame, "get_columns"):
                return {column.name: of_series(column) for column in frame.get_columns()}
            frame = pa.table(frame)
        except pa.ArrowException as error:
            raise SchemaError(f"{holder} has a column with no one type: {error}") from None
    columns = [
        (field.name, with_nat(column) if null_meaning(field) == NAT else column)
        for field, column in zip(frame.schema, frame.columns, strict=True)
        if not field.name.startswith(PANDAS_INDEX)
    ]
    return _distinct(columns, holder)


def _library_of(value: Any) -> str:
    """Return "pandas" or "polars" for one of their objects, without importing either."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return next((name for name in ("pandas", "polars") if name in packages), "")


def is_polars_beyond_numpy(value: Any) -> bool:
    """Return whether it is a Polars series whose nulls or type NumPy would change."""
    if not (hasattr(value, "null_count") and hasattr(value, "dtype")):
        return False
    if _library_of(value) != "polars":
        return False
    if not value.null_count() and type(value.dtype).__name__ == "List":
        value = value.explode()
    is_number = value.dtype.is_float() or (
        value.dtype.is_integer() and "128" not in str(value.dtype)
    )
    return bool(value.null_count() or not is_number)


def of_series(series: Any, is_divided: bool = False) -> Any:
    """Return a column of pandas or Polars as an Arrow array, or else as an array or a list.

    `is_divided` says that the user has named a member of it, which only an Arrow array has.
    """
    if _library_of(series) == "polars":
        try:
            return MixedValues(series.to_list()) if series.dtype.is_object() else series.to_arrow()
        except pa.ArrowException:  # Arrow has no integers of 128 bits.
            return MixedValues(series.to_list())
    try:
        array = pa.array(series, from_pandas=True)
        if series.dtype != object or is_divided or not _changes_objects(array, series):
            return array
    except _NO_ARROW_TYPE:
        pass
    if series.dtype.kind in "biufc" and not series.isna().any():
        return series.to_numpy()
    pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
    return MixedValues(None if is_null else value for value, is_null in pairs)


def _changes_objects(array: Any, series: Any) -> bool:
    """Return whether Arrow has changed objects to give them one type.

    It turns text among bytes into bytes, and gives each dict in a list the keys of all the others.
    """
    is_binary = array.type == pa.binary()
    return is_list_of_objects(array.type) or (is_binary and str in set(map(type, series)))


def _of_pandas(frame: Any, divided: Collection[str]) -> Iterator[tuple[str, Any]]:
    for name, series in frame.items():
        if not str(name).startswith(PANDAS_INDEX):
            yield str(name), of_series(series, name in divided)
    if type(frame.index).__name__ != "RangeIndex":
        for level, name in enumerate(frame.index.names):
            if name is not None and name not in frame.columns:
                yield str(name), of_series(frame.index.get_level_values(level))


def _distinct(columns: list[tuple[str, Any]], holder: str) -> dict[str, Any]:
    if len(by_name := dict(columns)) < len(columns):
        raise SchemaError(f"{holder} has two columns of one name: {[name for name, _ in columns]}")
    return by_name

"""Building a column of a given type from a list of Python values, one for each row."""

from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array, is_foreign_sparse, with_nones
from raydata_feed.columns.column import Column, concat, with_nulls
from raydata_feed.columns.field_type import FieldType
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.nulls import without_nulls
from raydata_feed.columns.sparse import SparseRow, from_foreign

LIST_CLASSES = {list, tuple, range, SparseRow}
_PLAIN_CLASSES = {bool, int, float, complex, np.ndarray, *LIST_CLASSES}


def build(values: list[Any], target: FieldType, fill: Any = None) -> Column:
    """Return the column, in which each None is a null unless `fill` replaces it.

    It raises `Mismatch` for the first row that does not fit.
    """
    if fill is not None:
        values = [filled(value, target, fill) for value in values]
    try:
        return build_at_once(values, target)
    except Mismatch:
        pass
    # Building row by row finds the faulty row, and accepts values that only conflict with others.
    columns = []
    for row, value in enumerate(values):
        try:
            columns.append(build_at_once([value], target))
        except Mismatch as mismatch:
            raise type(mismatch)(row, mismatch.found) from None
    return concat(columns)


def build_at_once(values: list[Any], target: FieldType) -> Column:
    """Return the column, or raise a `Mismatch` that need not name the faulty row."""
    if not values:
        return target.empty()
    classes = set(map(type, values))
    if type(None) not in classes:
        return target.build(values, classes)
    present = build_at_once([value for value in values if value is not None], target)
    return with_nulls(np.array([value is not None for value in values]), present)


def build_part(values: list[Any], target: FieldType) -> Column:
    """Do the work of `build_at_once` for a part of a compound column, which can hold no null."""
    return without_nulls(build_at_once(values, target))


def filled(value: Any, target: FieldType, fill: Any) -> Any:
    """Return a value of type `target` with `fill` in place of the nulls that it is meant for."""
    if type(value) not in _PLAIN_CLASSES:
        value = with_nones(value)
    if value is None:
        return target.fill_value(fill)
    return target.fill_items(value, fill) if isinstance(value, list | tuple) else value


def as_plain(values: list[Any], classes: set[type]) -> tuple[list[Any], set[type]]:
    """Return the values and their classes, with tensors and the like as arrays or lists."""
    if all(cls in _PLAIN_CLASSES or issubclass(cls, np.generic) for cls in classes):
        return values, classes
    values = [foreign_rows(v) if is_foreign_sparse(v) else as_array(with_nones(v)) for v in values]
    return values, set(map(type, values))


def foreign_rows(matrix: Any) -> list[Any]:
    """Return the (id, value) pairs of each row of a sparse array of SciPy or torch."""
    if (rows := from_foreign(matrix)) is None:
        raise Mismatch.of_value(matrix)
    return rows.to_list()

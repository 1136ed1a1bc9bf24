"""The dense type: a number, or an array of one shape. Its column is a NumPy array."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raydata_feed.columns.arrays import DENSE_KINDS, Array
from raydata_feed.columns.arrow import field_type, from_arrow, from_fixed_lists
from raydata_feed.columns.arrow_numbers import dtype_of, numbers_from_arrow, numbers_to_arrow
from raydata_feed.columns.build import LIST_CLASSES, as_plain, build, filled
from raydata_feed.columns.cast import cast, cast_numbers, wrong_type
from raydata_feed.columns.column import Column, Nested, Nullable
from raydata_feed.columns.decimals import as_number
from raydata_feed.columns.field_type import CandidateType, FieldType, Schema, Slicer, is_list_fill
from raydata_feed.columns.mismatch import Mismatch, NullValue
from raydata_feed.columns.nulls import without_nulls
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import whole_number

_NUMBER_CLASSES = (np.ndarray, int, float, complex, np.generic)


@dataclass(frozen=True, repr=False)
class Dense(FieldType):
    """The type of a field whose rows are arrays of one dtype and one shape."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    tag = "dense"
    fill_example = "0"

    def __repr__(self) -> str:
        return f'rf.dense("{self.dtype}"' + (f", {self.shape})" if self.shape else ")")

    @property
    def element(self) -> "Dense":
        """The type of one element along the first axis of a value."""
        return Dense(self.dtype, self.shape[1:])

    @classmethod
    def infer(cls, value: Any) -> "Dense | None":
        if not isinstance(value, _NUMBER_CLASSES):
            return None
        array = np.asarray(value)
        if array.dtype.kind not in DENSE_KINDS or is_untyped_empty(array):
            return None
        return Dense(array.dtype.newbyteorder("="), array.shape)

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> "Dense | None":
        if not isinstance(one, Dense) or not isinstance(other, Dense) or one.shape != other.shape:
            return None
        try:
            wider = np.promote_types(one.dtype, other.dtype)
        except TypeError:
            return None
        # NumPy's answer for int64 and uint64 is a float, which would round both.
        is_whole = {one.dtype.kind, other.dtype.kind} == {"i", "u"} and wider.kind == "f"
        return Dense(np.dtype(np.uint64) if is_whole else wider, one.shape)

    @classmethod
    def of_column(cls, column: Array) -> "Dense":
        return Dense(column.dtype, column.shape[1:])

    def empty(self) -> Array:
        return np.zeros((0, *self.shape), self.dtype)

    def build(self, values: list[Any], classes: set[type]) -> Array:
        if Decimal in classes:
            values = [as_number(v, self.dtype) if type(v) is Decimal else v for v in values]
            classes = set(map(type, values))
        values, classes = as_plain(values, classes)
        try:
            array = np.array(values)
        except ValueError:
            raise Mismatch(0, "items of unequal length") from None
        except OverflowError:
            raise Mismatch(0, "times that no one unit holds") from None
        if array.dtype == object:
            if any(item is None for item in array.flat):
                raise NullValue(0, "a null")
            raise Mismatch.of_value(values[0])
        if array.shape[1:] != self.shape:
            if array.ndim > 1:
                raise Mismatch(0, f"shape {array.shape[1:]}")
            raise Mismatch.of_value(values[0])
        if _may_differ(values, classes) and _may_have_changed(array, self.dtype):
            if len(values) > 1:
                raise Mismatch(0, "values of several types")
            items: Any = build(list(values[0]), self.element)
            return np.expand_dims(items, 0)
        return cast_numbers(array, self.dtype)

    def cast(self, column: Column) -> Array:
        if isinstance(column, np.ndarray):
            if column.shape[1:] != self.shape:
                raise Mismatch(0, f"shape {column.shape[1:]}")
            return cast_numbers(column, self.dtype)
        if not isinstance(column, Nested) or column.kind != "sequence" or not self.shape:
            raise wrong_type(column)
        lengths = np.diff(column.offsets)
        if (wrong := np.flatnonzero(lengths != self.shape[0])).size:
            raise Mismatch(int(wrong[0]), f"length {lengths[wrong[0]]}")
        try:
            items: Any = cast(column.items, self.element)
        except Mismatch as mismatch:
            raise mismatch.within(column.offsets) from None
        return np.reshape(items, (len(column), *self.shape))

    @property
    def blank(self) -> Array:
        return np.full(self.shape, 0)

    def fill_value(self, fill: Any) -> Any:
        if not self.shape:
            return super().fill_value(fill)
        return fill if is_list_fill(fill) else np.full(self.shape, fill)

    def fill_items(self, value: list[Any] | tuple[Any, ...], fill: Any) -> Any:
        element = self.element
        return [filled(item, element, fill) for item in value] if self.shape else value

    def to_values(self, column: Array) -> Array:
        return column.copy()

    def weights(self, column: Array, rows: Array) -> Array:
        """A number weighs its value, an array its length, and a mask its count of True."""
        weights: Array
        if not self.shape:
            weights = column[rows]
        elif self.dtype == bool:
            weights = column[rows].reshape(len(rows), math.prod(self.shape)).sum(axis=1)
        else:
            weights = np.full(len(rows), self.shape[0])
        return weights

    def slicer(self, name: str, column: Array, framework: str) -> Slicer:
        if framework == "numpy":
            return lambda start, stop: column[start:stop].copy()
        from torch import from_numpy

        array = _for_torch(name, column)
        return lambda start, stop: from_numpy(array[start:stop].copy())

    def item_slicer(self, name: str, column: Array, framework: str) -> Slicer:
        array = _for_torch(name, column) if framework == "torch" else column
        return lambda start, stop: array[start:stop].copy()

    @classmethod
    def of_arrow(cls, arrow_type: Any) -> "Dense | None":
        if isinstance(arrow_type, pa.FixedSizeListType):
            item, size = field_type(arrow_type.value_type), arrow_type.list_size
            return Dense(item.dtype, (size, *item.shape)) if isinstance(item, Dense) else None
        if isinstance(arrow_type, pa.FixedShapeTensorType):
            dtype, axes = dtype_of(arrow_type.value_type), list(arrow_type.permutation or [])
            if dtype is None or axes != sorted(axes):
                return None
            return Dense(dtype, tuple(arrow_type.shape))
        return None if (dtype := dtype_of(arrow_type)) is None else Dense(dtype)

    def to_arrow(self, column: Array, raw: bool) -> Any:
        """Each axis of a row becomes a fixed-size list."""
        array = numbers_to_arrow(column.reshape(-1), raw)
        for axis in range(column.ndim - 1, 0, -1):
            lists, count = pa.list_(array.type, column.shape[axis]), math.prod(column.shape[:axis])
            array = pa.Array.from_buffers(lists, count, [None], children=[array])
        return array

    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Array:
        items: Any
        if isinstance(array, pa.FixedSizeListArray):
            items = from_fixed_lists(array, self.element, fill, trusted)
            if isinstance(items, Nullable):
                without_nulls(Nested("sequence", np.arange(len(array) + 1) * self.shape[0], items))
        elif isinstance(array.type, pa.FixedShapeTensorType):
            items = from_arrow(array.storage, fill)
        else:
            return numbers_from_arrow(array, self.dtype)
        return np.reshape(items, (len(array), *self.shape))

    def to_json(self) -> dict[str, Any]:
        return {"type": self.tag, "dtype": self.dtype.name, "shape": list(self.shape)}

    @classmethod
    def from_json(cls, entry: Any, parse: Callable[[Any], FieldType]) -> "Dense | None":
        match entry:
            case {"dtype": str(dtype), "shape": list(shape)}:
                if re.fullmatch(r"[a-z]{3,}\d*(\[\w+\])?", dtype):
                    return dense(dtype, shape)
        return None


def dense(dtype: npt.DTypeLike, shape: int | tuple[int, ...] | list[int] = ()) -> Dense:
    """Return the field type of a number, or of an array that has the same shape in every row.

    In a batch, such a field is an array of shape (rows, *shape).

    Args:
        dtype: A NumPy type of numbers, bools or times, such as "float32".
        shape: The shape of one row's value. By default it is a single number.

    Returns:
        A field type, for `schema=`.

    Raises:
        ArgumentError: If `dtype` is no such type, or a size is not a whole number from 0 up.

    Example:
        >>> rf.from_arrays({"x": [[1, 2], [3, 4]]}, schema={"x": rf.dense("float32", 2)}).schema
        {'x': rf.dense("float32", (2,))}
    """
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


def declared_schema(schema: Mapping[str, Any] | None) -> Schema:
    """Return a user's `schema=` as field types, in which a bare dtype means a dense number."""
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


def is_untyped_empty(array: Array) -> bool:
    """Return whether it looks like `np.array([])`, whose dtype says nothing about its items."""
    return bool(array.shape == (0,) and array.dtype == np.float64)


def _for_torch(name: str, array: Array) -> Array:
    """Return a view of the array with a dtype that torch takes. Times become int64."""
    if array.dtype.char in "gG":
        raise SchemaError(
            f"field {name!r} is {array.dtype}, which torch lacks; declare a narrower type with "
            "schema="
        )
    # The dtype is looked up by name, since torch refuses NumPy's second code for 64-bit integers.
    return array.view(np.int64 if array.dtype.kind in "mM" else array.dtype.name)


def _may_differ(values: list[Any], classes: set[type]) -> bool:
    """Return whether NumPy may have had to find one dtype for numbers of several types."""
    if len(classes) > 1 or classes & LIST_CLASSES:
        return True
    if classes <= {np.ndarray, np.datetime64, np.timedelta64}:
        return len({value.dtype for value in values}) > 1
    return classes == {int}  # Some Python integers may need uint64.


def _may_have_changed(joined: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether joining values of several types into one array may have changed any.

    Large integers are rounded beside floats, and distant times overflow beside a finer unit.
    """
    if joined.dtype.kind not in "fc":
        return joined.dtype.kind in "mM"
    exact = 2.0 ** min(np.finfo(dtype).nmant + 1 if dtype.kind in "fc" else 53, 53)
    with np.errstate(invalid="ignore"):
        return bool((np.abs(joined) >= np.float64(exact)).any())

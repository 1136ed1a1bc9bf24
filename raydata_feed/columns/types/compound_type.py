"""The base class of the types whose values are held in several plain columns."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import DENSE_KINDS, Array, as_array
from raydata_feed.columns.arrow import FILL_NAT, field_type, from_arrow_as, to_arrow
from raydata_feed.columns.arrow_layouts import VENDOR, is_compound
from raydata_feed.columns.cast import cast, wrong_type
from raydata_feed.columns.column import Column, Compound, Nested, cut
from raydata_feed.columns.field_type import FieldType, Schema, Slicer
from raydata_feed.columns.mismatch import InvalidValue
from raydata_feed.columns.nulls import without_nulls
from raydata_feed.columns.weights import weights_of
from raydata_feed.errors import SchemaError


class CompoundType(FieldType):
    """A type whose column is a `Compound` of plain columns, which are called its parts.

    Gathering, joining, casting, the Arrow form and the storage in shards follow from the parts.
    A subclass must give `tag`, `__repr__`, `parts`, `infer`, `build`, `to_values` and `blank`.
    One with parameters also gives `arrow_name`, `of_parts`, `to_json` and `from_json`.
    """

    @property
    @abstractmethod
    def parts(self) -> Schema:
        """The name and type of each part: dense, text, binary, or sequences of those."""

    @property
    def arrow_name(self) -> str:
        """The name of the opaque Arrow type: the tag, then a space and any parameters.

        It needs only the parameters that the types of the parts do not show.
        """
        return self.tag

    @classmethod
    def of_parts(cls, arrow_name: str, parts: dict[str, FieldType | None]) -> Self | None:
        """Return the type with this `arrow_name` and these parts. The caller compares the parts."""
        return cls() if arrow_name == cls.tag else None

    def check(self, parts: dict[str, Any]) -> None:
        """Raise `InvalidValue` for a row whose parts contradict each other or the type.

        Every column that a file or a user supplies is checked. Its parts have not been cast yet,
        so they may have any number types.
        """

    def empty(self) -> Compound:
        return Compound(self, {name: kind.empty() for name, kind in self.parts.items()})

    @property
    def needs_check(self) -> bool:
        return True

    def cast(self, column: Column) -> Compound:
        kinds = self.parts
        if not isinstance(column, Compound) or type(column.kind) is not type(self):
            raise wrong_type(column)
        if column.parts.keys() != kinds.keys():
            raise wrong_type(column)
        self.check(column.parts)
        return Compound(self, {n: cast(column.parts[n], kind) for n, kind in kinds.items()})

    def as_plain(self, column: Compound, target: FieldType) -> Column:
        """Return the column in a form that another type, `target`, can cast, if there is one."""
        return column

    def weights(self, column: Compound, rows: Array) -> Array:
        """By default a row weighs as much as its first part."""
        return weights_of(next(iter(column.parts.values())), rows)

    def slicer(self, name: str, column: Compound, framework: str) -> Slicer:
        """By default a batch's column is the list of the values that samples would hold."""
        return lambda start, stop: self.to_values(cut(column, start, stop))

    @classmethod
    def of_arrow(cls, arrow_type: Any) -> Self | None:
        if not is_compound(arrow_type) or arrow_type.type_name.partition(" ")[0] != cls.tag:
            return None
        members = arrow_type.storage_type if pa.types.is_struct(arrow_type.storage_type) else ()
        parts = {member.name: field_type(member.type) for member in members}
        kind = cls.of_parts(arrow_type.type_name, parts)
        return kind if kind and kind.parts == parts else None

    def to_arrow(self, column: Compound, raw: bool) -> Any:
        """The parts become a struct, inside an opaque type that names this type."""
        arrays = [to_arrow(part, raw=raw) for part in column.parts.values()]
        struct = pa.StructArray.from_arrays(arrays, list(column.parts))
        opaque = pa.opaque(struct.type, self.arrow_name, VENDOR)
        return pa.ExtensionArray.from_storage(opaque, struct)

    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Compound:
        # A user's fill stands for a whole row, and so does not apply inside the parts.
        struct, fill = array.storage, fill if fill is FILL_NAT else None
        parts = {n: from_arrow_as(struct.field(n), k, fill, trusted) for n, k in self.parts.items()}
        return Compound(self, parts).each(without_nulls)


def require_counts(part: Nested, counts: Array, found: str, **names: str) -> None:
    """Raise `InvalidValue` unless each row of a sequence part has the given number of items.

    `found` is a format string that takes the actual count, the wanted count and the `names`.
    """
    have = np.diff(part.offsets)
    if (wrong := np.flatnonzero(have != counts)).size:
        raise InvalidValue(int(wrong[0]), found.format(have[wrong[0]], counts[wrong[0]], **names))


def numbers_part(given: Any, offsets: Array, what: str, is_flat: bool = False) -> Nested:
    """Return a user's array as the sequence part with these offsets, or raise `SchemaError`."""
    values = np.asarray(as_array(given))
    fits = values.shape[:1] == (offsets[-1],) and not (is_flat and values.ndim > 1)
    if not fits or values.dtype.kind not in DENSE_KINDS:
        raise SchemaError(
            f"{what} must be {offsets[-1]} {'' if is_flat else 'rows of '}numbers, not "
            f"{values.dtype} of shape {values.shape}"
        )
    return Nested("sequence", offsets, np.ascontiguousarray(values, values.dtype.newbyteorder("=")))


def array_wrapper(framework: str) -> Callable[[Array], Any]:
    """Return the function that turns a new NumPy array into the framework's array."""
    if framework != "torch":
        return lambda array: array
    from torch import from_numpy

    return from_numpy

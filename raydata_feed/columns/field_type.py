"""The interface of a field type, and the table of the types that exist.

A type says what its values mean: how they are recognised, turned into a column and back, weighed,
stored and handed to the trainer. It does not move rows. Each column is in one of the layouts of
`column.py`, whose functions gather, join and slice any of them. Nor does it handle null rows: its
methods get only the rows that are present.

A new type subclasses `types.CompoundType`, which derives most of this interface from the plain
columns that hold the values, and is listed in `types/__init__.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.column import Column, Compound, Nested, Nullable

Slicer = Callable[[int, int], Any]
"""A slicer takes a start row and a stop row, and returns those rows as a batch's column."""


class CandidateType(ABC):
    """What the values seen so far tell about a field's type.

    A field type is its own candidate. A type needs a separate class only if a value can leave a
    part of it open, as an empty list leaves open the type of its items.
    """

    @property
    def is_open(self) -> bool:
        """Whether more values are needed to know the whole type."""
        return False

    @abstractmethod
    def resolve(self) -> "FieldType":
        """Return the field type, with a default for whatever is still open."""


class FieldType(CandidateType):
    """The type of a field.

    A subclass is a frozen dataclass, so that types can be compared, hashed and pickled. Its `repr`
    is the call that declares it. Errors quote it and saved states hash it, so it must not change.

    The class methods that recognise something return None for what is not theirs. They are asked
    in the order of `FIELD_TYPES`. A method that meets a row that does not fit raises `Mismatch`.
    """

    tag: ClassVar[str]
    """This is the type's name in `FIELD_TYPES` and in stored files."""
    can_be_item: ClassVar[bool] = True
    """This says whether a sequence may hold values of the type, and so whether `pack` takes it."""
    value_class: ClassVar[type | None] = None
    """A type whose sample values are of its own class names it here. It must have `copy()`."""
    fill_example: ClassVar[str | None] = None
    """The error for a null suggests this Python source text as the value for `fill_null=`."""
    batches_nulls: ClassVar[bool] = False
    """This says whether a batch shows a null as None in a list. Otherwise it is an error there."""
    holds_null_items: ClassVar[bool] = False
    """This says whether a value that is not null may have a null inside."""
    is_shown_by_values: ClassVar[bool] = True
    """If this is False, a few values may look like another type. A field that a function passes on
    unchanged then takes its type from the function's input."""

    # Inference

    @classmethod
    @abstractmethod
    def infer(cls, value: Any) -> CandidateType | None:
        """Return the type of one value of a sample. The value is never None."""

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> CandidateType | None:
        """Return the narrowest type of this class that holds the values of two unequal types."""
        return None

    def as_candidate(self) -> CandidateType:
        """Return the candidate that `infer` would give for a value that shows this whole type."""
        return self

    def resolve(self) -> "FieldType":
        return self

    # From values to a column

    @classmethod
    def of_column(cls, column: Any) -> "FieldType":
        """Return the type of a column that is in this class's layout."""
        return cls()

    @classmethod
    def from_batch(cls, given: Any, what: str) -> Column | None:
        """Return the column for an object of the class that `slicer` gives, if that is its own.

        The column need not be checked, since it is cast next. `what` names the field in errors.
        """
        return None

    @abstractmethod
    def empty(self) -> Column:
        """Return a column with no rows."""

    @abstractmethod
    def build(self, values: list[Any], classes: set[type]) -> Column:
        """Return a column of one or more values, none of which is None.

        `classes` are the Python classes of the values. A `Mismatch` may describe the first value
        whichever is at fault, because the caller then builds the rows one by one.
        """

    @property
    def needs_check(self) -> bool:
        """Whether `cast` must see even a column that already has this type."""
        return False

    @abstractmethod
    def cast(self, column: Column) -> Column:
        """Return a column of any type, with one or more rows, as this type without loss."""

    # Missing values

    @property
    @abstractmethod
    def blank(self) -> Any:
        """The value with which `pack` pads a sequence of this type by default."""

    def fill_value(self, fill: Any) -> Any:
        """Return what replaces a null, or None if the `fill_null=` value is for another level."""
        return None if is_list_fill(fill) else fill

    def fill_items(self, value: list[Any] | tuple[Any, ...], fill: Any) -> Any:
        """Return a value that is a list or a tuple, with the nulls inside it replaced."""
        return value

    # From a column to values

    @abstractmethod
    def to_values(self, column: Any) -> Any:
        """Return a list or an array of the rows as samples hold them, in memory of their own."""

    @abstractmethod
    def weights(self, column: Any, rows: Array) -> Array:
        """Return what each of these rows weighs when `weight=` names the field."""

    @classmethod
    def contents(cls, value: Any) -> list[Any]:
        """Return the arrays and plain values in a `value_class` object, to estimate its size."""
        return list(vars(value).values())

    @abstractmethod
    def slicer(self, name: str, column: Any, framework: str) -> Slicer:
        """Return the function that copies rows of field `name` into a "numpy" or "torch" batch.

        This is called once for a block, and the function once for each batch in the training
        process, so all possible work belongs here and not there.
        """

    def item_slicer(self, name: str, column: Any, framework: str) -> Slicer:
        """Return the slicer for the items of a sequence, whose result becomes `Ragged.values`.

        The default suits a type whose batch column is a list. Arrays must stay NumPy arrays even
        for torch, because a `Ragged` turns them into tensors on first use.
        """
        return self.slicer(name, column, framework)

    # Arrow, for files, for batches and for blocks that travel between processes

    @classmethod
    @abstractmethod
    def of_arrow(cls, arrow_type: Any) -> "FieldType | None":
        """Return the type that holds an Arrow type without loss."""

    @abstractmethod
    def to_arrow(self, column: Any, raw: bool) -> Any:
        """Return an Arrow array for whose type `of_arrow` gives this type again.

        `raw` has the meaning that it has in `arrow.to_arrow`.
        """

    @abstractmethod
    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Column:
        """Return the column of an Arrow array that has one or more rows, and no null row.

        `fill` and `trusted` have the meanings that they have in `arrow.from_arrow`.
        """

    # The manifest of shards

    def to_json(self) -> dict[str, Any]:
        """Return the type's entry in a manifest. A type with parameters adds them to it."""
        return {"type": self.tag}

    @classmethod
    def from_json(cls, entry: Any, parse: "Callable[[Any], FieldType]") -> "FieldType | None":
        """Return the type for an entry with this tag. `parse` reads the entry of an inner type."""
        return cls()


Schema = dict[str, FieldType]

FIELD_TYPES: dict[str, type[FieldType]] = {}
"""This holds every type by its tag. `types/__init__.py` fills it, so that the code which looks a
type up need not import the types, and they can call that code for their items and parts."""


def type_of(column: Column) -> FieldType:
    """Return the field type of a column."""
    if isinstance(column, Nested):
        return FIELD_TYPES[column.kind].of_column(column)
    if isinstance(column, Compound):
        return column.kind  # type: ignore[no-any-return]
    if isinstance(column, Nullable):
        return type_of(column.present)
    return FIELD_TYPES["dense"].of_column(column)


def innermost(kind: FieldType) -> FieldType:
    """Return the type of the items below all levels of a sequence, or any other type as it is."""
    return innermost(kind.item) if hasattr(kind, "item") else kind


def _find_by_value_class(value_class: type) -> type[FieldType] | None:
    for cls in FIELD_TYPES.values():
        if cls.value_class and issubclass(value_class, cls.value_class):
            return cls
    return None


type_with_value_class: Callable[[type], type[FieldType] | None]
type_with_value_class = lru_cache(256)(_find_by_value_class)
"""This returns the field type whose sample values are of the given class, if there is one."""


def is_list_fill(fill: Any) -> bool:
    """Return whether a `fill_null=` value stands for a whole list, and not for one item."""
    return isinstance(fill, list | tuple | np.ndarray)

"""The type of images of any size. Its parts hold each image's size and its RGB bytes."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import Array, as_array
from raydata_feed.columns.cast import cast
from raydata_feed.columns.column import Column, Compound, Nested, cut, offsets_of
from raydata_feed.columns.field_type import FieldType, Schema, Slicer
from raydata_feed.columns.mismatch import InvalidValue
from raydata_feed.columns.types.compound_type import CompoundType, array_wrapper, require_counts
from raydata_feed.columns.types.dense_type import Dense
from raydata_feed.columns.types.string_types import Binary

_PARTS: Schema = {"size": Dense(np.dtype(np.int32), (2,)), "rgb": Binary()}


@dataclass(frozen=True, repr=False)
class Pixels(CompoundType):
    """The type of a field whose rows are uint8 arrays of shape (height, width, 3)."""

    tag = "pixels"
    can_be_item = False
    is_shown_by_values = False

    def __repr__(self) -> str:
        return "rf.pixels()"

    @property
    def parts(self) -> Schema:
        return _PARTS

    @property
    def blank(self) -> Array:
        return np.zeros((1, 1, 3), np.uint8)

    @classmethod
    def infer(cls, value: Any) -> None:
        """No array shows that it is an image, so this type is only ever declared."""

    def build(self, values: list[Any], classes: set[type]) -> Compound:
        images = list(map(_checked, values))
        sizes = np.array([image.shape[:2] for image in images], np.int32)
        offsets = offsets_of([image.size for image in images])
        data = np.concatenate([image.reshape(-1) for image in images])
        return Compound(self, {"size": sizes, "rgb": Nested("binary", offsets, data)})

    def cast(self, column: Column) -> Compound:
        if isinstance(column, np.ndarray):
            return self.build(list(column), {np.ndarray})
        return super().cast(column)

    def check(self, parts: dict[str, Any]) -> None:
        sizes = parts["size"].astype(np.int64)
        if (wrong := np.flatnonzero((sizes < 1).any(axis=1))).size:
            raise InvalidValue(int(wrong[0]), f"an image of size {sizes[wrong[0]].tolist()}")
        found = "an image of {} bytes, where its size needs {}"
        require_counts(parts["rgb"], 3 * sizes[:, 0] * sizes[:, 1], found)

    def as_plain(self, column: Compound, target: FieldType) -> Column:
        """Images that all have one size can be declared as dense."""
        if not isinstance(target, Dense):
            return column
        parts: dict[str, Any] = column.parts
        sizes = parts["size"].astype(np.int64)
        dots = parts["rgb"].items.reshape(-1, 3)
        lines = Nested("sequence", offsets_of(sizes[:, 1].repeat(sizes[:, 0])), dots)
        return cast(Nested("sequence", offsets_of(sizes[:, 0]), lines), target)

    def to_values(self, column: Compound) -> list[Array]:
        parts: dict[str, Any] = column.parts
        data, bounds = parts["rgb"].items, pairwise(parts["rgb"].offsets.tolist())
        return [
            data[start:stop].reshape(height, width, 3).copy()
            for (start, stop), (height, width) in zip(bounds, parts["size"].tolist(), strict=True)
        ]

    def view_of(self, column: Compound, row: int) -> Array:
        """Return one image, which shares the column's memory."""
        parts: dict[str, Any] = column.parts
        start, stop = parts["rgb"].offsets[row : row + 2].tolist()
        image: Array = parts["rgb"].items[start:stop]
        return image.reshape(*parts["size"][row].tolist(), 3)

    def weights(self, column: Compound, rows: Array) -> Array:
        """An image weighs its number of pixels."""
        sizes: Any = column.parts["size"]
        counts: Array = sizes[rows].prod(axis=1, dtype=np.int64)
        return counts

    def slicer(self, name: str, column: Compound, framework: str) -> Slicer:
        wrap, values = array_wrapper(framework), self.to_values
        return lambda start, stop: list(map(wrap, values(cut(column, start, stop))))  # type: ignore[arg-type]


def pixels() -> Pixels:
    """Return the field type of decoded images whose size varies from row to row.

    In a sample, such a value is an RGB array of uint8 with the shape (height, width, 3). In a
    batch, the field is a list of those. `rf.image.decode` gives this type with no declaration.

    Returns:
        A field type, for `schema=`.

    Example:
        >>> images = [np.zeros((2, 5, 3), "uint8"), np.zeros((4, 1, 3), "uint8")]
        >>> feed = rf.from_arrays({"data": images}, schema={"data": rf.pixels()})
        >>> [image.shape for image in feed.batch(2).batch_at(0)["data"]]
        [(2, 5, 3), (4, 1, 3)]
    """
    return Pixels()


def _checked(value: Any) -> Array:
    image = as_array(value)
    if not isinstance(image, np.ndarray):
        found = f"a value of type {type(value).__name__}"
    elif image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        found = f"{image.dtype} of shape {image.shape}"
    else:
        return image
    raise InvalidValue(
        0,
        f"{found}, but rf.pixels() holds uint8 of shape (height, width, 3); rf.image.decode makes "
        "that of a file's bytes or of other pixels",
    )

"""The kind of function that `rf.image` makes for `map` and `random_map`, and its result's type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_feed.columns.fit import Declared, Sample
from raydata_feed.columns.types import Array, Binary, Pixels, Schema
from raydata_feed.errors import ArgumentError
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.steps.protocol import Step


@dataclass(frozen=True, repr=False, eq=False)
class ImageFunction:
    """A function of a sample, which replaces the image in one of its fields.

    Saved state and knowledge caches hold digests of the three public attributes. So those have the
    public function's name and arguments, and no public attribute may be added or renamed.
    """

    name: str
    field: str
    settings: dict[str, Any]
    _work: Callable[..., Array]
    """It takes the field's value, a generator if it draws, and the settings as keywords."""
    _draws: bool
    _size_varies: bool | None
    """This says whether the results may differ in size. With None, they do if the inputs do."""

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"rf.image.{self.name}({self.field!r}{settings})"

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> Sample:
        if self._draws and rng is None:
            raise ArgumentError(f"rf.image.{self.name} draws, so pass it to random_map, not to map")
        if self.field not in sample:
            require_fields([self.field], sample, f"rf.image.{self.name}", "the sample")
        generators = (rng,) if self._draws else ()
        return {**sample, self.field: self._work(sample[self.field], *generators, **self.settings)}


def with_image_type(
    declared: Declared, fn: object, source: Schema | None, earlier: Sequence[Step]
) -> Declared:
    """Add `rf.pixels()` to a step's declared types, if its function makes images of any size.

    Inference would not do, since the first images of a set often have one size by chance.
    """
    if not isinstance(fn, ImageFunction):
        return declared
    varies = fn._size_varies
    if varies is None:
        varies = _has_any_size(fn.field, source or {}, earlier)
    return replace(declared, types={fn.field: Pixels(), **declared.types}) if varies else declared


def _has_any_size(field: str, source: Schema, steps: Sequence[Step]) -> bool:
    """Tell whether the field is known to hold files or images of any size after these steps."""
    for step in reversed(steps):
        if field in step.declared.types:
            return isinstance(step.declared.types[field], Pixels | Binary)
        fn = step.code and step.code.fn
        if step.rewrites and not (isinstance(fn, ImageFunction) and fn.field != field):
            return False
    return isinstance(source.get(field), Pixels | Binary)

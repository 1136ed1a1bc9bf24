"""The step behind `Feed.flat_map`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from raydata_feed.columns.arrays import is_pyg
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.pyg import sample_of
from raydata_feed.errors import SchemaError
from raydata_feed.steps.protocol import RowCall, RowStep


class FlatMap(RowStep):
    expands = True

    def bind(self, fn: Any) -> RowCall:
        def call(sample: Sample, row_id: int, key: int) -> Iterator[Sample]:
            made = fn(sample)
            for item in made if type(made) is list else self._checked(made):
                yield item if type(item) is dict else self._as_dict(item)

        return call

    def _checked(self, made: Any) -> Iterable[Any]:
        if isinstance(made, Mapping) or is_pyg(made):
            raise SchemaError(
                f"{self} returned one sample, but it must return a list of samples or yield them; "
                "return [sample], or use map"
            )
        if not isinstance(made, Iterable) or isinstance(made, str | bytes):
            raise SchemaError(
                f"{self} returned {repr(made)[:60]}, but it must return a list of samples or yield "
                "them; for no rows, return []"
            )
        return made

    def _as_dict(self, item: Any) -> Sample:
        if is_pyg(item):
            return sample_of(item)
        if not isinstance(item, Mapping):
            raise SchemaError(f"{self} gave {repr(item)[:60]}; each new sample must be a dict")
        return dict(item)

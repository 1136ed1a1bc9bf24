"""The step behind `Feed.map` and `Feed.random_map`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from raydata_feed.columns.arrays import is_pyg
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.pyg import sample_of
from raydata_feed.errors import SchemaError
from raydata_feed.plan.keys import key_of
from raydata_feed.steps.protocol import RowCall, RowStep


class Map(RowStep):
    rewrites = True

    def bind(self, fn: Any) -> RowCall:
        def call(sample: Sample, row_id: int, key: int) -> Sample:
            made = fn(sample) if self.seed is None else fn(sample, _generator(key))
            return made if type(made) is dict else self._as_dict(made)

        return call

    def _as_dict(self, made: Any) -> Sample:
        if is_pyg(made):
            return sample_of(made)
        if not isinstance(made, Mapping):
            raise SchemaError(
                f"{self} returned {repr(made)[:60]}; it must return the whole new sample as a dict"
            )
        return dict(made)


def _generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_KeySeed(key)))  # type: ignore[arg-type]


class _KeySeed(ISpawnableSeedSequence):
    """A generator's seed that skips the mixing of `SeedSequence`: the key is mixed already."""

    def __init__(self, key: int) -> None:
        self._key, self._children = key, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        words = np.array([self._key, key_of(self._key)] * n_words, np.uint64)
        return words.view(dtype)[:n_words]

    def spawn(self, n_children: int) -> Any:
        first, self._children = self._children, self._children + n_children
        return [_KeySeed(key_of(self._key, child)) for child in range(first, self._children)]

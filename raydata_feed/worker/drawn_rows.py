"""The builder of the rows that `sample` draws. A reader works out which row each draw falls on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.plan.sampling import Draws, Line, bounds_of
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.protocol import Indexed
from raydata_feed.worker.worker import Worker


@dataclass(frozen=True)
class DrawBuilder:
    """Its inputs are the blocks of one window. With none, the source has random access."""

    draws: Draws

    def take(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        if not len(indices):
            return Block({}, indices)
        recipe, line = worker.program.recipe, worker.cache.instances.get(Line)
        if line is None or line.draws != self.draws:
            line = worker.cache.instances[Line] = Line(self._bounds(recipe, inputs), self.draws)
        rows = line.rows_at(indices)
        if inputs:
            return gather(inputs, offsets_of(list(map(len, inputs))), rows)
        return cast(Indexed, recipe.source).take(recipe.selection.at(rows))

    def _bounds(self, recipe: Recipe, inputs: Sequence[Block]) -> Array:
        sampling = recipe.sampling
        assert sampling is not None
        if not inputs and recipe.source.chunks is None and sampling.bounds is not None:
            return sampling.bounds
        parts = [sampling.weights_in(block, recipe.selection) for block in inputs]
        weights = np.concatenate([np.zeros(0), *parts])
        if not (0 < weights.sum() < np.inf and weights.min() >= 0):
            raise DataError(
                f"the rows of {recipe.source} have other weights than when sample read them; "
                "build the feed again"
            )
        return bounds_of(weights, self.draws.length)

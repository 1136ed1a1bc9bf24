"""The steps of an epoch, where the rows' lengths decide them and no user code decides those.

The usual cutters run in this process, on an outline of the feed: each row's weight and size.
"""

import logging
from dataclasses import replace

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Array, Schema, dense
from raydata_feed.engine.compiler import compile_recipe
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.hosts import InlineHost
from raydata_feed.engine.mixing import Mixed
from raydata_feed.engine.packing import Packed
from raydata_feed.engine.probe import plain_schema
from raydata_feed.engine.recipe import Recipe
from raydata_feed.errors import UnknownLengthError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.sources.arrays import Arrays
from raydata_feed.sources.protocol import Chunked
from raydata_feed.steps.cache import Cache
from raydata_feed.steps.scale import SIZES, Scale
from raydata_feed.steps.select import Select

_SLOW_BYTES = 2**30
_log = logging.getLogger("raydata_feed")


class StepCounter:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._outline: Recipe | None = None
        self._latest = (-1, 0)

    def steps(self, epoch: int) -> int:
        recipe, rows = self._recipe, self._recipe.num_rows
        assert recipe.batching is not None
        if rows is not None and recipe.batching.size:
            return recipe.batching.steps(rows)
        if self._latest[0] != epoch:
            self._outline = self._outline or _outlined(
                recipe, recipe.scale if recipe.batching.budget else None
            )
            host = InlineHost(compile_recipe(self._outline))
            try:
                end = host.next(host.open(Position(epoch), Share(), NO_STOP, None), epoch, None)
            finally:
                host.close()
            assert isinstance(end, EpochEnd)
            self._latest = epoch, end.steps
        return self._latest[1]


def _outlined(recipe: Recipe, scale: Scale | None) -> Recipe:
    source, steps = recipe.source, recipe.steps
    if scale is None:
        if not isinstance(source, Packed) or any(step.drops_rows for step in steps):
            raise _unknown()
        source = source.with_parts([_outlined(source.parts[0], source.scale)])
        batching = recipe.batching and replace(recipe.batching, bucket=False)
        return replace(recipe, source=source, steps=(), batching=batching, scale=None)
    runs_code = scale.code or not all(isinstance(step, Select | Cache) for step in steps)
    if runs_code or recipe.num_rows is None:
        raise _unknown()
    return _weighed(recipe, scale, plain_schema(recipe) or {})


def _weighed(recipe: Recipe, scale: Scale, fields: Schema) -> Recipe:
    source = recipe.source
    if not fields:
        raise _unknown()
    if isinstance(source, Mixed):
        only = Select(names=tuple(fields))
        parts = [replace(part, steps=(*part.steps, only)) for part in source.parts]
        source = source.with_parts(_outlined(part, scale) for part in parts)
    elif isinstance(source, Chunked):
        source = _Outline(source.project(tuple(fields)), scale)
    elif isinstance(source, Arrays):
        columns = source.project(tuple(fields)).columns
        source = Arrays(_sizes(columns, np.arange(source.num_rows), source, scale), Declared())
    else:
        raise _unknown()
    source.schema = {SIZES: dense("int64", 2)}
    return replace(recipe, source=source, steps=())


def _unknown() -> UnknownLengthError:
    return UnknownLengthError(
        "only reading can tell how many steps this feed has, since its source does not know its "
        "number of rows, a step drops some, or the rows' weights come after a function, a teacher "
        "or pack"
    )


def _sizes(columns: Columns, ids: Array, source: Arrays | Chunked, scale: Scale) -> Columns:
    """Rows that are too heavy are left for the cutters to find, since they may not be selected."""
    sizes = replace(scale, most=None).sizes(
        columns, np.arange(len(ids)), lambda row: source.name_row(int(ids[row]))
    )
    return {SIZES: np.ascontiguousarray(sizes.T, np.int64)}


class _Outline(Chunked):
    """It reads each chunk of the source once."""

    def __init__(self, source: Chunked, scale: Scale) -> None:
        self._source, self._scale = source, scale
        self.chunks, self.num_rows, self.id_range = source.chunks, source.num_rows, source.id_range
        self._sizes: dict[int, Array] = {}
        if (nbytes := int(source.chunks.nbytes.sum())) > _SLOW_BYTES:
            _log.warning(
                "len(loader) reads the %.1f GB of %s once, to weigh its rows.", nbytes / 1e9, source
            )

    def name_row(self, row_id: int) -> str:
        return self._source.name_row(row_id)

    def read(self, chunk: int) -> Block:
        if chunk not in self._sizes:
            block = self._source.read(chunk)
            sizes = np.asarray(_sizes(block.columns, block.ids, self._source, self._scale)[SIZES])
            self._sizes[chunk] = sizes.astype(np.min_scalar_type(sizes.max(initial=0)))
        ids = np.arange(self.chunks.first_ids[chunk], self.chunks.stop_ids[chunk])
        return Block({SIZES: self._sizes[chunk].astype(np.int64)}, ids)

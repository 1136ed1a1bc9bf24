"""A stand-in for a feed that holds only each row's weight and size.

Its epochs have as many steps as the feed's, and cost far less to plan.
"""

import logging
from dataclasses import replace
from typing import cast

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Array, dense
from raydata_feed.errors import UnknownLengthError
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.pack import Packed
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.arrays import Arrays
from raydata_feed.sources.protocol import Chunked, Indexed, Source
from raydata_feed.steps.select import Select
from raydata_feed.steps.weigher import SIZES, Weigher

_SLOW_BYTES = 2**30
_log = logging.getLogger("raydata_feed")


def sizes_only(recipe: Recipe, weigher: Weigher | None) -> Recipe:
    """Return the stand-in. `weigher` is set if the rows' weights decide the number of steps.

    It raises `UnknownLengthError` if user code decides the rows' number or weights.
    """
    source, steps = recipe.source, recipe.steps
    if weigher is None:
        if not isinstance(source, Packed) or any(step.changes_row_count for step in steps):
            raise _unknown()
        source = source.with_parts([sizes_only(source.parts[0], source.weigher)])
        batching = recipe.batching and replace(recipe.batching, bucket=False)
        return replace(recipe, source=source, steps=(), batching=batching, weigher=None)
    if weigher.code or any(step.runs_code for step in steps) or recipe.num_rows is None:
        raise _unknown()
    return _weighed(recipe, weigher, tuple(recipe.plain_schema() or ()))


def _weighed(recipe: Recipe, weigher: Weigher, names: tuple[str, ...]) -> Recipe:
    source = recipe.source
    if not names:
        raise _unknown()
    if isinstance(source, Mixed):
        only = Select(names=names)
        parts = [replace(part, steps=(*part.steps, only)) for part in source.parts]
        source = source.with_parts(sizes_only(part, weigher) for part in parts)
    elif source.chunks is not None:
        field = recipe.sampling.field if recipe.sampling else None
        if source.num_rows is None:
            raise _unknown()
        source = _ChunkSizes(cast(Chunked, source), weigher, names, field)
    elif source.num_rows is not None and (columns := source.project(names).columns):
        source = Arrays(_sizes(columns, np.arange(source.num_rows), source, weigher), Declared())
    elif source.has_outline:
        source = _OutlineSizes(source.project(names), weigher)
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


def _sizes(columns: Columns, ids: Array, source: Source, weigher: Weigher) -> Columns:
    """Weigh the rows. One that is too heavy is left to the planners, since it may be unselected."""
    sizes = replace(weigher, most=None).sizes(
        columns, np.arange(len(ids)), lambda row: source.name_row(int(ids[row]))
    )
    return {SIZES: np.ascontiguousarray(sizes.T, np.int64)}


class _OutlineSizes(Indexed):
    """The sizes of the rows of a source that has an outline, found as they are needed."""

    has_outline = True

    def __init__(self, source: Source, weigher: Weigher) -> None:
        assert source.num_rows is not None
        self._source, self._weigher = source, weigher
        self.num_rows = self.id_range = source.num_rows

    def name_row(self, row_id: int) -> str:
        return self._source.name_row(row_id)

    def outline(self, ids: Array) -> Columns:
        return _sizes(self._source.outline(ids), ids, self._source, self._weigher)

    def take(self, ids: Array) -> Block:
        return Block(self.outline(ids), ids)


class _ChunkSizes(Chunked):
    """The sizes of a chunked source's rows. It reads each chunk of that source only once."""

    def __init__(
        self, source: Chunked, weigher: Weigher, names: tuple[str, ...], field: str | None
    ) -> None:
        """The rows have the fields `names`. It also keeps `field`, from which `sample` reads."""
        self._names, self._kept = names, (field,) if field else ()
        source = source.project(tuple(dict.fromkeys(names + self._kept)))
        self._source, self._weigher = source, weigher
        self._columns: dict[int, Columns] = {}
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
            columns = {name: block.columns[name] for name in self._names}
            self._columns[chunk] = {name: np.array(block.columns[name]) for name in self._kept}
            sizes = np.asarray(_sizes(columns, block.ids, self._source, self._weigher)[SIZES])
            self._sizes[chunk] = sizes.astype(np.min_scalar_type(sizes.max(initial=0)))
        ids = np.arange(self.chunks.first_ids[chunk], self.chunks.stop_ids[chunk])
        return Block({SIZES: self._sizes[chunk].astype(np.int64), **self._columns[chunk]}, ids)

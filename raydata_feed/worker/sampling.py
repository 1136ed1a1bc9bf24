"""How `sample` finds and checks its weights, which happens once, when the feed is built."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_feed.columns.advice import require_no_nulls
from raydata_feed.columns.arrays import as_array, with_nones
from raydata_feed.columns.block import Block
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.plan.sampling import bounds_of, unit_of
from raydata_feed.plan.selection import Selection
from raydata_feed.plan.windows import Shuffle
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.row_sets import require_samplable
from raydata_feed.recipe.sampling import Sampling
from raydata_feed.steps.chain import cached_count, with_code_indices
from raydata_feed.steps.select import Select
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.context import WorkerCache
from raydata_feed.worker.first_rows import FEW_BYTES, Scanner, largest_row_bytes
from raydata_feed.worker.probe import run_probe

_MOST_SCANNED_ROWS = 2**18
_SLOW_BYTES = 2**30
_HEAVIEST = 1e200
"""Any number of such weights has a sum that a float can hold."""
_log = logging.getLogger("raydata_feed")


def sampled(recipe: Recipe, weights: Any, rows: int | None, seed: int) -> Recipe:
    """Return the recipe whose epochs draw their rows by weight.

    Filters and limits have then done their work, so they give way to the rows that they leave.
    """
    require_samplable(recipe)
    field = weights if isinstance(weights, str) else None
    if field and (schema := recipe.plain_schema()):
        require_fields([field], schema, "sample", "the feed")
    drops_rows = bool(recipe.limits) or any(step.changes_row_count for step in recipe.steps)
    if field and recipe.source.chunks and recipe.plain_schema() and not drops_rows:
        sampling = _by_chunk(recipe, field, rows, seed)
    else:
        given = None if field else _numbers(weights)
        selection, values = _weights_by_row(recipe, field, given)
        steps = tuple(step for step in recipe.steps if not step.filters)
        recipe = replace(recipe, selection=selection, steps=steps, limits=())
        sampling = _by_row(recipe, values, rows, seed)
    sampling = replace(sampling, implies_shuffle=recipe.shuffle is None)
    return replace(recipe, sampling=sampling, shuffle=recipe.shuffle or Shuffle(seed))


def _by_chunk(recipe: Recipe, field: str, rows: int | None, seed: int) -> Sampling:
    chunks, count, content = recipe.source.chunks, 0, hashlib.sha256(b"field")
    assert chunks is not None
    totals = np.zeros(len(chunks.nbytes))
    for block in filter(len, _scan(recipe, field)):
        weights = _weights_of(block, field, recipe)
        totals[chunks.stop_ids.searchsorted(block.ids[0], "right")] = weights.cumsum()[-1]
        count += len(block)
        content.update(weights.astype("<f8").data)
    _require_any(totals)
    return Sampling(rows or count, seed, content.hexdigest()[:16], None, field, totals)


def _by_row(recipe: Recipe, weights: Array, rows: int | None, seed: int) -> Sampling:
    _require_any(weights)
    rows, totals = rows or len(weights), None
    bounds = bounds_of(weights, rows * unit_of(rows))
    if chunks := recipe.source.chunks:
        below = recipe.selection.count_below
        totals = bounds[below(chunks.stop_ids)] - bounds[below(chunks.first_ids)]
    content = hashlib.sha256(bounds.astype("<i8", copy=False).data).hexdigest()[:16]
    return Sampling(rows, seed, content, bounds, None, totals)


def _weights_by_row(
    recipe: Recipe, field: str | None, given: Array | None
) -> tuple[Selection, Array]:
    """Return exactly the feed's rows, and the weight of each."""
    selection, source, count = recipe.selection, recipe.source, recipe.num_rows
    is_listed = count is not None and count == selection.count_below(source.id_range)
    ids, weights = [np.zeros(0, np.int64)], [np.zeros(0)]
    for block in filter(len, _scan(recipe, field)) if field or not is_listed else ():
        ids += [] if is_listed else [block.ids]
        weights += [_weights_of(block, field, recipe)] if field else []
    if not is_listed:
        selection = Selection(np.concatenate(ids), selection.stop)
    if given is None:
        return selection, np.concatenate(weights)
    count = count if is_listed else sum(map(len, ids))
    if len(given) != count:
        if len(given) != source.id_range:
            by_id = f", or each of the {source.id_range or 0:,} ids of its source"
            raise ArgumentError(
                f"sample needs a weight for each of the feed's {count:,} rows"
                f"{by_id * (source.id_range not in (None, count))}, but weights has {len(given):,}"
            )
        given = given[selection.at(np.arange(count or 0))]
    _check(given, "weights", lambda row: source.name_row(int(selection.at(row))), ArgumentError)
    return selection, given


def _scan(recipe: Recipe, field: str | None) -> Iterator[Block]:
    """Yield the feed's rows in storage order, with the field of weights if there is one."""
    steps = recipe.steps
    deciding = max((at + 1 for at, step in enumerate(steps) if step.changes_row_count), default=0)
    is_made = field is not None and recipe.plain_schema() is None
    steps = steps if is_made else steps[:deciding]
    source, selection = recipe.source, recipe.selection
    if not steps and source.schema:
        source = source.project((field or next(iter(source.schema)),))
    if (nbytes := int(source.chunks.nbytes.sum()) if source.chunks else 0) > _SLOW_BYTES:
        _log.warning(
            "sample reads up to %.1f GB of %s once, to weigh its rows.", nbytes / 1e9, source
        )

    def blocks() -> Iterator[Block]:
        rows = int(np.clip(FEW_BYTES // max(largest_row_bytes(source), 1), 1, _MOST_SCANNED_ROWS))
        for block in source.scan(selection, 1, rows):
            yield block.where(selection.mask(block.ids))

    if not steps and not recipe.limits:
        return blocks()
    steps += (Select(names=(field,)),) if field else ()
    program = compile_recipe(replace(recipe, steps=steps, shuffle=None), field is None)
    forbidden = dict(program.draws.forbidden)
    for index, step in with_code_indices(steps)[cached_count(recipe.steps) :]:
        if step.seed is not None:
            raise ArgumentError(_unsteady(step))
        if step.code:
            forbidden[index] = _unsteady(f"{step}, which draws from a global generator,")
    program = replace(program, draws=replace(program.draws, forbidden=forbidden))
    probe = run_probe(program, cache := WorkerCache())[0]
    selection = selection.before(probe.stop)
    scanner = Scanner(program, program.context(cache, probe, 0), blocks)
    return (rows.block for rows in scanner.every_row(program.operations))


def _unsteady(step: object) -> str:
    return (
        f"sample after {step} would keep one epoch's random draws in its weights or its set of "
        "rows; put sample before that step"
    )


def _numbers(weights: Any) -> Array:
    given = as_array(with_nones(weights))
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray | list | tuple | range):
        given = None
    try:
        numbers = np.asarray(given)
    except ValueError:
        numbers = np.asarray(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"weights must be a field's name, or an array with a number for each row, not "
            f"{repr(weights)[:60]}"
        )
    return numbers


def _weights_of(block: Block, field: str, recipe: Recipe) -> Array:
    def name_row(row: Any) -> str:
        return recipe.source.name_row(int(block.ids[row]))

    column = block.columns[field]
    require_no_nulls({field: column}, name_row, "sample")
    if not isinstance(column, np.ndarray) or column.ndim != 1 or column.dtype.kind not in "biuf":
        raise SchemaError(
            f"sample needs one number for each row, but field {field!r} is {type_of(column)!r}; "
            "make the weights in a map, or pass them as an array"
        )
    weights = column.astype(np.float64)
    _check(weights, f"field {field!r}", name_row, SchemaError)
    return weights


def _check(
    weights: Array, holder: str, name_row: Callable[[Any], str], error: type[Exception]
) -> None:
    is_sound = (weights >= 0) & (weights <= np.float64(_HEAVIEST))
    if not is_sound.all():
        row = is_sound.argmin()
        raise error(
            f"{holder} has {weights[row]:g} for {name_row(row)}, but a weight of sample is a "
            f"number from 0 to {_HEAVIEST:g}"
        )


def _require_any(weights: Array) -> None:
    if not weights.any():
        raise ArgumentError(
            "sample has no row to draw, since the feed has none that weighs above 0"
        )

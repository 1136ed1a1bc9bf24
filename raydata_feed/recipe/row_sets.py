"""`shuffle`, `subset`, `take` and `split`, which act on source rows wherever they are written."""

import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from raydata_feed.plan.keys import key_of
from raydata_feed.plan.selection import NO_STOP, Selection, split_alike
from raydata_feed.plan.windows import Shuffle
from raydata_feed.recipe.recipe import Limit, Recipe
from raydata_feed.steps.cache import Cache
from raydata_feed.steps.chain import cached_count

_NO_FULL_SHUFFLE = (
    "sample cannot give shuffle(full=True); leave full out, and raise window_bytes to the size of "
    "the data for a uniform order"
)


def shuffled(recipe: Recipe, shuffle: Shuffle) -> Recipe:
    """Return the recipe with a shuffle. In a mix, each feed that has none of its own gets it."""
    if _is_shuffled(recipe):
        raise ArgumentError("the feed is shuffled already; keep one shuffle, wherever it stands")
    if not (source := recipe.composed):
        sampling = recipe.sampling and replace(recipe.sampling, implies_shuffle=False)
        if sampling and shuffle.full:
            raise ArgumentError(_NO_FULL_SHUFFLE)
        return replace(recipe, shuffle=shuffle, sampling=sampling)
    if shuffle.written_seed is None:
        shuffle = replace(shuffle, written_seed=shuffle.seed)
    # With one seed, feeds of one length would go in lockstep.
    seeds = [key_of(shuffle.seed, key) if key else shuffle.seed for key in source.part_keys]
    parts = [
        part if _is_shuffled(part) else shuffled(part, replace(shuffle, seed=seed))
        for part, seed in zip(source.parts, seeds, strict=True)
    ]
    return replace(recipe, source=source.with_parts(parts))


def _is_shuffled(recipe: Recipe) -> bool:
    if recipe.sampling:
        return not recipe.sampling.implies_shuffle
    return all(map(_is_shuffled, recipe.parts)) if recipe.parts else recipe.shuffle is not None


def require_samplable(recipe: Recipe) -> None:
    """Raise unless `sample` can draw from the recipe's source rows."""
    if source := recipe.composed:
        raise ArgumentError(
            f"sample draws the rows of one source, so it cannot follow {source.method}; put it "
            f"before {source.method}"
        )
    if recipe.sampling:
        raise ArgumentError(
            "the feed is sampled already; keep one sample, and multiply the weights"
        )
    if recipe.source.is_sequential:
        raise ArgumentError(
            f"sample cannot draw from {recipe.source}, which can only be read in order; store its "
            "rows with write_recordio, and sample those"
        )
    if step := next((step for step in recipe.steps if step.expands), None):
        raise ArgumentError(
            f"sample draws source rows, and cannot weigh those that {step} makes; put sample "
            "before it, or store the new rows with write_recordio and sample those"
        )
    if recipe.shuffle and recipe.shuffle.full:
        raise ArgumentError(_NO_FULL_SHUFFLE)


def _require_unsampled(recipe: Recipe, step: str, more: str = "") -> None:
    if any(member.sampling for member in recipe.family()):
        raise ArgumentError(
            f"{step} needs a fixed set of rows, but sample draws others in each epoch; put {step} "
            f"before sample{more}"
        )


def subset(recipe: Recipe, row_ids: Any) -> Recipe:
    """Return the recipe of the source rows that have these ids."""
    _require_unsampled(recipe, "subset")
    if source := recipe.composed:
        if source.repeats_rows:
            raise ArgumentError("subset after mix has no one source; put it on a feed of the mix")
        return replace(recipe, source=source.with_parts([subset(source.parts[0], row_ids)]))
    selection, id_range, ids = recipe.selection, recipe.source.id_range, _sorted_ids(row_ids)
    known = (ids >= 0) & (ids < (NO_STOP if id_range is None else id_range)) & selection.mask(ids)
    if not known.all():
        has = "" if id_range is None else f", whose source has the ids 0 to {id_range - 1}"
        raise OutOfRangeError(f"subset names row {ids[~known][0]}, which is not in the feed{has}")
    stop = int(ids[-1]) + 1 if ids.size else 0
    selection = replace(selection, ids=ids, is_named=True).before(stop)
    recipe.source.require_ids(selection, ids)
    return replace(recipe, selection=selection)


def taken(recipe: Recipe, n: int) -> Recipe:
    """Return the recipe of the first `n` rows, which must be the same in every epoch."""
    _require_unsampled(recipe, "take", ", or shorten the epoch with rows=")
    if source := recipe.composed:
        raise ArgumentError(
            f"take after {source.method} is not a fixed set of source rows; put take before "
            + source.method
            + ", or shorten the epoch with rows=" * source.repeats_rows
        )
    if recipe.shuffle:
        raise ArgumentError(
            "take after shuffle would give other rows in each epoch, and so leak held-out "
            "rows; write take(n).shuffle(), or use split() for a random part"
        )
    # More ids are selected than there are rows where a filter on partitions leaves some out.
    rows = recipe.num_rows
    if rows is not None and rows == recipe.selection.count_below(recipe.source.id_range):
        return replace(recipe, selection=recipe.selection.first(n))
    steps = recipe.steps
    deciding = max((at + 1 for at, step in enumerate(steps) if step.changes_row_count), default=0)
    drawing = (step for step in steps[cached_count(steps) : deciding] if step.seed is not None)
    if random := next(drawing, None):
        raise ArgumentError(
            f"take after {random} and a step that drops rows would give other rows in each "
            "epoch; move take, or the filter, before it"
        )
    return replace(recipe, limits=(*recipe.limits, Limit(n, deciding, recipe.selection)))


def cached(recipe: Recipe, freeze_draws: bool) -> Recipe:
    """Return the recipe with a `cache()`, which fixes the rows that reach it for all epochs."""
    _require_unsampled(recipe, "cache()")
    if source := recipe.composed:
        raise ArgumentError(
            f"cache() after {source.method} would repeat one epoch's rows for ever; put cache() "
            "before it"
        )
    uncached = recipe.steps[cached_count(recipe.steps) :]
    random = next((step for step in reversed(uncached) if step.seed is not None), None)
    if random and not freeze_draws:
        raise ArgumentError(Cache.refusal(random))
    return replace(recipe, steps=(*recipe.steps, Cache(freeze_draws=freeze_draws)))


def split(recipe: Recipe, fractions: Any, seed: int) -> list[Recipe]:
    """Return a recipe for each fraction. They share no source row, and together hold all."""
    _require_unsampled(recipe, "split")
    shares = list(fractions) if isinstance(fractions, Iterable) else []
    are_numbers = all(isinstance(share, Real) and float(share) >= 0 for share in shares)
    if not are_numbers or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise ArgumentError(f"fractions must add up to 1, as [0.9, 0.1] do, not be {fractions!r}")
    # Feeds of a mix whose ids have one range may be of one source, as when a class is oversampled.
    plain = [member for member in recipe.family() if not member.parts]
    selections: dict[Recipe, list[Selection]] = {}
    for id_range in {member.source.id_range for member in plain}:
        alike = [member for member in plain if member.source.id_range == id_range]
        parts = split_alike([member.selection for member in alike], shares, seed, id_range)
        selections |= zip(alike, parts, strict=True)

    def part_of(whole: Recipe, number: int) -> Recipe:
        if source := whole.composed:
            parts = [part_of(part, number) for part in source.parts]
            return replace(whole, source=source.with_parts(parts, shares[number]))
        unsplit = whole.unsplit or whole.selection
        return replace(whole, selection=selections[whole][number], unsplit=unsplit)

    return [part_of(recipe, number) for number in range(len(shares))]


def _sorted_ids(row_ids: Any) -> Any:
    given = as_array(row_ids)
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray):
        given = [item if hasattr(item, "__index__") else None for item in given]
    ids = np.asarray(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"row_ids must be a list of whole numbers, not {repr(row_ids)[:60]}; for a mask, pass "
            "np.flatnonzero(mask)"
        )
    ids = np.sort(ids.astype(np.int64))
    if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
        raise ArgumentError(f"row_ids names row {repeated[0]} twice, but a subset is a set of rows")
    return ids

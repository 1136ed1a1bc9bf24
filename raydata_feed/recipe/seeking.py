"""Positions and marks that are computed, for feeds that know their lengths (`can_seek`)."""

from dataclasses import replace

import numpy as np

from raydata_feed.plan.ledger import Origin
from raydata_feed.plan.marks import ADDRESS, Mark, count_ahead, from_on, is_whole
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import position_of, window_starts

UNCHANGED = Origin()


def origin_of_part(origin: Origin, number: int) -> Origin:
    return origin.parts[number] if origin.parts else UNCHANGED


def with_seeds(recipe: Recipe, origin: Origin) -> Recipe:
    """Return the recipe with the seed of the shuffle that its run began with."""
    if not (recipe.shuffle and origin.seeds and origin.seeds.shuffle is not None):
        return recipe
    return replace(recipe, shuffle=replace(recipe.shuffle, seed=origin.seeds.shuffle))


def row_at(recipe: Recipe, at: Position) -> int:
    """Return how many of its epoch's rows come before the position."""
    assert recipe.num_rows is not None
    if recipe.source.chunks is None:
        return recipe.num_rows if at.window else at.place
    return int(window_starts(recipe, at.epoch)[at.window]) + at.place


def position_after(recipe: Recipe, epoch: int, rows: int) -> Position:
    """Return the position after that many rows of an epoch, in the form that reading gives it."""
    if rows == recipe.num_rows and recipe.source.chunks is None:
        return Position(epoch, window=1)
    return position_of(recipe, epoch, rows)


def passed_rows(recipe: Recipe, origin: Origin) -> Ints:
    """Return the rows that are passed over, counted from the start of the origin's pass."""
    assert recipe.num_rows is not None
    epochs, windows, rows = origin.used[is_whole(origin.used, ADDRESS), :ADDRESS].T
    for epoch in np.unique(epochs).tolist() if recipe.source.chunks is not None else ():
        rows[epochs == epoch] += window_starts(recipe, epoch)[windows[epochs == epoch]]
    return np.asarray(rows + (epochs - origin.at.epoch) * recipe.num_rows)


def row_after(recipe: Recipe, origin: Origin, count: int) -> int:
    """Return the row, counted through all passes, at which a feed stands after giving `count`."""
    if origin is UNCHANGED:
        return count
    assert recipe.num_rows is not None
    row = row_at(recipe, origin.at) + count
    if len(origin.used):
        passed = passed_rows(recipe, origin)
        row += int(np.searchsorted(passed - np.arange(len(passed)), row))
    return origin.at.epoch * recipe.num_rows + row


def given_since(mix: Mixed, origin: Origin, epoch: int, place: int) -> list[int]:
    """Return how many rows each feed gives between the mix's origin and that place."""
    since, first = origin.anchor
    counts = zip(mix.shares, mix.given(epoch, place), mix.given(since, first), strict=True)
    return [(epoch - since) * share + now - then for share, now, then in counts]


def mark_after(recipe: Recipe, origin: Origin, count: int, base: Mark) -> Mark:
    """Return the mark of a feed that has given `count` rows since its origin."""
    if not count:
        return base
    recipe = with_seeds(recipe, origin)
    assert recipe.num_rows is not None
    epoch, last = divmod(row_after(recipe, origin, count) - 1, recipe.num_rows)
    return mark_at(recipe, origin, position_after(recipe, epoch, last + 1), base)


def mark_at(recipe: Recipe, origin: Origin, at: Position, base: Mark) -> Mark:
    """Return the mark of a feed that has given its rows up to that position."""
    parts = list(base.parts)
    if isinstance(mix := recipe.source, Mixed):
        for number, count in enumerate(given_since(mix, origin, at.epoch, row_at(recipe, at))):
            own = origin_of_part(origin, number)
            mark = mark_after(mix.parts[number], own, count, parts[number])
            parts[number] = mark._replace(rows=own.rows + count)
    used = from_on(origin.used, at)
    return Mark(at, used, base.rows, False, base.is_mix, tuple(parts), count_ahead(used, at))

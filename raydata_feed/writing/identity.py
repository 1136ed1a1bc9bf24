"""Whether two jobs write the same rows, so that one may keep what the other has finished."""

import raydata_feed
from raydata_feed.columns.block import pickled
from raydata_feed.columns.column import checksums
from raydata_feed.engine.recipe import Recipe, digest
from raydata_feed.errors import PicklingError
from raydata_feed.plan.position import PLAN_VERSION
from raydata_feed.sources.generator import Generated
from raydata_feed.steps.fetch import Fetch


def identity_of(recipe: Recipe, version: str | int | None, settings: object) -> str | None:
    """None where it cannot be told. Nothing here can see into a function, so `version` must."""
    fetches = [step for step in recipe.steps if isinstance(step, Fetch)]
    has_code = isinstance(recipe.source, Generated) or any(step.code for step in recipe.steps)
    if version is None and (has_code or fetches):
        return None
    lists = [step.data.items for step in fetches if type(step.data.items) in (list, tuple)]
    try:
        items = [checksums(pickled(values, "an item")) for values in lists]
    except PicklingError:
        return None
    return digest(
        (
            (raydata_feed.__version__, PLAN_VERSION, settings),
            (recipe.source.content(), items, recipe.source.schema),
            (recipe.row_set(), recipe.unsplit and recipe.unsplit.identity(), recipe.shuffle),
            [step.settings() for step in recipe.steps],
        )
    )

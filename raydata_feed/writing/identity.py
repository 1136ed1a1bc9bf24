"""Whether two jobs write the same rows, so that one may keep what the other has finished."""

from dataclasses import astuple

from raydata_feed.columns.block import pickled
from raydata_feed.columns.column import checksums
from raydata_feed.engine.composed import Composed
from raydata_feed.engine.consulting import ConsultStep
from raydata_feed.engine.fingerprint import bound_values_of
from raydata_feed.engine.recipe import Recipe, digest
from raydata_feed.errors import PicklingError
from raydata_feed.plan.position import PLAN_VERSION
from raydata_feed.sources.generator import Generated
from raydata_feed.steps.fetch import Fetch
from raydata_feed.storage.listing import times_of_change
from raydata_feed.version import __version__


def identity_of(recipe: Recipe, version: str | int | None, settings: object) -> str | None:
    """None where it cannot be told. Nothing here can see into a function, so `version` must."""
    source, shuffle = recipe.source, recipe.shuffle and astuple(recipe.shuffle)
    models = [step.models for step in recipe.steps if isinstance(step, ConsultStep)]
    steps = [step.settings() for step in recipe.steps], list(bound_values_of(recipe)), models
    if isinstance(source, Composed):
        parts = [identity_of(part, version, settings) for part in source.parts]
        if None in parts or (version is None and any(step.code for step in recipe.steps)):
            return None
        return digest((parts, source.settings(), source.part_keys, steps))
    lists = [step.data.items for step in recipe.steps if isinstance(step, Fetch)]
    lists += [source.shards] if isinstance(source, Generated) else []
    if version is None and (lists or any(step.code for step in recipe.steps)):
        return None
    # As they are now, since the feed may be older than a change to its files.
    files = source.stored_files()
    times = times_of_change(files)
    if version is None and None in times:
        return None
    try:
        items = [checksums(pickled(each, "")) for each in lists if type(each) in (list, tuple)]
    except PicklingError:
        return None
    return digest(
        (
            (__version__, PLAN_VERSION, settings),
            (source.content(), source.schema, items, [file.path for file in files], times),
            (recipe.row_set(), recipe.unsplit and recipe.unsplit.identity(), shuffle),
            steps,
        )
    )

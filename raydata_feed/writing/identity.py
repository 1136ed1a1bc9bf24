"""The identity of a writing job, by which a job may keep the files of an interrupted equal one."""

from dataclasses import astuple

from raydata_feed.columns.block import pickled
from raydata_feed.columns.column import checksums
from raydata_feed.errors import PicklingError
from raydata_feed.plan.position import PLAN_VERSION
from raydata_feed.recipe.fingerprint import bound_values_of
from raydata_feed.recipe.recipe import Recipe, digest
from raydata_feed.storage.listing import times_of_change
from raydata_feed.version import __version__


def identity_of(recipe: Recipe, version: str | int | None, settings: object) -> str | None:
    """Return a digest of all that decides the written rows, or None if that cannot be known.

    Nothing here can see what a function does, so a feed with functions needs a `version`.
    """
    source, shuffle = recipe.source, recipe.shuffle and astuple(recipe.shuffle)
    models = [labels for step in recipe.steps if (labels := step.model_labels())]
    steps = [step.settings() for step in recipe.steps], list(bound_values_of(recipe)), models
    if composed := recipe.composed:
        parts = [identity_of(part, version, settings) for part in composed.parts]
        if None in parts or (version is None and any(step.code for step in recipe.steps)):
            return None
        return digest((parts, composed.settings(), composed.part_keys, steps))
    lists = [data for step in recipe.steps for data in step.held_data()] + source.held_data()
    if version is None and (lists or any(step.code for step in recipe.steps)):
        return None
    # The times are read afresh, since the files may have changed after the feed was built.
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
            (steps, recipe.sampling.settings()) if recipe.sampling else steps,
        )
    )

"""The values inside a feed's closures and objects, which the program may change between epochs."""

from raydata_feed.recipe.recipe import Recipe, digest
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.steps.chain import cached_count
from raydata_feed.usercode.bound_values import bound_values


def live_values(recipe: Recipe) -> str:
    """Return a digest of the plain values that the feed's code would read if it ran now.

    Code before a `cache()` is left out, since later epochs do not run it.
    """
    values: list[object] = []
    for member in recipe.family():
        cached = cached_count(member.steps)
        steps = [*member.steps[cached:], *filter(None, [member.weigher])]
        codes = [None if cached else member.source.code, *(step.code for step in steps)]
        values += [bound_values(code.fn) for code in codes if code]
        values += [sample_of_data_set(data) for step in steps for data in step.held_data()]
    return digest(values)

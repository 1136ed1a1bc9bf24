"""The values inside a feed's closures and objects, which the program may change between epochs."""

from typing import NamedTuple

from raydata_feed.recipe.recipe import Recipe, digest
from raydata_feed.sources.protocol import Source
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.steps.chain import cached_count
from raydata_feed.steps.protocol import Step
from raydata_feed.usercode.bound_values import bound_values


class LiveValues(NamedTuple):
    """Digests of the plain values that a feed's code would read if it ran now."""

    cached: str
    """This covers the code before a `cache()`, which runs only until the cache is full."""
    uncached: str

    @classmethod
    def of(cls, recipe: Recipe) -> "LiveValues":
        cached: list[object] = []
        uncached: list[object] = []
        for member in recipe.family():
            count, weigher = cached_count(member.steps), filter(None, [member.weigher])
            (cached if count else uncached).append(_values_of(member.source))
            cached += map(_values_of, member.steps[:count])
            uncached += map(_values_of, (*member.steps[count:], *weigher))
        return cls(digest(cached), digest(uncached))


def _values_of(holder: Source | Step) -> object:
    held = [sample_of_data_set(data) for data in holder.held_data() if data is not None]
    return holder.code and bound_values(holder.code.fn), held

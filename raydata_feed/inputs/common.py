"""What the functions of several sources share."""

from collections.abc import Iterable

from raydata_feed.feed import Feed
from raydata_feed.primitives.arguments import field_names
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.protocol import Source
from raydata_feed.storage.changes import watch


def watched_feed(source: Source) -> Feed:
    """Return a feed that fails if one of the source's files changes from now on."""
    watch(source.files)
    return Feed(Recipe(source))


def optional_names(argument: str, names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else field_names(argument, names)

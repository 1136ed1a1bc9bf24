"""The forms that a feed may have had when a state of version 1 was saved, with the same order."""

import copy
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Any

from raydata_feed.recipe.recipe import Recipe

_MOST_FORMS, _MOST_SENT = 4096, 64


@dataclass(frozen=True)
class FormerSettings:
    """The fingerprint's entries for each former form of a feed. They are made only on demand."""

    recipe: Recipe
    settings_of: Callable[[Recipe], dict[str, str]]

    def __iter__(self) -> Iterator[dict[str, str]]:
        return map(self.settings_of, islice(_forms(self.recipe), _MOST_FORMS))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the likeliest as a list, since a service's client must not be sent the recipe."""
        return list, (list(islice(self, _MOST_SENT)),)


def with_former_chunks(recipe: Recipe) -> Recipe:
    """Return the recipe with the chunks of state version 1, which is itself if they are alike."""
    if (composed := recipe.composed) is None:
        source = recipe.source.with_former_chunks()
        return recipe if source is recipe.source else replace(recipe, source=source)
    parts = tuple(map(with_former_chunks, composed.parts))
    if all(map(operator.is_, parts, composed.parts)):
        return recipe
    composed = copy.copy(composed)
    composed.parts = parts
    return replace(recipe, source=composed)


def _forms(recipe: Recipe) -> Iterator[Recipe]:
    """Yield the recipe with former sources: in all of its parts at once, and in each part alone."""
    if (composed := recipe.composed) is None:
        yield from (replace(recipe, source=source) for source in recipe.source.former_sources())
        return
    for formers in zip_longest(*map(_forms, composed.parts)):
        changed = {number: part for number, part in enumerate(formers) if part is not None}
        alone = [{number: part} for number, part in changed.items()] if len(changed) > 1 else []
        for chosen in [changed, *alone]:
            source = copy.copy(composed)
            source.parts = tuple(chosen.get(n, part) for n, part in enumerate(composed.parts))
            yield replace(recipe, source=source)

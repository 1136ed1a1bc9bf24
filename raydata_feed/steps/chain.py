"""Facts about a feed's list of steps that depend on the order of the steps."""

from collections.abc import Sequence
from itertools import accumulate

from raydata_feed.steps.cache import Cache
from raydata_feed.steps.protocol import Step

SOURCE = -1
"""This is the code index of the source's own code, which runs before the first step."""


def with_code_indices(steps: Sequence[Step]) -> list[tuple[int, Step]]:
    """Return each step with its code index, which keys its random draws.

    Only steps that run user code count, so that adding a `select` or `cache` changes no draw.
    """
    indices = accumulate((step.runs_code for step in steps), initial=0)
    return list(zip(indices, steps, strict=False))


def cached_count(steps: Sequence[Step]) -> int:
    """Return how many steps there are up to and including the last `cache()`."""
    return max((number + 1 for number, step in enumerate(steps) if step.caches), default=0)


def forbidden_draws(source: object | None, steps: Sequence[Step]) -> dict[int, str]:
    """Return the error for each code index that must not draw from a global generator.

    Code must not draw if the next `cache()` would keep its draws and was not asked to. `source`
    is the feed's source if that has code of its own.
    """
    errors: dict[int, str] = {}
    uncached: dict[int, object] = {} if source is None else {SOURCE: source}
    for index, step in with_code_indices(steps):
        if isinstance(step, Cache):
            for earlier, code in () if step.freeze_draws else uncached.items():
                errors[earlier] = step.refusal(f"{code}, which draws from a global generator,")
            uncached = {}
        elif step.runs_code:
            uncached[index] = step
    return errors

"""The step behind `Feed.cache`."""

from dataclasses import dataclass

from raydata_feed.steps.protocol import Step


@dataclass(frozen=True, kw_only=True, eq=False)
class Cache(Step):
    """A marker: the steps before it run during loading, and the scheduler keeps their blocks."""

    freeze_draws: bool = False
    """Whether those steps may draw at random. It changes no batch, so saved state lacks it."""

    mode = "marker"
    caches = True

    def __str__(self) -> str:
        return "cache()"

    @staticmethod
    def refusal(code: object) -> str:
        """Return the error message for a `cache()` that follows code which draws at random."""
        return (
            f"cache() after {code} would repeat one epoch's draws for ever; put cache() before "
            "what draws, or write cache(freeze_draws=True) to keep those draws"
        )

"""The step behind `Feed.cache`."""

from dataclasses import dataclass

from raydata_feed.steps.protocol import Step


@dataclass(frozen=True, kw_only=True, eq=False)
class Cache(Step):
    """The steps before this marker run as part of loading, and the scheduler keeps the blocks."""

    freeze_draws: bool = False
    """Whether those steps may draw at random. It changes no batch, so saved state lacks it."""

    mode = "marker"
    caches = True

    def __str__(self) -> str:
        return "cache()"

    @staticmethod
    def refusal(code: object) -> str:
        return (
            f"cache() after {code} would repeat one epoch's draws for ever; put cache() before "
            "what draws, or write cache(freeze_draws=True) to keep those draws"
        )

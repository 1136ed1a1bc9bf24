"""`cache`."""

from raydata_feed.steps.protocol import Step


class Cache(Step):
    """A mark: the steps before it run as part of loading, and the scheduler keeps the blocks."""

    def __str__(self) -> str:
        return "cache()"

"""The step behind `Feed.filter`."""

from typing import Any

from raydata_feed.steps.protocol import RowCall, RowStep


class Filter(RowStep):
    filters = True

    def bind(self, fn: Any) -> RowCall:
        return lambda sample, row_id, key: sample if fn(sample) else None

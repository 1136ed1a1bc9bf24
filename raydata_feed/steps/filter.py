"""`filter`."""

from typing import Any

from raydata_feed.steps.protocol import RowCall, RowStep


class Filter(RowStep):
    @property
    def drops_rows(self) -> bool:
        return True

    def bind(self, fn: Any) -> RowCall:
        return lambda sample, row_id, key: sample if fn(sample) else None

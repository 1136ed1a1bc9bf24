"""Where a consumer stands."""

from typing import NamedTuple

PLAN_VERSION = 1
"""Changes whenever the same feed would be cut or ordered otherwise. Saved state records it."""


class Position(NamedTuple):
    """The next batch is `step` of `epoch`, and starts at or after `place` in `window`'s order.

    Places count the window's rows before any filter, so a position says where to read again
    without knowing how many rows were dropped.
    """

    epoch: int = 0
    step: int = 0
    window: int = 0
    place: int = 0

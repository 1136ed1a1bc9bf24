"""How a consumer goes on after a finished block has been lost."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from raydata_feed.errors import ReaderError

T = TypeVar("T")

MOST_LOSSES = 3
"""A consumer reads again after this many losses in a row, and gives up at the next."""


class BlockLostError(ReaderError):
    """A finished block went down with its node. Reading again from the position makes it anew."""


class LeaseExpiredError(BlockLostError):
    """A service has heard nothing from a consumer for a whole lease, and has let its blocks go."""


def retrying_lost_blocks(
    attempt: Callable[[], Iterable[T]], recover: Callable[[int], None]
) -> Iterator[T]:
    """Yield the items of `attempt`, and call it again each time that a block is lost.

    `attempt` must go on after the last item that was taken. Before each new attempt, `recover`
    gets the number of losses since that item.
    """
    losses = 0
    while True:
        try:
            for item in attempt():
                losses = 0
                yield item
            return
        except BlockLostError:
            if (losses := losses + 1) > MOST_LOSSES:
                raise
            recover(losses)

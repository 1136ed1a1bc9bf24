"""Retries of storage operations that fail for a transient reason."""

import errno
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from raydata_feed.errors import FeedError
from raydata_feed.primitives.timing import Meter, meter

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
"""These are the seconds before each retry. A store's own client has tried a few times by then."""

_ERRNOS = {errno.EAGAIN, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
# pyarrow gives the failures of object stores no class and no errno, only their client's text.
_WORDS = re.compile(
    r"AWS Error (NETWORK_CONNECTION|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING"
    r"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status (408|429|5\d\d)\))"
    r"|cloud::Status\((UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED)"
)


def retrying(action: Callable[[], T], counted_by: Meter | None = None) -> T:
    """Return the result of `action`, and retry it after each transient failure, up to a limit."""
    for pause in PAUSES:
        try:
            return action()
        except OSError as error:
            if isinstance(error, FeedError) or not may_pass(error):
                raise
        (counted_by or meter()).spent.counts["storage_retries"] += 1
        # Jitter keeps the readers from all retrying at once. It must not use the user's generator.
        time.sleep(pause * random.SystemRandom().uniform(0.75, 1.25))
    return action()


def may_pass(error: BaseException | None) -> bool:
    """Tell whether the error is a transient failure of storage or of the network."""
    if not isinstance(error, OSError):
        return False
    if isinstance(error, ConnectionError | TimeoutError) or error.errno in _ERRNOS:
        return True
    return bool(_WORDS.search(str(error)))

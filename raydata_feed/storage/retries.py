"""Retries of storage operations that fail for a transient reason."""

import errno
import math
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from raydata_feed.errors import FeedError
from raydata_feed.primitives.timing import Meter, meter
from raydata_feed.storage.silence import SilentServer

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
"""These are the seconds before each retry. A store's own client has tried a few times by then."""
PATIENCE = 50.0
"""No second or later retry starts after this many seconds, since some clients take long to fail."""

_ERRNOS = {errno.EAGAIN, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
_STATUS = r"(408|429|5\d\d)"
# pyarrow gives the failures of object stores no class and no errno, only their client's text.
_WORDS = re.compile(
    r"AWS Error (NETWORK_CONNECTION|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING"
    rf"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status {_STATUS}\))"
    r"|cloud::Status\((UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED)"
    # Azure's failure has no code and no status if no reply came. A lease is held for seconds, by a
    # process that is deleting the blob.
    rf"|Azure Error: (\[\w*\] {_STATUS}\b|\[\] \D|\[Lease(AlreadyPresent|IdMissing)\])"
)
_HTTP_CLIENTS = ("aiohttp", "httpx", "requests", "huggingface_hub")
_BROKEN_CONNECTIONS = {
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ChunkedEncodingError",
    "ConnectionError",
    "Timeout",
}


def retrying(action: Callable[[], T], counted_by: Meter | None = None, is_long: bool = False) -> T:
    """Return the result of `action`, and retry it after each transient failure, up to a limit.

    An action that `is_long`, such as an upload, gets all its retries however long they take.
    """
    deadline = math.inf if is_long else time.monotonic() + PATIENCE
    for number, pause in enumerate(PAUSES):
        try:
            return _with_os_errors(action)
        except OSError as error:
            is_late = number and time.monotonic() + pause > deadline
            if isinstance(error, FeedError | SilentServer) or not may_pass(error) or is_late:
                raise
        (counted_by or meter()).spent.counts["storage_retries"] += 1
        # Jitter keeps the readers from all retrying at once. It must not use the user's generator.
        time.sleep(pause * random.SystemRandom().uniform(0.75, 1.25))
    return _with_os_errors(action)


def may_pass(error: BaseException | None) -> bool:
    """Tell whether the error is a transient failure of storage or of the network."""
    if not isinstance(error, OSError):
        return False
    if isinstance(error, ConnectionError | TimeoutError) or error.errno in _ERRNOS:
        return True
    return bool(_WORDS.search(str(error)))


def _with_os_errors(action: Callable[[], T]) -> T:
    """Run the action, and turn a failure of the HTTP client under fsspec into an `OSError`."""
    try:
        return action()
    except Exception as error:
        classes = {
            c.__name__ for c in type(error).__mro__ if c.__module__.startswith(_HTTP_CLIENTS)
        }
        if not classes:
            raise
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
        is_transient = classes & _BROKEN_CONNECTIONS or re.fullmatch(_STATUS, str(status))
        raise (ConnectionError if is_transient else OSError)(str(error) or repr(error)) from error

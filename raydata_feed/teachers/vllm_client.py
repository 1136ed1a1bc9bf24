"""Requests to a vLLM server, with a bound on how many are in flight, retries and a deadline."""

import os
import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import urllib3
from urllib3.exceptions import HTTPError, SSLError

from raydata_feed.errors import FeedTimeoutError, TeacherError
from raydata_feed.primitives.waiting import TICK_SECONDS, Promise, in_thread
from raydata_feed.storage.credentials import without_credentials
from raydata_feed.teachers.vllm_access import KEY_VARIABLE, Credentials

T = TypeVar("T")

_TRANSIENT = {408, 429, 500, 502, 503, 504}
_CONNECT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_jitter = random.SystemRandom()  # The global generator belongs to the user's code.


class RefusalError(TeacherError):
    """The server has answered that a request is invalid, so repeating it is of no use."""


@dataclass
class Call:
    """The deadline that the requests of one call share."""

    deadline: float
    ended: Promise = field(default_factory=Promise)
    """Once it is set, nobody waits for the requests, so they are not repeated."""

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.ended.done else max(self.deadline - time.monotonic(), 0.0)

    def pause(self, seconds: float) -> None:
        self.ended.wait(seconds)


class Client:
    """It has at most `connections` requests in flight, counting those of calls that have failed."""

    def __init__(
        self, url: str, credentials: Credentials, connections: int, retries: int, timeout: float
    ) -> None:
        self._url, self._credentials = url, credentials
        self._connections, self._retries, self._timeout = connections, retries, timeout
        self._pid, self._pool = os.getpid(), self._new_pool()

    def __str__(self) -> str:
        return f"the server at {self._url.removesuffix('/v1/completions')}"

    def new_call(self) -> Call:
        if self._pid != os.getpid():  # After a fork, two processes would read one socket's replies.
            self._pid, self._pool = os.getpid(), self._new_pool()
        return Call(time.monotonic() + self._timeout)

    def together(self, call: Call, works: Sequence[tuple[str, Callable[[], T]]]) -> list[T]:
        """Run each function on a thread of its own. With each comes the name of its row.

        The deadline is kept here too, since nothing bounds the look-up of a host's name, or a
        server that sends its headers byte by byte.
        """
        promises = [(row, in_thread(work)) for row, work in works]
        results = []
        for row, promise in promises:
            while not promise.wait(min(call.seconds_left + 0.1, TICK_SECONDS)):
                if not call.seconds_left:
                    raise self._too_late(row)
            results.append(promise.result())
        return results

    def post(self, request: dict[str, Any], most_bytes: int, row: str, call: Call) -> bytes:
        """Return the body of the reply. The request is repeated after faults that may pass."""
        body, failure = msgspec.json.encode(request), ""
        for attempt in range(self._retries + 1):
            if not call.seconds_left:
                raise self._too_late(row, failure)
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16), _LONGEST_PAUSE_SECONDS)
            pause *= _jitter.uniform(0.5, 1)
            try:
                response, reply = self._exchange(body, most_bytes, call)
            except (HTTPError, OSError) as error:
                if not call.seconds_left:
                    break
                failure = self._shown(str(error.__cause__ or error))
                if isinstance(error, SSLError) and "CERTIFICATE" in failure:
                    break
            else:
                if (status := _status_of(response, reply)) == 200 and len(reply) <= most_bytes:
                    return reply
                if status not in _TRANSIENT:
                    raise self._error_for(response, reply, row)
                failure = f"HTTP {status}: {self._message_in(reply)}"
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, float(asked))
            if attempt == self._retries or pause >= call.seconds_left:
                break
            call.pause(pause)
        # These are raised out here so that the library's error, which may quote the server, is not
        # kept as their context.
        if not call.seconds_left:
            raise self._too_late(row, failure)
        raise TeacherError(
            f"{self} did not score {row} in {attempt + 1} attempt(s); the last failed with "
            f"{failure}. Check that it is running, or raise retries= and timeout= to wait for it"
        )

    def _new_pool(self) -> urllib3.PoolManager:
        return urllib3.PoolManager(maxsize=self._connections, block=True, retries=False)

    def _exchange(
        self, body: bytes, most_bytes: int, call: Call
    ) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        """Send a request once. Reading stops as soon as the reply has more than `most_bytes`."""
        headers = {"Content-Type": "application/json"}
        if header := self._credentials.header:
            headers["Authorization"] = header
        # A socket takes neither 0 nor infinity.
        seconds = min(max(call.seconds_left, 1e-3), 1e6)
        response = self._pool.request(
            "POST",
            self._url,
            body=body,
            headers=headers,
            redirect=False,
            preload_content=False,
            timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
            pool_timeout=seconds,
        )
        parts, size = [], 0
        try:
            while size <= most_bytes and (part := response.read1(2**20)):
                if not call.seconds_left:
                    raise TimeoutError
                parts.append(part)
                size += len(part)
        finally:
            response.close()  # A connection whose reply was read whole is back in the pool by now.
            response.release_conn()
        return response, b"".join(parts)

    def _error_for(self, response: urllib3.BaseHTTPResponse, reply: bytes, row: str) -> Exception:
        if (status := _status_of(response, reply)) == 200:
            return TeacherError(f"{self} answered {row} with far more bytes than were asked for")
        if 300 <= status < 400:
            return TeacherError(
                f"{self} redirects {row} to {self._shown(response.headers.get('Location', ''))!r}. "
                "No redirect is followed, so pass that address as url if you trust it"
            )
        text = f"{self} refused {row} with HTTP {status}: {self._message_in(reply)}"
        if status in (401, 403) and self._credentials.header:
            return TeacherError(f"{text}. It does not accept the key or password that was sent")
        if status in (401, 403):
            return TeacherError(
                f"{text}. No key was sent: pass api_key=, or set {KEY_VARIABLE}. A pickled copy of "
                "a teacher holds no key, so its process needs that variable"
            )
        if status == 404:
            return TeacherError(f"{text}. Its route /v1/models lists the names that it serves")
        return (RefusalError if status in (400, 422) else TeacherError)(text)

    def _too_late(self, row: str, failure: str = "") -> FeedTimeoutError:
        earlier = f", after an attempt had failed with {failure}" if failure else ""
        return FeedTimeoutError(
            f"{self} did not score {row} within timeout={self._timeout:g} seconds{earlier}; raise "
            "that, or lower batch_size or replicas if the server is overloaded"
        )

    def _message_in(self, reply: bytes) -> str:
        """Return an error's message, which vLLM has under "error", or at the top when older."""
        try:
            found = msgspec.json.decode(reply)
        except (msgspec.DecodeError, ValueError, RecursionError):
            found = reply.decode(errors="replace")
        for name in ("error", "message"):
            found = found.get(name, found) if isinstance(found, dict) else found
        return self._shown(str(found))

    def _shown(self, text: str) -> str:
        text = " ".join(self._credentials.removed_from(text).split(maxsplit=400)[:400])
        return without_credentials(text[:4000])[:400].rstrip(".")


def _status_of(response: urllib3.BaseHTTPResponse, reply: bytes) -> int:
    """Return a reply's status. Some versions of vLLM send errors with 200, and the code inside."""
    if response.status != 200 or not reply.startswith(b'{"error"'):
        return response.status
    return int(code[1]) if (code := re.search(rb'"code": ?([45]\d\d)\b', reply)) else 500

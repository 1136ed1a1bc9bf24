"""The requests that wait at a teacher's router, and the order in which replicas get their calls."""

import asyncio
import bisect
import itertools
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.usercode.pickling import CarriedError

_ASSIGNMENT_SECONDS = 0.5
"""A round trip to a replica takes a few milliseconds, so quick calls are assigned together."""
_BRIEF_SECONDS = 0.25
"""After a shorter assignment than this, a wait for the next one is a noticeable loss."""


@dataclass(eq=False)
class QueuedRequest:
    """One student's request, which consists of `calls` calls of the model."""

    student: str
    requests: Any
    """This is a `RequestSet` or a reference to one. The request is its entry under `key`."""
    key: str
    calls: int
    assigned: int = 0
    answered: int = 0
    seconds: float = 0.0
    deaths: int = 0
    blocks: dict[int, Any] = field(default_factory=dict)
    """It holds a reference to each block of the response, by the number of its first call."""
    ended: asyncio.Future[CarriedError | None] = field(default_factory=asyncio.Future)

    def end(self, error: CarriedError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


@dataclass(eq=False)
class Assignment:
    """The calls `first` to `stop` of a request, which one replica runs in a row.

    Timing decides how calls are grouped into assignments, but never which rows a call has.
    """

    request: QueuedRequest
    first: int
    stop: int
    deaths: int = 0
    number: int = field(default_factory=itertools.count().__next__)


class RequestQueue:
    """Students take turns, and each student's requests are assigned in the order of arrival."""

    def __init__(self) -> None:
        self._students: dict[str, list[QueuedRequest]] = {}
        self._retries: list[Assignment] = []
        self._call_seconds = _ASSIGNMENT_SECONDS

    def add(self, request: QueuedRequest) -> None:
        self._students.setdefault(request.student, []).append(request)

    def remove(self, request: QueuedRequest) -> None:
        self._students[request.student].remove(request)
        if not self._students[request.student]:
            del self._students[request.student]

    def fail(self, error: CarriedError, student: str | None = None, key: str | None = None) -> None:
        """End all requests with the error, or only those of that student and with that key."""
        for name, requests in self._students.items():
            for request in requests if student in (None, name) else ():
                if key in (None, request.key):
                    request.end(error)

    def assign(self, replicas: int) -> Assignment | None:
        """Return the next work for one of that many replicas, or None if there is none."""
        while self._retries:
            if not (assignment := self._retries.pop(0)).request.ended.done():
                return assignment
        for student, requests in self._students.items():
            for request in requests:
                if request.assigned < request.calls and not request.ended.done():
                    self._students[student] = self._students.pop(student)
                    even_share = -(-request.calls // replicas)
                    size = max(min(int(_ASSIGNMENT_SECONDS / self._call_seconds), even_share), 1)
                    first = request.assigned
                    request.assigned = min(first + size, request.calls)
                    return Assignment(request, first, request.assigned)
        return None

    def assign_after(self, running: Assignment) -> Assignment | None:
        """Return the work to send a lone replica while it runs that, if that should end soon.

        An assignment that has seen a death runs alone, so that another death is surely its own.
        """
        is_brief = (running.stop - running.first) * self._call_seconds < _BRIEF_SECONDS
        has_deaths = any(each.deaths for each in (running, *self._retries))
        return self.assign(1) if is_brief and not has_deaths else None

    def retry(self, assignment: Assignment) -> None:
        """Have the assignment run again, ahead of all that was assigned after it."""
        bisect.insort(self._retries, assignment, key=lambda each: each.number)

    def record(self, assignment: Assignment, block: Any, seconds: float) -> None:
        """Store an assignment's result, and end its request if that was the last."""
        request, calls = assignment.request, assignment.stop - assignment.first
        self._call_seconds = max(seconds / calls, 1e-6)
        request.blocks[assignment.first] = block
        request.answered += calls
        request.seconds += seconds
        if request.answered == request.calls:
            request.end()

"""The questions that wait at a teacher's desk, and the order in which their calls are dealt."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.usercode.pickling import CarriedError

_PIECE_SECONDS = 0.5
"""Ray takes a few milliseconds to turn a replica round, so quick calls are dealt together."""


@dataclass(eq=False)
class QueuedRequest:
    student: str
    requests: Any
    key: str
    calls: int
    dealt: int = 0
    answered: int = 0
    seconds: float = 0.0
    deaths: int = 0
    answers: dict[int, Any] = field(default_factory=dict)
    """By their first call."""
    ended: asyncio.Future[CarriedError | None] = field(default_factory=asyncio.Future)

    def end(self, error: CarriedError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


@dataclass(eq=False)
class Assignment:
    """Some calls of an order. Which they are follows timing, and changes no call."""

    order: QueuedRequest
    first: int
    stop: int
    deaths: int = 0


class RequestQueue:
    """Students take turns, and each one's orders are dealt as they came."""

    def __init__(self) -> None:
        self._students: dict[str, list[QueuedRequest]] = {}
        self._returned: deque[Assignment] = deque()
        self._call_seconds = _PIECE_SECONDS

    def add(self, order: QueuedRequest) -> None:
        self._students.setdefault(order.student, []).append(order)

    def remove(self, order: QueuedRequest) -> None:
        self._students[order.student].remove(order)
        if not self._students[order.student]:
            del self._students[order.student]

    def end(self, error: CarriedError, student: str | None = None) -> None:
        """All orders, or one student's."""
        for name, orders in self._students.items():
            for order in orders if student in (None, name) else ():
                order.end(error)

    def deal(self, replicas: int) -> Assignment | None:
        while self._returned:
            if not (piece := self._returned.popleft()).order.ended.done():
                return piece
        for student, orders in self._students.items():
            for order in orders:
                if order.dealt < order.calls and not order.ended.done():
                    self._students[student] = self._students.pop(student)
                    size = min(
                        int(_PIECE_SECONDS / self._call_seconds), -(-order.calls // replicas)
                    )
                    first, order.dealt = order.dealt, min(order.dealt + max(size, 1), order.calls)
                    return Assignment(order, first, order.dealt)
        return None

    def put_back(self, piece: Assignment) -> None:
        self._returned.append(piece)

    def record(self, piece: Assignment, answer: Any, seconds: float) -> None:
        order, calls = piece.order, piece.stop - piece.first
        self._call_seconds = max(seconds / calls, 1e-6)
        order.answers[piece.first] = answer
        order.answered, order.seconds = order.answered + calls, order.seconds + seconds
        if order.answered == order.calls:
            order.end()

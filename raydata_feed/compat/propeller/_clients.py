"""Clients that threads may share, and that can be used again after any failure."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

import raydata_feed as rf
from raydata_feed.compat.propeller._slots import only_arrays
from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.arguments import seconds, whole_number
from raydata_feed.wire.client import Client, tcp_address


class InferenceBaseClient:
    """`client(*arrays)` is one request, and returns a list of arrays within `timeout` seconds."""

    def __init__(self, address: str, timeout: float = 60.0) -> None:
        self.address, self.timeout = tcp_address(address), seconds("timeout", timeout)
        self._idle: deque[Client] = deque()

    def __call__(self, *args: Any) -> list[Any]:
        return [array.copy() for array in self._request(only_arrays(args))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _request(self, arrays: Sequence[Any]) -> list[Any]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = Client(self.address, self.timeout)
        try:
            return client(arrays)
        finally:
            self._idle.append(client)


class InferenceClient(InferenceBaseClient):
    """Cuts a call into requests of `batch_size` rows, `num_coroutine` at once, and joins them."""

    def __init__(
        self, address: str, batch_size: int = 128, num_coroutine: int = 10, timeout: float = 10.0
    ) -> None:
        super().__init__(address, timeout)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.num_coroutine = whole_number("num_coroutine", num_coroutine, 1)

    def __call__(self, *args: Any) -> list[Any]:
        arrays = only_arrays(args)
        failures: list[tuple[str, Exception]] = []
        if len({array.shape[:1] for array in arrays}) != 1 or not arrays[0].ndim:
            shapes = [array.shape for array in arrays]
            raise rf.ArgumentError(f"the inputs need one first axis, but have the shapes {shapes}")

        def ask(start: int) -> list[Any]:
            """Against a dead server, trying the other slices too would take a timeout each."""
            stop = min(start + self.batch_size, len(arrays[0]))
            try:
                return [] if failures else self._request([array[start:stop] for array in arrays])
            except (rf.TeacherError, FeedTimeoutError) as error:
                failures.append((f"rows {start} to {stop}", error))
                return []

        # No rows are still a request, whose reply tells the types and shapes of the outputs.
        starts = range(0, len(arrays[0]) or 1, self.batch_size)
        with ThreadPoolExecutor(self.num_coroutine, "raydata_feed client") as threads:
            replies = list(threads.map(ask, starts))
        for rows, error in failures:
            raise rf.TeacherError(f"the request for {rows} failed: {error}") from error
        try:
            return [np.concatenate(parts) for parts in zip(*replies, strict=True)]
        except ValueError as error:
            raise rf.TeacherError(f"the replies cannot be joined on axis 0: {error}") from None

"""Steps that have part of their work done by other actors, as `distill` has by its teachers.

Such a step prepares requests for its backends, and later merges their responses into the rows. In a
`Transform` task on readers the two halves run separately, so that no reader waits. Anywhere else,
`RemoteOperation.apply` waits in between.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array, Schema
from raydata_feed.primitives.timing import meter
from raydata_feed.steps.protocol import Step
from raydata_feed.worker.context import Context, RemoteProbe
from raydata_feed.worker.operations import StepOperation
from raydata_feed.worker.placed_rows import Rows

PendingResponse = Callable[[], list[Block]]
"""It waits for the response to a request. The blocks, joined, have a row for each row sent."""


@dataclass(frozen=True, eq=False)
class Request:
    """Rows for one backend."""

    rows: Block
    calls: Array
    """These offsets divide the rows into calls. Any replica may answer each call by itself."""
    key: int = 0
    """Together with a call's first row id, it seeds the global generators."""
    schema: Schema | None = None
    """This is the schema of the response, where it is known."""
    arrays: tuple[str, ...] | None = None
    """If the rows are segments of packed rows, this names the sequences that were arrays there."""
    is_from_slots: bool = False
    """Whether the rows came from a client, which may have padded them with zeros."""
    draw_numbers: Array | None = None
    """If siblings share ids, these take the ids' part in seeding."""

    def part(self, first: int, stop: int) -> "Request":
        """Return the request of calls `first` to `stop`."""
        calls = self.calls[first : stop + 1]
        rows = self.rows.cut(int(calls[0]), int(calls[-1]))
        numbers = None if self.draw_numbers is None else self.draw_numbers[calls[0] : calls[-1]]
        return replace(self, rows=rows, calls=calls - calls[0], draw_numbers=numbers)


@dataclass(frozen=True, eq=False)
class RequestSet:
    """All requests that one block needs."""

    requests: dict[str, Request]
    """They are stored by the key of the backend to ask."""
    notes: object = None
    """The step gets these back when it merges the responses."""


class Responder(Protocol):
    def ask(self, request: Request) -> PendingResponse:
        """Send the request, and return a function that waits for the response."""


class RemoteBackend(Responder, Protocol):
    """What answers a remote step's requests. Its own `ask` serves a process that has no readers."""

    key: str

    @property
    def label(self) -> str:
        """The name of its stage in `stats()`."""

    def acquire(self, warm: bool) -> tuple[Any, Callable[[], None]]:
        """Return a handle of it on Ray, and a function that releases the handle.

        With `warm`, it gets ready now and not at the first request.
        """


class RemoteStep(Step):
    mode = "remote"
    rewrites = True

    @property
    def backends(self) -> Sequence[RemoteBackend]:
        raise NotImplementedError

    @property
    def caches_responses(self) -> bool:
        """Whether it stores responses, and so may never need its backends."""
        raise NotImplementedError

    def prepare_requests(
        self, given: Rows, spans: Array, key: int, known: object, context: Context
    ) -> RequestSet:
        """Return the requests for a block, in which rows with equal `spans` may share a call.

        `known` is that of the step's `RemoteProbe`, or None during the probe.
        """
        raise NotImplementedError

    def merge_responses(
        self,
        block: Block,
        request_set: RequestSet,
        responses: Mapping[str, PendingResponse],
        context: Context,
    ) -> tuple[Block, RemoteProbe]:
        """Return the same rows with their new fields, and what they show of all other rows."""
        raise NotImplementedError


@dataclass(frozen=True)
class RemoteOperation(StepOperation):
    """The operation that runs a remote step."""

    step: RemoteStep
    code_index: int
    schema_key: int

    def apply(self, rows: Rows, context: Context) -> Rows:
        return rows.replaced(self.round_trip(rows, context)[0])

    def round_trip(self, rows: Rows, context: Context) -> tuple[Block, RemoteProbe]:
        """Run both halves, and wait for the backends in between."""
        request_set, handles = self.prepare_requests(rows, context), context.cache.responders
        responses = {
            backend.key: _sent(handles.get(backend.key, backend), request, backend.label)
            for backend in self.step.backends
            if (request := request_set.requests.get(backend.key))
        }
        return self.merge_responses(rows.block, request_set, responses, context)

    def prepare_requests(self, rows: Rows, context: Context) -> RequestSet:
        probed = context.probe.remote.get(self.schema_key)
        spans = rows.places // context.span if context.span else np.zeros_like(rows.places)
        key, known = context.key(self.code_index), probed.known if probed else None
        with meter().timed(self.step.label):
            return self.step.prepare_requests(rows, spans, key, known, context)

    def merge_responses(
        self,
        block: Block,
        request_set: RequestSet,
        responses: Mapping[str, PendingResponse],
        context: Context,
    ) -> tuple[Block, RemoteProbe]:
        with meter().timed(self.step.label):
            return self.step.merge_responses(block, request_set, responses, context)


def _sent(responder: Responder, request: Request, label: str) -> PendingResponse:
    def wait() -> list[Block]:
        with meter().timed(label):
            return response()

    with meter().timed(label):
        response = responder.ask(request)
    return wait

"""The replica actor: a shell around a teacher's model."""

import os
import time
from collections.abc import Callable
from typing import Any, Protocol

import ray

from raydata_feed.columns.block import Block
from raydata_feed.runtime.readers.reader import keep_freed_memory
from raydata_feed.shipping import Shipment
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.remote_step import Request, RequestSet


class Model(Protocol):
    def load(self) -> None: ...

    def answer(self, request: Request, after_call: Callable[[], None]) -> Block: ...


class Replica:
    _model: Model

    def __init__(self, router: Any, number: int, heartbeat_seconds: float) -> None:
        """Between calls, it sends the router a heartbeat, at most every `heartbeat_seconds`."""
        self._router, self._number = router, number
        self._heartbeat_seconds, self._last_heartbeat = heartbeat_seconds, 0.0
        keep_freed_memory()
        if not ray.get_gpu_ids():
            # Ray leaves all of the node's GPUs visible to an actor that holds none.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")

    def ping(self) -> None:
        """Return at once, which shows that the actor is alive."""

    def load(self, shipment: Shipment) -> CarriedError | None:
        try:
            self._model = shipment.unpack()
            self._model.load()
        except BaseException as error:
            return CarriedError.of(error, "replica")
        return None

    @ray.method(num_returns=2)
    def answer(
        self, requests: RequestSet, key: str, first: int, stop: int
    ) -> tuple[Block | None, float | CarriedError]:
        """Run some calls of the request under `key`. Return their block, and their duration."""
        began = self._last_heartbeat = time.monotonic()
        try:
            block = self._model.answer(requests.requests[key].part(first, stop), self._heartbeat)
        except BaseException as error:
            return None, CarriedError.of(error, "replica")
        return block, time.monotonic() - began

    def _heartbeat(self) -> None:
        if (now := time.monotonic()) > self._last_heartbeat + self._heartbeat_seconds:
            self._last_heartbeat = now
            self._router.heartbeat.remote(self._number)

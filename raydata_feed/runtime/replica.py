"""The replica actor: a shell around a teacher's model."""

import os
import time
from collections.abc import Callable
from typing import Any, Protocol

import ray

from raydata_feed.columns.block import Block
from raydata_feed.engine.consulting import Inquiry, Question
from raydata_feed.pickling import CarriedError
from raydata_feed.runtime.actor import keep_freed_memory
from raydata_feed.shipping import Shipment


class Model(Protocol):
    def load(self) -> None: ...

    def answer(self, question: Question, after_call: Callable[[], None]) -> Block: ...


class Replica:
    _model: Model

    def __init__(self, desk: Any, number: int, beat_seconds: float) -> None:
        """Between its calls, it tells the desk every `beat_seconds` that it is getting on."""
        self._desk, self._number = desk, number
        self._beat_seconds, self._last_beat = beat_seconds, 0.0
        keep_freed_memory()
        if not ray.get_gpu_ids():
            # Ray leaves all of the node's GPUs visible to an actor that holds none.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")

    def ping(self) -> None:
        """Answers if the actor is alive."""

    def load(self, shipment: Shipment) -> CarriedError | None:
        try:
            self._model = shipment.unpack()
            self._model.load()
        except BaseException as error:
            return CarriedError.of(error, "replica")
        return None

    @ray.method(num_returns=2)
    def answer(
        self, inquiry: Inquiry, key: str, first: int, stop: int
    ) -> tuple[Block | None, float | CarriedError]:
        """Those calls of the question under `key`, and the seconds that they took."""
        began = self._last_beat = time.monotonic()
        try:
            block = self._model.answer(inquiry.questions[key].part(first, stop), self._beat)
        except BaseException as error:
            return None, CarriedError.of(error, "replica")
        return block, time.monotonic() - began

    def _beat(self) -> None:
        if (now := time.monotonic()) > self._last_beat + self._beat_seconds:
            self._last_beat = now
            self._desk.beat.remote(self._number)

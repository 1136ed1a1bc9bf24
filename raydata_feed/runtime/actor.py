"""The reader actor: a shell around a `Worker`."""

from typing import Any

from raydata_feed.columns.block import Block
from raydata_feed.engine.tasks import Summary, Task, Worker
from raydata_feed.pickling import CarriedError
from raydata_feed.shipping import Shipment


class Reader:
    """Exceptions are returned, since Ray loses some classes and takes `SystemExit` for a death."""

    _worker: Worker

    def load(self, shipment: Shipment) -> CarriedError | None:
        try:
            self._worker = Worker(shipment.unpack(), is_remote=True)
        except BaseException as error:
            return CarriedError.of(error)
        return None

    def ping(self) -> None:
        """Answers if the actor is alive."""

    def run(self, task: Task, *inputs: Block) -> tuple[Any, Summary | CarriedError]:
        # Returned, not put: the block must outlive this actor.
        try:
            return self._worker.run(task, list(inputs))
        except BaseException as error:
            return None, CarriedError.of(error)

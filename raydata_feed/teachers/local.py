"""The running of a teacher's model in the calling process."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.waiting import start_thread
from raydata_feed.runtime.cluster.resources import ReplicaConfig
from raydata_feed.teachers.cuda import cuda_states_kept
from raydata_feed.teachers.model import ModelRunner
from raydata_feed.usercode.seeding import states_kept
from raydata_feed.worker.remote_step import PendingResponse, Request

_Work = tuple[Callable[[], Any], Future[Any]]


class LocalRunner:
    """It runs a model on the caller's thread, unless the teacher has a timeout.

    Nothing can interrupt a call, so with a timeout the model gets a thread of its own, which is
    abandoned if it hangs.
    """

    def __init__(self, model: ModelRunner, replica_config: ReplicaConfig) -> None:
        self._model, self._replica_config = model, replica_config
        self._lock = threading.Lock()
        self._work: queue.SimpleQueue[_Work | None] | None = None
        self._last_heartbeat = 0.0
        self.is_stuck = False

    def ask(self, request: Request) -> PendingResponse:
        replica_config, model = self._replica_config, self._model
        wants_gpu = "GPU" in replica_config.resources.held
        with self._lock:
            if not model.is_loaded:
                model.import_framework()
                with states_kept(), cuda_states_kept(wants_gpu) as model.seeds_cuda:
                    self._run(
                        model.load, replica_config.load_timeout, replica_config.loads_too_late
                    )
            with states_kept(), cuda_states_kept(wants_gpu) as model.seeds_cuda:
                respond = partial(model.answer, request, self._heartbeat)
                block = self._run(respond, replica_config.timeout, replica_config.too_late)
        return lambda: [block]

    def close(self) -> None:
        if self._work is not None:
            self._work.put(None)
            self._work = None

    __del__ = close

    def _heartbeat(self) -> None:
        if self.is_stuck:
            raise FeedTimeoutError("nobody waits for the other calls")
        self._last_heartbeat = time.monotonic()

    def _run(
        self, work: Callable[[], Any], seconds: float | None, late: Callable[[float], str]
    ) -> Any:
        if all(
            s in (None, math.inf)
            for s in (self._replica_config.timeout, self._replica_config.load_timeout)
        ):
            return work()
        if self._work is None:
            self._work = queue.SimpleQueue()
            start_thread("teacher", _serve, self._work)
        result: Future[Any] = Future()
        self._heartbeat()
        self._work.put((work, result))
        while seconds is not None and not wait([result], min(seconds, 0.1)).done:
            if time.monotonic() > self._last_heartbeat + seconds:
                self.is_stuck = True
                raise FeedTimeoutError(late(seconds))
        return result.result()


def _serve(works: queue.SimpleQueue[_Work | None]) -> None:
    while (item := works.get()) is not None:
        work, result = item
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)
        del item, work, result

"""The running of a teacher's model in the calling process."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.waiting import Promise, start_thread
from raydata_feed.runtime.cluster.resources import ReplicaConfig
from raydata_feed.teachers.cuda import cuda_states_kept
from raydata_feed.teachers.model import ModelRunner
from raydata_feed.usercode.seeding import states_kept
from raydata_feed.worker.remote_step import PendingResponse, Request


class _Work:
    """What the model's thread does for a caller, who may stop waiting for it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function, self.outcome = function, Promise()
        self._lock, self._is_awaited = threading.Lock(), True

    @contextmanager
    def while_awaited(self) -> Iterator[None]:
        with self._lock:
            if not self._is_awaited:
                raise FeedTimeoutError("nobody waits for this call")
            yield

    def stop_waiting(self) -> None:
        with self._lock:
            self._is_awaited = False


class LocalRunner:
    """It runs a model on the caller's thread, unless the teacher has a timeout.

    Nothing can interrupt a call, so with a timeout the model gets a thread of its own, which is
    abandoned if it hangs. After a timeout or Ctrl-C the global generators are the caller's again,
    so that thread ends its work where it would next seed them.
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
        self._last_heartbeat = time.monotonic()

    def _run(
        self, function: Callable[[], Any], seconds: float | None, late: Callable[[float], str]
    ) -> Any:
        if all(
            s in (None, math.inf)
            for s in (self._replica_config.timeout, self._replica_config.load_timeout)
        ):
            return function()
        if self._work is None:
            self._work = queue.SimpleQueue()
            start_thread("teacher", _serve, self._model, self._work)
        work = _Work(function)
        self._heartbeat()
        try:
            self._work.put(work)
            while seconds is not None and not work.outcome.wait(min(seconds, 0.1)):
                if time.monotonic() > self._last_heartbeat + seconds:
                    self.is_stuck = True
                    raise FeedTimeoutError(late(seconds))
            return work.outcome.result()
        finally:
            work.stop_waiting()


def _serve(model: ModelRunner, works: queue.SimpleQueue[_Work | None]) -> None:
    while (work := works.get()) is not None:
        model.around_seeding = work.while_awaited
        work.outcome.set_by(work.function)
        model.around_seeding = nullcontext  # The work would keep its runner and this thread alive.
        del work

"""The running of a teacher's model in the calling process."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.waiting import Promise, start_thread
from raydata_feed.runtime.cluster.resources import ReplicaConfig
from raydata_feed.teachers.cuda import cuda_states_kept
from raydata_feed.teachers.model import ModelRunner
from raydata_feed.usercode.seeding import states_kept
from raydata_feed.worker.remote_step import PendingResponse, Request

_Function = Callable[[Callable[[], None]], Any]
"""It works with a model, and calls the function that it gets whenever it has made progress."""


class LocalRunner:
    """It runs a model on the caller's thread, unless the teacher has a timeout.

    Nothing can interrupt a call, so with a timeout the model gets a thread of its own. If that
    hangs it is abandoned, and the next request loads the model anew on another.
    """

    def __init__(self, new_model: Callable[[], ModelRunner], replica_config: ReplicaConfig) -> None:
        self._new_model, self._replica_config = new_model, replica_config
        self._lock = threading.Lock()
        self._model: ModelRunner | None = None
        self._thread: _ModelThread | None = None

    def ask(self, request: Request) -> PendingResponse:
        config = self._replica_config
        with self._lock:
            if (model := self._model) is None:
                # A load that nobody has waited for has drawn from the caller's generators, so its
                # model is not kept.
                (model := self._new_model()).import_framework()
                self._run(model, lambda _: model.load(), config.load_timeout, config.loads_too_late)
                self._model = model
            block = self._run(
                model, partial(model.answer, request), config.timeout, config.too_late
            )
        return lambda: [block]

    def _run(
        self,
        model: ModelRunner,
        function: _Function,
        seconds: float | None,
        late: Callable[[float], str],
    ) -> Any:
        config = self._replica_config
        with states_kept(), cuda_states_kept("GPU" in config.resources.held) as model.seeds_cuda:
            if {config.timeout, config.load_timeout} <= {None, math.inf}:
                return function(lambda: None)
            if self._thread is None or not self._thread.is_alive:  # A fork has no such thread.
                self._thread = _ModelThread()
            work = _Work(model, function)
            try:
                self._thread.put(work)
                if seconds is not None and not work.ends_in_time(seconds):
                    self._thread.abandon()
                    self._model = self._thread = None
                    raise FeedTimeoutError(late(seconds))
                return work.outcome.result()
            finally:
                work.stop_waiting()


class _Work:
    """What the model's thread does for a caller, who may stop waiting for it.

    The global generators are then the caller's again, so the work ends where it would seed them.
    """

    def __init__(self, model: ModelRunner, function: _Function) -> None:
        self._model, self._function, self.outcome = model, function, Promise()
        self._lock, self._is_awaited = threading.Lock(), True
        self._note_progress()

    def run(self) -> None:
        self._model.around_seeding = self._while_awaited
        self.outcome.set_by(self._function, self._note_progress)
        del self._model, self._function  # The model refers to this, and must not wait for gc.

    def ends_in_time(self, seconds: float) -> bool:
        """Wait for its end, and return False once it has made no progress for that long."""
        while not self.outcome.wait(min(seconds, 0.1)):
            if time.monotonic() > self._last_progress + seconds:
                return False
        return True

    def stop_waiting(self) -> None:
        with self._lock:
            self._is_awaited = False

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    @contextmanager
    def _while_awaited(self) -> Iterator[None]:
        with self._lock:
            if not self._is_awaited:
                raise FeedTimeoutError("nobody waits for this call")
            yield


class _ModelThread:
    """A thread that runs work in order, and ends once it has done all and this object is gone."""

    def __init__(self) -> None:
        self._works: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._thread = start_thread("teacher", _serve, self._works)

    def __del__(self) -> None:
        self._works.put(None)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def put(self, work: _Work) -> None:
        self._works.put(work)

    def abandon(self) -> None:
        """Rename it, since only the draws of threads that are not the library's are looked for."""
        self._thread.name = "abandoned teacher of raydata_feed"


def _serve(works: queue.SimpleQueue[_Work | None]) -> None:
    while (work := works.get()) is not None:
        work.run()
        del work

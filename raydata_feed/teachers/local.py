"""A teacher that runs in the calling process."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from raydata_feed.engine.consulting import Answer, Question
from raydata_feed.errors import FeedTimeoutError
from raydata_feed.runtime.staffing import Staffing
from raydata_feed.steps.draws import states_kept
from raydata_feed.teachers.cuda import cuda_states_kept
from raydata_feed.teachers.model import Model

_Work = tuple[Callable[[], Any], Future[Any]]


class Local:
    """The model runs on the caller's thread, unless it has a deadline.

    Nothing can interrupt a call, so then it gets a thread of its own, which is left if it hangs.
    """

    def __init__(self, model: Model, staffing: Staffing) -> None:
        self._model, self._staffing = model, staffing
        self._turn = threading.Lock()
        self._work: queue.SimpleQueue[_Work | None] | None = None
        self._beat = 0.0
        self.is_stuck = False

    def ask(self, question: Question) -> Answer:
        staffing, model = self._staffing, self._model
        wants_gpu = "GPU" in staffing.needs.held
        with self._turn:
            if not model.is_loaded:
                model.import_framework()
                with states_kept(), cuda_states_kept(wants_gpu) as model.seeds_cuda:
                    self._run(model.load, staffing.load_timeout, staffing.loads_too_late)
            with states_kept(), cuda_states_kept(wants_gpu) as model.seeds_cuda:
                answer = partial(model.answer, question, self._on_beat)
                block = self._run(answer, staffing.timeout, staffing.too_late)
        return lambda: [block]

    def close(self) -> None:
        if self._work is not None:
            self._work.put(None)
            self._work = None

    __del__ = close

    def _on_beat(self) -> None:
        if self.is_stuck:
            raise FeedTimeoutError("nobody waits for the other calls")
        self._beat = time.monotonic()

    def _run(
        self, work: Callable[[], Any], seconds: float | None, late: Callable[[float], str]
    ) -> Any:
        if all(
            s in (None, math.inf) for s in (self._staffing.timeout, self._staffing.load_timeout)
        ):
            return work()
        if self._work is None:
            self._work = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(self._work,), daemon=True).start()
        result: Future[Any] = Future()
        self._on_beat()
        self._work.put((work, result))
        while seconds is not None and not wait([result], min(seconds, 0.1)).done:
            if time.monotonic() > self._beat + seconds:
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

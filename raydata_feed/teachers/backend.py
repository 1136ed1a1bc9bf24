"""A teacher's backend, which runs its model on replicas while held, and else in this process."""

import os
import pickle
import secrets
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.errors import TeacherError
from raydata_feed.runtime.cluster.resources import ReplicaConfig
from raydata_feed.shipping import Shipment
from raydata_feed.teachers.calls import plan_calls
from raydata_feed.teachers.local import LocalRunner
from raydata_feed.teachers.model import ModelRunner, joined_response
from raydata_feed.teachers.spec import Spec
from raydata_feed.usercode.function import UserCode
from raydata_feed.usercode.pickling import dumps
from raydata_feed.worker.remote_step import PendingResponse, Request

if TYPE_CHECKING:
    from raydata_feed.runtime.replicas.handle import RouterHandle
    from raydata_feed.teachers.submitted import SubmittedCalls, Work

Ask = Callable[[Request], PendingResponse]
"""It sends a request, and returns a function that waits for the response."""
Release = Callable[[], None]
_backends: "weakref.WeakSet[TeacherBackend]" = weakref.WeakSet()


class TeacherBackend:
    """The connection from a teacher to wherever its model runs.

    A `with` block, a loader, a server and the first submitted call each hold it. The last to
    release it stops the replicas. Its lock is held while Ray starts, so `hold` and `submit`, which
    must return at once, do without it.
    """

    def __init__(self, spec: Spec, key: str | None) -> None:
        self.spec, self.key = spec, key or secrets.token_hex(8)
        self._lock = threading.RLock()
        self._holds: dict[object, Release | None] = {}
        self._handle: RouterHandle | None = None
        self._submitted: SubmittedCalls | None = None
        _backends.add(self)

    def hold(self, on_release: Release | None = None) -> Release:
        """Hold the backend without starting it, and return the function that releases the hold."""

        def release() -> None:
            if (end := self._holds.pop(token, None)) is not None:
                end()
            with self._lock:
                if not self._holds:
                    self._stop()

        token = object()
        self._holds[token] = on_release
        return release

    def acquire(self, warm: bool, wait: bool = False) -> tuple["RouterHandle", Release]:
        """Hold and start it, and return its handle and the function that releases the hold.

        With `warm`, the replicas begin to load their models now, and with `wait` it waits for that.
        """
        release = self.hold()
        try:
            handle = self.handle()
            if warm:
                handle.prepare(wait)
        except BaseException:
            release()
            raise
        return handle, release

    def handle(self) -> "RouterHandle":
        """Return the handle of the replicas' router, which is started if it is not running."""
        with self._lock:
            if self._handle is None or not self._handle.is_alive:
                self._handle = self._start()
            return self._handle

    @property
    def label(self) -> str:
        return str(self.spec)

    def ask(self, request: Request) -> PendingResponse:
        """Send a request, and return a function that waits for the response."""
        raise NotImplementedError

    def score(self, rows: Block, ask: Ask | None = None, **details: Any) -> Block:
        """Return the knowledge of rows that come from no feed. `details` go into the request."""
        order, calls = plan_calls(rows, np.zeros_like(rows.ids), self.spec, "row {}".format)
        request = Request(rows.take(order), calls, **details)
        response = joined_response((ask or self.ask)(request)(), request, self.spec)
        return response.take(np.argsort(order))

    def submit(self, work: "Work") -> Future[Any]:
        """Run the work in the background, on replicas that are then held until `close`."""
        from raydata_feed.teachers.submitted import SubmittedCalls

        calls = self._submitted
        if calls is None or calls not in self._holds:
            calls = self._submitted = SubmittedCalls(self.label, self._handle_for)
            self._holds[calls] = calls.close
        return calls.add(work)

    @property
    def replicas(self) -> int:
        return self.handle().replicas()

    def resize(self, replicas: int) -> None:
        self.handle().resize(replicas)

    def close(self) -> None:
        """End all holds, and stop the replicas."""
        holds, self._holds = self._holds, {}
        for end in filter(None, holds.values()):
            end()
        with self._lock:
            self._stop()

    def _handle_for(self, holder: object) -> "RouterHandle":
        """Return the router's handle, but start none for a holder whose hold `close` has ended."""
        with self._lock:
            if holder not in self._holds:
                raise TeacherError(f"{self.label} was closed before it had answered this call")
            return self.handle()

    def _start(self) -> "RouterHandle":
        raise NotImplementedError

    def _stop(self) -> None:
        self._handle = None


class OwnBackend(TeacherBackend):
    """The backend of a teacher that this program has defined, and whose replicas it owns."""

    def __init__(
        self, spec: Spec, replica_config: ReplicaConfig, code: Any, key: str | None = None
    ) -> None:
        super().__init__(spec, key)
        self._replica_config, self._code = replica_config, code
        self._local: LocalRunner | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as not started. Its code stays pickled, so that readers import none of it."""
        code = self._code
        if isinstance(code, UserCode):
            code = np.frombuffer(dumps(code, str(self.spec)), np.uint8)
        return OwnBackend, (self.spec, self._replica_config, code, self.key)

    def ask(self, request: Request) -> PendingResponse:
        with self._lock:
            if self._holds:
                return self._ask_replicas(request)
            if self._local is None:
                new_model = partial(_model_of, self.spec, self._code)
                self._local = LocalRunner(new_model, self._replica_config)
            local = self._local
        return local.ask(request)

    def _ask_replicas(self, request: Request) -> PendingResponse:
        """Send a request to the replicas, and hold them until the response has come.

        Otherwise they might be held only by a loader, which may close before then.
        """

        def wait() -> list[Block]:
            try:
                return response()
            finally:
                release()

        response, release = self.handle().ask(request), self.hold()
        weakref.finalize(wait, release).atexit = False
        return wait

    @property
    def replicas(self) -> int:
        return super().replicas if self._handle else self._replica_config.replicas

    def resize(self, replicas: int) -> None:
        with self._lock:  # A router that is just starting has taken the former number.
            if not (is_started := self._handle is not None):
                self._replica_config = replace(self._replica_config, replicas=replicas)
        if is_started:
            super().resize(replicas)
            self._replica_config = replace(self._replica_config, replicas=replicas)

    def close(self) -> None:
        super().close()
        self._local = None

    def _start(self) -> "RouterHandle":
        shipment = Shipment.of(_model_of(self.spec, self._code), str(self.spec))
        from raydata_feed.runtime.replicas.handle import RouterHandle

        self._local = None
        return RouterHandle.start(self._replica_config, shipment)

    def _stop(self) -> None:
        if self._handle is not None:
            self._handle.stop()
        super()._stop()


class ConnectedBackend(TeacherBackend):
    """The backend of a teacher that another job serves. This job neither starts nor stops it."""

    def __init__(self, spec: Spec, name: str, seconds: float, key: str | None = None) -> None:
        super().__init__(spec, key)
        self._name, self._seconds = name, seconds

    @classmethod
    def find(cls, name: str, seconds: float) -> "ConnectedBackend":
        from raydata_feed.runtime.replicas.handle import RouterHandle

        return cls(RouterHandle.find(name, seconds)[1], name, seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConnectedBackend, (self.spec, self._name, self._seconds, self.key)

    def acquire(self, warm: bool, wait: bool = False) -> tuple["RouterHandle", Release]:
        self._handle = None  # The name may have been served anew since the last look-up.
        return super().acquire(warm, wait)

    def ask(self, request: Request) -> PendingResponse:
        def wait() -> list[Block]:
            try:
                return response()
            except TeacherError:
                self._handle = None
                raise

        response = self.handle().ask(request)
        return wait

    def _start(self) -> "RouterHandle":
        from raydata_feed.runtime.replicas.handle import RouterHandle

        handle, spec = RouterHandle.find(self._name, self._seconds)
        if spec.identity() != self.spec.identity() or spec.model.difference(self.spec.model):
            raise TeacherError(
                f"{self._name!r} was {self.spec}, but now serves {spec} with another model or "
                "other fields; connect again to use that"
            )
        return handle


def _model_of(spec: Spec, code: Any) -> ModelRunner:
    """`code` is a `UserCode`, or its pickle."""
    return ModelRunner(spec, code if isinstance(code, UserCode) else pickle.loads(code))


def _after_fork() -> None:
    """Forget the parent's threads, which may have held a lock or been busy with submitted calls."""
    for backend in _backends:
        backend._lock = threading.RLock()
        backend._holds.pop(backend._submitted, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

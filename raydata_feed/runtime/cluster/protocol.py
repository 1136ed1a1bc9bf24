"""A process's use of a Ray cluster. Importing this does not import Ray."""

import os
import shutil
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.waiting import TICK_SECONDS, Promise, Stopwatch, start_thread
from raydata_feed.runtime.cluster.calls import ActorDiedError, CallError, Cluster, ClusterLostError
from raydata_feed.runtime.cluster.watchdog import PortProbe, Watch, Watchdog

_ANSWER_SECONDS = 30.0
_HEAD_SECONDS = 45.0
_SHARED_MEMORY, _LEAST_FREE_BYTES = "/dev/shm", 2**20


class Session:
    """All that the rest of the package asks of Ray.

    References to objects and handles of actors are opaque, and are valid only in their session.
    """

    cluster: Cluster

    def __init__(self) -> None:
        self.failure = ""
        """Why the session has ended, once it has."""
        self.watchdog = Watchdog()
        self._watches: list[Watch] = []

    @property
    def is_alive(self) -> bool:
        return not self.failure

    def submit(self, function: str, *arguments: Any) -> Promise:
        """Start a function of `driver` on another thread, since it may wait for the cluster."""
        raise NotImplementedError

    def call(self, handle: Any, method: str, returns: int, arguments: tuple[Any, ...]) -> list[Any]:
        """Start a method of an actor, and return references to its results."""
        raise NotImplementedError

    def kill(self, handle: Any) -> None:
        raise NotImplementedError

    def fetch(self, reference: Any) -> Promise:
        """Start to bring a value to this process. The promise's error is a `CallError`."""
        raise NotImplementedError

    def prefetch(self, reference: Any) -> None:
        """Take note that the value will be fetched, where that saves a wait."""

    def put(self, value: Any, is_kept: bool = False) -> Any:
        """Store a value, and return a reference to it.

        With `is_kept`, the caller keeps that reference for as long as any actor may fetch the
        value, which saves a copy of it.
        """
        return self.ask("put", value)

    def get(self, reference: Any, timeout: float | None = None) -> Any:
        return self.wait(self.fetch(reference), timeout)

    def ask(self, function: str, *arguments: Any) -> Any:
        """Return the result of a function of `driver`."""
        self.check()
        return self.wait(self.submit(function, *arguments))

    def wait(
        self,
        promise: Promise,
        timeout: float | None = None,
        check: Callable[[], None] | None = None,
    ) -> Any:
        """Return its result. Meanwhile `check` may raise, if there is no more reason to wait."""
        stopwatch = Stopwatch()
        while not promise.wait(min(TICK_SECONDS, timeout or TICK_SECONDS)):
            (check or self.check)()
            if timeout is not None and stopwatch.seconds() >= timeout:
                raise block_too_late(timeout)
        return promise.result()

    def check(self) -> None:
        if not self.is_alive:
            raise ClusterLostError(self.failure)

    def start(self, kind: str, options: dict[str, Any], *arguments: Any) -> "Actor":
        """Start an actor as `driver.start_actor` does. A name that is taken is a `ValueError`."""
        return Actor(self.ask("start_actor", kind, options, *arguments), self).watch(kills=True)

    def find(
        self, what: str, name: str, namespace: str, seconds: float, error: type[Exception]
    ) -> tuple["Actor", Any]:
        """Return the actor that has that name within `seconds`, and what its `info()` answers."""
        stopwatch = Stopwatch()
        while True:
            deadline = max(seconds - stopwatch.seconds(), _ANSWER_SECONDS)
            actor = None
            try:
                actor = Actor(self.ask("find_actor", name, namespace), self).watch()
                return actor, actor.wait(actor.ask("info"), deadline)
            except FeedTimeoutError:
                raise error(f"the {what} {name!r} has not answered for {deadline:.0f} s") from None
            except (ValueError, ActorDiedError):
                if actor and actor.silence:
                    raise error(f"the {what} {name!r} {actor.silence}") from None
                if stopwatch.seconds() >= seconds:
                    raise error(self._not_served(what, name, namespace)) from None
            time.sleep(0.2)

    def advertise(self) -> Callable[[], None]:
        """Until the result is called, lead the program's own use of Ray to this cluster."""
        return lambda: None

    def fail(self, what: str) -> None:
        whose = "the embedded" if self.cluster.is_embedded else "the"
        self.failure = self.failure or (
            f"{whose} Ray cluster has failed: {what}.{full_shared_memory()} A loader's "
            "state_dict() still works, and resumes on a new loader"
        )

    def _not_served(self, what: str, name: str, namespace: str) -> str:
        text = f"no {what} is served as {name!r} on this Ray cluster"
        if served := self.ask("actor_names", namespace):
            return f"{text}, which has {', '.join(map(repr, served))}"
        private = ", a private one; attach both jobs to one cluster, with RAY_ADDRESS or ray.init"
        return text + private * self.cluster.is_embedded

    def _watch(self, name: str, probe: Callable[[], Any], **limits: Any) -> Watch:
        watch = Watch(probe, lambda what: self.fail(f"{name} {what}"), **limits)
        self._watches.append(self.watchdog.add(watch))
        return watch

    def _start_watching(self) -> None:
        if raylet := self.cluster.raylet:
            self._watch("this machine's raylet", partial(PortProbe, raylet), may_return=False)
            head = partial(PortProbe, self.cluster.head)
            if self.cluster.is_embedded:
                self._watch("its GCS server", head, may_return=False)
            else:  # A head with fault tolerance may come back, within the time that is set for it.
                seconds = os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", _HEAD_SECONDS)  # noqa: SIM112
                self._watch("its head", head, seconds=float(seconds))
        start_thread("watchdog", self.watchdog.run, lambda: self.is_alive)


class Actor:
    """A handle of an actor. It can be sent to other processes of the cluster."""

    def __init__(self, handle: Any, session: Session | None = None) -> None:
        self.handle = handle
        self.silence = ""
        """What the watchdog has found, once it has given the actor up."""
        self.kept: Any = None
        """A reference that must last as long as the actor does."""
        self._watch: Watch | None = None
        self._address: Promise | None = None
        if session is not None:
            self.session = session

    def __reduce__(self) -> tuple[Any, ...]:
        return Actor, (self.handle,)

    @cached_property
    def session(self) -> Session:
        from raydata_feed.runtime.session import session_of

        return session_of(self.handle)

    def call(self, method: str, *arguments: Any, returns: int = 1) -> Any:
        """Start the method, and return a reference to its result, or a list of several."""
        self.session.check()
        references = self.session.call(self.handle, method, returns, arguments)
        return references if returns > 1 else references[0]

    def tell(self, method: str, *arguments: Any) -> None:
        """Start a method whose result does not matter, unless the session has ended."""
        with suppress(ClusterLostError):
            self.ask(method, *arguments)  # Ray would log an error that nobody has fetched.

    def ask(self, method: str, *arguments: Any) -> Promise:
        return self.answer(self.call(method, *arguments))

    def answer(self, reference: Any) -> Promise:
        """Fetch the result of one of its calls, which is also a sign of life."""
        promise = self.session.fetch(reference)
        if watch := self._watch:
            promise.when_done(lambda done: None if done.error else watch.hear())
        return promise

    def wait(self, promise: Promise, timeout: float | None = None) -> Any:
        """Return the result of a promise that depends on this actor."""
        try:
            return self.session.wait(promise, timeout, self.check)
        except CallError:
            self.check()  # It may know the cause.
            raise

    def check(self) -> None:
        self.session.check()
        if self.silence:
            raise ActorDiedError(f"it {self.silence}")

    def kill(self) -> None:
        self.kept = None
        if self._watch:
            self._watch.is_over = True
        if self.session.is_alive:
            self.session.kill(self.handle)

    def watch(self, kills: bool = False) -> "Actor":
        """Have the watchdog look after it. With `kills`, one that stops answering is killed."""
        if self._watch is None:
            # The watch must not keep the handle alive, or the actor would outlive its last user.
            own = weakref.proxy(self)

            def on_loss(what: str) -> None:
                with suppress(ReferenceError):
                    own.silence = what
                    if kills:
                        own.kill()

            def probe() -> PortProbe | None:
                with suppress(ReferenceError):
                    return own._probe()  # type: ignore[no-any-return]
                return None

            self._watch = self.session.watchdog.add(Watch(probe, on_loss))
        return self

    def _probe(self) -> PortProbe | None:
        if self._address is not None and not self._address.done:
            return None
        if self._address is None or self._address.error or not self._address.result():
            self._address = self.session.submit("actor_address", self.handle)
            return None
        return PortProbe(self._address.result())


def block_too_late(timeout: float) -> FeedTimeoutError:
    return FeedTimeoutError(f"a block did not arrive within timeout={timeout} s")


def full_shared_memory() -> str:
    """Return a sentence that says so if it is full, since that kills whoever writes a block."""
    if os.path.isdir(_SHARED_MEMORY) and shutil.disk_usage(_SHARED_MEMORY).free < _LEAST_FREE_BYTES:
        return (
            f" {_SHARED_MEMORY}, where Ray keeps blocks, is full; free some of it, enlarge it "
            "(--shm-size in Docker), or lower prefetch_bytes."
        )
    return ""

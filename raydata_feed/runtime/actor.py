"""`Actor`, through which this package calls and watches a Ray actor. This imports no Ray."""

import time
import weakref
from contextlib import suppress
from functools import cached_property
from typing import Any

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.waiting import Promise, Stopwatch
from raydata_feed.runtime.cluster.calls import ActorDiedError, CallError, ClusterLostError
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.cluster.watchdog import PortCheck, Watch
from raydata_feed.runtime.session import session_of

_ANSWER_SECONDS = 30.0


class Actor:
    """A handle of an actor. It can be sent to other processes of the cluster."""

    def __init__(self, handle: Any, session: Session | None = None) -> None:
        self.handle = handle
        self.silence = ""
        """Once the watchdog has given the actor up, this says why: "has not answered for 20 s"."""
        self.kept: Any = None
        """This holds a reference that must last as long as the actor does."""
        self._watch: Watch | None = None
        self._address: Promise | None = None
        if session is not None:
            self.session = session

    @classmethod
    def start(
        cls, session: Session, kind: str, options: dict[str, Any], *arguments: Any
    ) -> "Actor":
        """Start an actor as `driver.start_actor` does. A name that is taken is a `ValueError`."""
        return cls(session.ask("start_actor", kind, options, *arguments), session).watch(kills=True)

    @classmethod
    def find(
        cls,
        session: Session,
        what: str,
        name: str,
        namespace: str,
        seconds: float,
        error: type[Exception],
    ) -> tuple["Actor", Any]:
        """Wait up to `seconds` for an actor of that name, and return it with its `info()`.

        If there is none, raise `error` with a message that calls the actor a `what`.
        """
        stopwatch = Stopwatch()
        while True:
            timeout = max(seconds - stopwatch.seconds(), _ANSWER_SECONDS)
            actor = None
            try:
                actor = cls(session.ask("find_actor", name, namespace), session).watch()
                return actor, actor.wait(actor.ask("info"), timeout)
            except FeedTimeoutError:
                raise error(f"the {what} {name!r} has not answered for {timeout:.0f} s") from None
            except (ValueError, ActorDiedError):
                if actor and actor.silence:
                    raise error(f"the {what} {name!r} {actor.silence}") from None
                if stopwatch.seconds() >= seconds:
                    raise error(_not_served(session, what, name, namespace)) from None
            time.sleep(0.2)

    def __reduce__(self) -> tuple[Any, ...]:
        return Actor, (self.handle,)

    @cached_property
    def session(self) -> Session:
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
        """Start the method, and return a promise of its result."""
        return self.answer(self.call(method, *arguments))

    def answer(self, reference: Any) -> Promise:
        """Fetch the result of one of its calls, which is also a sign of life."""
        promise = self.session.fetch(reference)
        if watch := self._watch:
            promise.when_done(lambda done: None if done.error else watch.note_alive())
        return promise

    def wait(self, promise: Promise, timeout: float | None = None) -> Any:
        """Return the result of a promise that depends on this actor."""
        try:
            return self.session.wait(promise, timeout, self.check)
        except CallError:
            self.check()  # The watchdog may know the cause.
            raise

    def check(self) -> None:
        """Raise a `CallError` if the session has ended, or the actor has stopped answering."""
        self.session.check()
        if self.silence:
            raise ActorDiedError(f"it {self.silence}")

    def kill(self) -> None:
        self.kept = None
        if self._watch:
            self._watch.is_finished = True
        if self.session.is_alive:
            self.session.kill(self.handle)

    def watch(self, kills: bool = False) -> "Actor":
        """Have the watchdog check the actor. With `kills`, it is killed if it stops answering."""
        if self._watch is None:
            # The watch must not keep the handle alive, or the actor would outlive its last user.
            own = weakref.proxy(self)

            def on_loss(event: str) -> None:
                with suppress(ReferenceError):
                    own.silence = event
                    if kills:
                        own.kill()

            def health_check() -> PortCheck | None:
                with suppress(ReferenceError):
                    return own._health_check()  # type: ignore[no-any-return]
                return None

            self._watch = self.session.watchdog.add(Watch(health_check, on_loss))
        return self

    def _health_check(self) -> PortCheck | None:
        if self._address is not None and not self._address.done:
            return None
        if self._address is None or self._address.error or not self._address.result():
            self._address = self.session.submit("actor_address", self.handle)
            return None
        return PortCheck(self._address.result())


def _not_served(session: Session, what: str, name: str, namespace: str) -> str:
    text = f"no {what} is served as {name!r} on this Ray cluster"
    if served := session.ask("actor_names", namespace):
        return f"{text}, which has {', '.join(map(repr, served))}"
    private = ", a private one; attach both jobs to one cluster, with RAY_ADDRESS or ray.init"
    return text + private * session.cluster.is_embedded

"""The Ray cluster that readers run on: the program's own, or one that is started for it."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from raydata_feed.errors import ResourceError
from raydata_feed.runtime import keeper
from raydata_feed.steps.draws import states_kept

_ATTACH_SECONDS = 10.0
_ANSWER_SECONDS, _LONGEST_WAIT = 30.0, 86_400.0
_EMBEDDED = "RAYDATA_FEED_EMBEDDED"
"""Set for the actors of an embedded cluster."""

_starting = threading.Lock()
_embedded: set[str] = set()
_forked_from_ray = threading.Event()
os.register_at_fork(after_in_child=lambda: _forked_from_ray.set() if ray.is_initialized() else None)


@dataclass(frozen=True)
class Session:
    identity: str

    @property
    def is_embedded(self) -> bool:
        return self.identity in _embedded or _EMBEDDED in os.environ

    @property
    def is_alive(self) -> bool:
        """Ask first: after `ray.shutdown()`, any other call would start a new cluster."""
        return bool(ray.is_initialized()) and _identity() == self.identity


def _identity() -> str:
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


def connect() -> Session:
    """Ray stops an embedded cluster when the program exits, and also when it is killed."""
    if _forked_from_ray.is_set():
        raise ResourceError(
            "this process is a fork of one that uses Ray, so Ray cannot work in it; start it with "
            'multiprocessing\'s "spawn" method, or use num_workers=0'
        )
    with _starting:
        if not ray.is_initialized():
            with _leaving_the_program_as_it_was():
                address = os.environ.get("RAY_ADDRESS") or _started_here()
                if address in ("", "local"):
                    _start_embedded()
                    _embedded.add(_identity())
                else:
                    _attach(address)
        return Session(_identity())


def said(error: BaseException) -> str:
    """The start of one of Ray's long messages, on one line."""
    return " ".join(str(error).split())[:600]


def find_served(
    what: str,
    name: str,
    namespace: str,
    seconds: float,
    ask: Callable[[Any], Any],
    error: type[Exception],
) -> tuple[Any, Any]:
    """The actor that has that name within `seconds`, and what it answers."""
    deadline = time.monotonic() + seconds
    while True:
        patience = min(max(deadline - time.monotonic(), _ANSWER_SECONDS), _LONGEST_WAIT)
        try:
            actor = ray.get_actor(name, namespace)
            return actor, ray.get(ask(actor), timeout=patience)
        except GetTimeoutError:
            raise error(f"the {what} {name!r} has not answered for {patience:.0f} s") from None
        except (ValueError, RayActorError):
            if time.monotonic() > deadline:
                raise error(_not_served(what, name, namespace)) from None
        time.sleep(0.2)


def _not_served(what: str, name: str, namespace: str) -> str:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    served = sorted(actor["name"] for actor in actors if actor["namespace"] == namespace)
    text = f"no {what} is served as {name!r} on this Ray cluster"
    if served:
        return f"{text}, which has {', '.join(map(repr, served))}"
    private = ", a private one; attach both jobs to one cluster, with RAY_ADDRESS or ray.init"
    return text + private * connect().is_embedded


def _started_here() -> str:
    """The cluster of a `ray start` here, which `ray submit` does not name to its script."""
    from ray._private.utils import read_ray_address

    address = read_ray_address() or ""
    try:
        _wait_for_listener(address, 0)
    except OSError:  # The file outlives a cluster that was killed.
        return ""
    return address


def _attach(address: str) -> None:
    try:
        _wait_for_listener(address, _ATTACH_SECONDS)
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise ResourceError(
            f"cannot attach to the Ray cluster at {address}: {error}. "
            "RAY_ADDRESS=local gives this program one of its own"
        ) from error


def _wait_for_listener(address: str, seconds: float) -> None:
    """Ray itself retries a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + seconds
    while port.isdecimal() and "://" not in host:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _ATTACH_SECONDS).close()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _start_embedded() -> None:
    if keeper.is_one_of_several():
        init_on_loopback(keeper.shared_address())
        return
    if threading.current_thread() is threading.main_thread():
        init_on_loopback()
        return
    # On Linux the cluster's processes die with the thread that started them.
    started: Future[None] = Future()

    def start_and_stay() -> None:
        try:
            init_on_loopback()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=start_and_stay, name="raydata_feed cluster", daemon=True).start()
    started.result()


def init_on_loopback(address: str = "local", **options: Any) -> str:
    """The address of the cluster."""
    from ray._private import ray_constants

    settings = {
        _EMBEDDED: "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, 0 means loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray frees objects once a second, and a second's blocks can be a gigabyte of fresh pages.
        "RAY_free_objects_batch_size": "1",
    }
    with ExitStack() as stack:
        # The environment is for the cluster's processes. This one read it when Ray was imported.
        stack.enter_context(mock.patch.dict(os.environ, settings))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Workers run this interpreter, so `uv run` must not upload the folder and build another.
        stack.enter_context(
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        )
        stack.enter_context(no_usage_report())
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR, **options)
    return str(ray.get_runtime_context().gcs_address)


def no_usage_report() -> AbstractContextManager[Any]:
    """For starting a head with no dashboard.

    All that the dashboard's process then does is ask cloud metadata addresses where it runs, for a
    usage report that is off. Ray has no setting for that.
    """
    return mock.patch("ray._private.node.Node.start_api_server", _no_api_server)


def _no_api_server(node: object, **options: object) -> None:
    vars(node)["_webui_url"] = None


@contextmanager
def _leaving_the_program_as_it_was() -> Iterator[None]:
    """`ray.init` draws from `random`, and replaces the SIGTERM handler that saves checkpoints."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with states_kept():
            yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

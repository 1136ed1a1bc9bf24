"""The gateway's process: a Ray driver that makes the calls that its program asks for."""

import importlib
import itertools
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster import driver, startup
from raydata_feed.runtime.gateway import channel, serialized
from raydata_feed.runtime.gateway.object_store import Store, find_store

_OUTPUT_SECONDS = 0.5
"""Ray takes this long to bring what a worker has printed, and waits as long when a driver exits."""
_LEAST_SHARED_BYTES = 2**10
_HELD_KINDS = (ray.ObjectRef, ray.actor.ActorHandle)


def main(files: list[int], remove_at_end: Callable[[str], None]) -> None:
    serialized.is_gateway = True
    threading.Thread(target=_import_the_package, daemon=True).start()
    _Gateway(channel.Channel(channel.Ends(*files)), remove_at_end).run()


def _import_the_package() -> None:
    """Finish the import that the supervisor has put off, while the cluster starts."""
    package: Any = sys.modules["raydata_feed"]
    package.__spec__.loader.exec_module(package)
    importlib.import_module("raydata_feed.runtime.readers.reader")


class _Gateway:
    """Each method that begins with `on_` runs one of the program's commands, in their order."""

    def __init__(self, to_program: channel.Channel, remove_at_end: Callable[[str], None]) -> None:
        self._channel, self._remove_at_end = to_program, remove_at_end
        self._held: dict[int, Any] = {}
        """It holds the references, handles and values in use. The program chooses the even keys."""
        self._numbers = itertools.count(1, 2)
        self._store: Store | None = None
        self._replies: queue.SimpleQueue[tuple[int, Future[Any], list[int]]] = queue.SimpleQueue()
        self._killed: deque[Any] = deque(maxlen=16)
        self._has_head = False

    def run(self) -> None:
        threading.Thread(target=self._send_replies, daemon=True).start()
        while True:
            try:
                commands = self._channel.receive()
            except EOFError:
                return
            for name, *arguments in commands:
                getattr(self, f"on_{name}")(*arguments)

    def on_start_up(self, request: int, function: str, *arguments: Any) -> None:
        """Run a function of `startup` on the main thread, since a cluster dies with its thread."""
        if function == "start_embedded":
            arguments, self._has_head = (self._remove_at_end,), True
        self._reply(request, _outcome(getattr(startup, function), *arguments))

    def on_describe(self, request: int) -> None:
        socket_name = ray_internals.store_socket(driver.own_node())
        self._store = store = find_store(socket_name) if socket_name else None
        files = [store.file, store.connection] if store else []
        self._replies.put((request, _outcome(driver.cluster), files))

    def on_ping(self, request: int) -> None:
        self._reply(request, _outcome(bool))

    def on_submit(self, request: int, function: str, data: bytes) -> None:
        self._in_thread(request, getattr(driver, function), *self._loads(data))

    def on_put(self, request: int, references: bytes, extents: list[tuple[int, int]]) -> None:
        """Store a value whose buffers lie in the file that came with the command."""
        with open(self._channel.files.popleft(), "rb") as file:
            value = serialized.Serialized(
                serialized.map_buffers(file, extents), self._loads(references)
            )
        self._in_thread(request, driver.put, value)

    def on_call(self, actor: int, method: str, results: list[int], data: bytes) -> None:
        references = driver.call(self._held[actor], method, len(results), *self._loads(data))
        self._held.update(zip(results, references, strict=True))

    def on_fetch(self, request: int, reference: int) -> None:
        held = self._held[reference]
        held.future().add_done_callback(lambda done, keep=held: self._reply(request, done))

    def on_kill(self, actor: int) -> None:
        # If its handle were released at once, Ray might end it gently, with noise from asyncio.
        self._killed.append(self._held[actor])
        driver.kill(self._held[actor])

    def on_release(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._held[number]

    def on_quit(self) -> None:
        time.sleep(_OUTPUT_SECONDS)
        if self._has_head:  # The supervisor ends the cluster, and is quicker than Ray.
            ray_internals.flush_worker_output()
        else:
            ray.shutdown()
        os._exit(0)

    def _loads(self, data: bytes) -> Any:
        return channel.loads(data, self._held.__getitem__)

    def _in_thread(self, request: int, *call: Any) -> None:
        threading.Thread(target=lambda: self._reply(request, _outcome(*call)), daemon=True).start()

    def _reply(self, request: int, outcome: Future[Any]) -> None:
        """Queue a reply. Ray's own thread calls this, and must not wait for a busy program."""
        self._replies.put((request, outcome, []))

    def _send_replies(self) -> None:
        try:
            while True:
                self._send_waiting_replies()
        except OSError:
            pass  # The program has gone.
        except BaseException:
            traceback.print_exc()
        os._exit(0)

    def _send_waiting_replies(self) -> None:
        replies = [self._replies.get()]
        while not self._replies.empty():
            replies.append(self._replies.get())
        files = [file for *_, files in replies for file in files]
        self._channel.send([self._packed(*reply[:2]) for reply in replies], files)

    def _packed(self, request: int, outcome: Future[Any]) -> tuple[Any, ...]:
        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            is_shared = self._store is not None and raw.nbytes >= _LEAST_SHARED_BYTES
            if is_shared and (offset := self._store.offset_of(raw)) is not None:  # type: ignore[union-attr]
                extents.append((offset, raw.nbytes))
                return False
            return True

        extents: list[tuple[int, int]] = []
        error = outcome.exception()
        value = driver.translated(error) if error else outcome.result()
        data = channel.dumps(value, self._number_of, stays_in_band)
        pin = self._hold(value) if extents else 0
        return request, error is not None, data, extents, pin

    def _number_of(self, value: Any) -> int | None:
        return self._hold(value) if isinstance(value, _HELD_KINDS) else None

    def _hold(self, value: Any) -> int:
        self._held[number := next(self._numbers)] = value
        return number


def _outcome(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    outcome: Future[Any] = Future()
    try:
        outcome.set_result(function(*arguments))
    except Exception as error:
        outcome.set_exception(error)
    return outcome

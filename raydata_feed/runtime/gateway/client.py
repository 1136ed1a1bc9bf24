"""The session of a program that is no Ray process. A child process, its gateway, is one for it.

Ray ends any process of its own, with no exception, when that loses its raylet or the cluster's
head. So the trainer only sends commands to the gateway (`server.py`), and reads blocks where they
lie in the object store (`object_store.py`). If the gateway ends, each wait for it raises.
"""

import atexit
import itertools
import mmap
import os
import queue
import signal
import subprocess
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO, Any

import numpy as np

from raydata_feed.errors import FeedTimeoutError, ResourceError
from raydata_feed.primitives.waiting import Promise, start_thread
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster import supervisor
from raydata_feed.runtime.cluster.calls import CallError, Cluster, ClusterLostError, brief
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.gateway import channel
from raydata_feed.runtime.gateway.channel import Handle
from raydata_feed.runtime.gateway.serialized import Serialized, SerializedInFile, write_buffers

_START_SECONDS = 300.0
_QUIT_SECONDS = 5.0
_RELEASE_SECONDS = 0.1
"""What the program has freed is released with its next command, or after this long."""
_LEAST_FILE_BYTES = 2**20
_PLAIN = (Handle, int, float, str, type(None))


class _Pin(weakref.ref[Any]):
    """It makes the gateway hold the object with this number, until its stand-in here is freed."""

    number: int


class _Ping:
    """A `HealthCheck` of the gateway itself."""

    def __init__(self, promise: Promise) -> None:
        self._promise = promise

    def is_answered(self) -> bool:
        return self._promise.done


class GatewaySession(Session):
    """Only its own two threads use the channel, so Ctrl-C never leaves half a message in it."""

    def __init__(self) -> None:
        super().__init__()
        self.cluster = Cluster("", "", is_embedded=False)
        own, theirs = channel.open_ends()
        self._channel, self._pid = channel.Channel(own), os.getpid()
        with closing(theirs):
            self._process = supervisor.launch("raydata_feed.runtime.gateway.server", theirs)
        self._commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._numbers = itertools.count(0, 2)
        self._promises: dict[int, Promise] = {}
        self._pins: dict[int, _Pin] = {}
        self._freed: deque[_Pin] = deque()
        self._store: mmap.mmap | None = None
        self._advertisements: dict[object, str | None] = {}
        start_thread("commands", self._send_commands)
        start_thread("replies", self._receive_replies)
        atexit.register(self.close)

    def start_up(self, function: str, *arguments: Any) -> Any:
        """Return the result of a function of `startup`."""
        return self._while_starting(self._request("start_up", function, *arguments))

    def join(self, function: str, *arguments: Any) -> None:
        """Have the gateway start a cluster or attach to one, with that function of `startup`."""
        self.start_up(function, *arguments)
        self.cluster = self._while_starting(self._request("describe"))
        self._watch("the process that connects to it", lambda: _Ping(self._request("ping")))
        self._start_watching()

    def submit(self, function: str, *arguments: Any) -> Promise:
        if function == "start_actor":
            arguments = (*arguments[:2], *map(_serialized, arguments[2:]))
        return self._request("submit", function, self._dumps(arguments))

    def call(self, handle: Any, method: str, returns: int, arguments: tuple[Any, ...]) -> list[Any]:
        data = self._dumps(list(map(_serialized, arguments)))
        numbers = [next(self._numbers) for _ in range(returns)]
        self._commands.put(("call", handle.number, method, numbers, data))
        return list(map(self._handle, numbers))

    def kill(self, handle: Any) -> None:
        self._commands.put(("kill", handle.number))

    def fetch(self, reference: Any) -> Promise:
        return reference.prefetched or self._request("fetch", reference.number)

    def prefetch(self, reference: Any) -> None:
        reference.prefetched = self.fetch(reference)

    def put(self, value: Any, is_kept: bool = False) -> Any:
        pickled = Serialized.of(value)
        if (size := sum(map(len, pickled.buffers))) < _LEAST_FILE_BYTES:
            return super().put(pickled)
        in_memory = sys.platform == "linux" and size < self.cluster.store_bytes / 2
        try:
            file = _nameless_file(in_memory)
            extents = write_buffers(pickled, file)
        except OSError as error:
            raise ResourceError(
                f"there is no room for {size / 1e6:,.0f} MB on their way to Ray ({error}); free "
                "some memory, or set TMPDIR to a larger disk"
            ) from error
        if not (is_kept and in_memory and self._actors_can_open_files()):
            # The store copies the file, so for a moment the value takes its room twice.
            return self.wait(self._request("put", self._dumps(pickled.references), extents, file))
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        reference = super().put(SerializedInFile(path, extents, pickled.references))
        weakref.finalize(reference, file.close).atexit = False
        return reference

    def advertise(self) -> Callable[[], None]:
        def withdraw() -> None:
            if token in self._advertisements and len(self._advertisements) == 1:
                self._stop_advertising()
            self._advertisements.pop(token, None)

        token = object()
        if self.cluster.is_embedded and self.is_alive:
            self._advertisements[token] = next(
                iter(self._advertisements.values()), os.environ.get("RAY_ADDRESS")
            )
            os.environ["RAY_ADDRESS"] = self.cluster.address
        return withdraw

    def fail(self, event: str) -> None:
        super().fail(event)
        self._end()

    def close(self) -> None:
        """End the gateway and all that it has started, and wait until they have gone."""
        atexit.unregister(self.close)
        if self._pid != os.getpid():
            return
        if self.is_alive and self.cluster.address:
            _detach_program_from(self.cluster)
            self.failure = "the program is exiting"
            self._commands.put(("quit",))
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_QUIT_SECONDS)
        self.failure = self.failure or "Ray did not start"
        self._end()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_QUIT_SECONDS)

    def disown(self) -> None:
        """Drop the gateway in a forked child, which would otherwise keep it past the program."""
        self.failure = "this process is a fork of the one that started it; make a new loader"
        self._channel.close()
        self._process.returncode = 0
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _actors_can_open_files(self) -> bool:
        """Return whether all actors run on this machine, and can see this process in /proc."""
        is_near = self.cluster.is_embedded and self._store is not None
        return is_near and os.stat("/proc/self/fd").st_uid == os.geteuid()

    def _while_starting(self, promise: Promise) -> Any:
        try:
            return self.wait(promise, _START_SECONDS)
        except FeedTimeoutError:
            raise ResourceError(f"Ray did not start in {_START_SECONDS:.0f} s") from None
        except (CallError, ValueError) as error:
            raise ResourceError(f"Ray did not start: {brief(error)}") from None

    def _end(self) -> None:
        self._stop_advertising()
        self._store = None
        self._commands.put(None)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._fail_promises()

    def _stop_advertising(self) -> None:
        advertisements, self._advertisements = self._advertisements, {}
        if advertisements and os.environ.get("RAY_ADDRESS") == self.cluster.address:
            del os.environ["RAY_ADDRESS"]
            if (before := next(iter(advertisements.values()))) is not None:
                os.environ["RAY_ADDRESS"] = before

    def _fail_promises(self) -> None:
        for request in list(self._promises):
            if promise := self._promises.pop(request, None):
                promise.set(error=ClusterLostError(self.failure))

    def _request(self, command: str, *arguments: Any) -> Promise:
        promise = self._promises[request := next(self._numbers)] = Promise()
        self._commands.put((command, request, *arguments))
        if self.failure:
            self._fail_promises()
        return promise

    def _dumps(self, value: Any) -> bytes:
        def number_of(each: Any) -> int | None:
            if type(each) is not Handle:
                return None
            if each.session is not self:
                raise ClusterLostError(each.session.failure)
            return each.number

        return channel.dumps(value, number_of)

    def _handle(self, number: int) -> Handle:
        self._pin_until_freed(handle := Handle(self, number), number)
        return handle

    def _pin_until_freed(self, stand_in: Any, number: int) -> None:
        # The callback is no Python function, in which Ctrl-C would be swallowed.
        pin = _Pin(stand_in, self._freed.append)
        pin.number = number
        self._pins[number] = pin

    def _send_commands(self) -> None:
        # The program may have let this signal end it, as tools do whose output is piped.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        # The other thread reports that the gateway has gone, and closes the channel.
        with suppress(OSError, ValueError):
            while self._send_waiting_commands():
                pass

    def _send_waiting_commands(self) -> bool:
        """Send the queued commands together, and return whether more may come."""
        commands: list[Any] = []
        with suppress(queue.Empty):
            commands.append(self._commands.get(timeout=_RELEASE_SECONDS))
        # All commands that name these are in the queue by now, and are sent before the release.
        freed = [self._freed.popleft().number for _ in range(len(self._freed))]
        while not self._commands.empty():
            commands.append(self._commands.get())
        if any(command is None for command in commands):
            return False
        for at, command in enumerate(commands):
            if command[0] == "put":
                with command[-1] as file:
                    self._channel.send([], [file.fileno()])
                commands[at] = command[:-1]
        if commands or freed:
            self._channel.send([*commands, ("release", [self._pins.pop(n).number for n in freed])])
        return True

    def _receive_replies(self) -> None:
        try:
            while True:
                for reply in self._channel.receive():
                    self._on_reply(*reply)
        except EOFError:
            self.fail("one of its processes on this machine has died")
        except BaseException as error:
            self.fail(f"its answer could not be read ({error!r})")
        self._process.wait()
        self._channel.close()

    def _on_reply(
        self, request: int, is_error: bool, data: bytes, extents: list[tuple[int, int]], pin: int
    ) -> None:
        if files := self._channel.files:
            self._map_store(files.popleft(), files.popleft())
        buffers = []
        if extents:
            if (store := self._store) is None:  # The session has ended.
                return
            # Each buffer keeps this array alive, and so the value stays pinned while any is used.
            self._pin_until_freed(whole := np.frombuffer(store, np.uint8), pin)
            buffers = [whole[start : start + size].data for start, size in extents]
        if promise := self._promises.pop(request, None):
            try:
                value = channel.loads(data, self._handle, buffers)
            except Exception as error:
                value, is_error = error, True
            promise.set(None if is_error else value, value if is_error else None)

    def _map_store(self, file: int, connection: int) -> None:
        self._store = mmap.mmap(file, 0, access=mmap.ACCESS_READ)
        os.close(file)
        weakref.finalize(self._store, os.close, connection).atexit = False


def _serialized(value: Any) -> Any:
    return value if type(value) in _PLAIN else Serialized.of(value)


def _nameless_file(in_memory: bool) -> IO[bytes]:
    if sys.platform == "linux" and in_memory:
        return open(os.memfd_create("raydata_feed"), "w+b")
    return tempfile.TemporaryFile()


def _detach_program_from(cluster: Cluster) -> None:
    """Detach the program from an embedded cluster that is about to stop, or Ray would end it."""
    ray: Any = sys.modules.get("ray")
    is_attached = cluster.is_embedded and ray_internals.is_attached()
    if is_attached and ray.get_runtime_context().get_node_id() == cluster.node_id:
        ray.shutdown()

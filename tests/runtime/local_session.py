"""A session with no Ray, in which `serve`, `connect` and `shared=` run inside this process.

The service, its scheduler and the loaders' connections are the real ones. The readers are fakes.
"""

import asyncio
import itertools
import pickle
import threading

from raydata_feed.primitives.waiting import Promise
from raydata_feed.recipe.fingerprint import Fingerprint
from raydata_feed.runtime.cluster.calls import ActorDiedError, Cluster
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.sharing.feed_service import FeedService, RunningFeed
from raydata_feed.runtime.sharing.service_config import ServiceInfo
from raydata_feed.scheduler.hosts import SharedHost
from raydata_feed.scheduler.jobs import WorkerDeath
from raydata_feed.scheduler.length import StepCounter
from raydata_feed.scheduler.pools import InlinePool


class FakeReaders(InlinePool):
    """One reader, which dies on each task whose number is in `deadly_tasks`."""

    depth, is_remote = 4, True

    def __init__(self, program, wake, deadly_tasks):
        super().__init__(program)
        self._program, self._wake, self._deadly_tasks = program, wake, deadly_tasks
        self._tasks, self._reader, self.is_closed = itertools.count(), 0, False

    def idle(self):
        return [self._reader] * len(super().idle())

    def has(self, worker):
        return worker == self._reader

    def resize(self, size):
        self.size = size

    def submit(self, worker, job):
        if next(self._tasks) in self._deadly_tasks:
            super().__init__(self._program)  # The next reader has none of this one's caches.
            self._reader += 1
            self._finished.append((job, WorkerDeath("It was killed.")))
        else:
            super().submit(worker, job)
        self._wake()

    def close(self):
        super().close()
        self.is_closed = True


class LocalSession(Session):
    """An actor's handle is a `FeedService`, and the reference to a call's result is a `Promise`."""

    cluster = Cluster("local", "node", is_embedded=True)
    deadly_tasks = ()

    def __init__(self):
        super().__init__()
        self.services, self.pools, self._hosts, self._killed = {}, [], [], []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, function, *arguments):
        (promise := Promise()).set_by(getattr(self, f"_{function}"), *arguments)
        return promise

    def call(self, handle, method, returns, arguments):
        promise = Promise()
        if handle in self._killed:
            promise.set(error=ActorDiedError("it has died"))
        else:
            future = self._run(getattr(handle, method)(*arguments))
            future.add_done_callback(lambda done: promise.set_by(done.result))
        return [promise]

    def kill(self, handle):
        self._killed.append(handle)
        self.services = {name: own for name, own in self.services.items() if own is not handle}

    def fetch(self, reference):
        return reference if isinstance(reference, Promise) else self.submit("put", reference)

    def close(self):
        async def cancel_all():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.failure = "the test has ended"
        for host in self._hosts:
            host.close()
        self._run(cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _put(self, value):
        return value

    def _find_actor(self, name, namespace):
        return self.services[name]

    def _start_actor(self, kind, options, lease_seconds, is_detached):
        async def start():
            return FeedService(lease_seconds, is_detached, self._start_feed, lambda: None)

        if options["name"] not in self.services:
            self.services[options["name"]] = self._run(start()).result()
        return self.services[options["name"]]

    async def _start_feed(self, config):
        def start_pools(wake):
            self.pools.append(FakeReaders(program, wake, self.deadly_tasks))
            return self.pools[-1], {}

        program = pickle.loads(config.shipment.data, buffers=config.shipment.buffers)
        self._hosts.append(SharedHost(program, start_pools, config.budget, config.world_size))
        info = ServiceInfo(config.world_size, Fingerprint.of(program.recipe))
        return RunningFeed(self._hosts[-1], info, StepCounter(program.recipe))

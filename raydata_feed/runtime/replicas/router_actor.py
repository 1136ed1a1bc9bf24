"""The router's actor: a shell that gives a `ReplicaRouter` Ray actors as its replicas."""

import asyncio
import math
import os
from concurrent.futures import Future
from typing import Any

import ray

from raydata_feed.errors import ResourceError
from raydata_feed.runtime.actor import Actor
from raydata_feed.runtime.cluster import driver, placement
from raydata_feed.runtime.cluster.resources import ReplicaConfig
from raydata_feed.runtime.replicas.handle import StoredResponse
from raydata_feed.runtime.replicas.replica import Replica
from raydata_feed.runtime.replicas.request_queue import Assignment
from raydata_feed.runtime.replicas.router import ReplicaRouter
from raydata_feed.runtime.session import connect
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.worker import Summary

_ReplicaActor: Any = ray.remote(Replica)


class RouterActor(ReplicaRouter):
    def __init__(self, config: ReplicaConfig, shipment: list[Any]) -> None:
        """`shipment` holds one reference to the model. Ray would fetch a bare reference."""
        super().__init__(config, _RayLauncher(config, shipment[0]))

    @ray.method(num_returns=2)
    async def ask(  # type: ignore[override]
        self, student: str, requests: list[Any], key: str, calls: int
    ) -> tuple[StoredResponse | None, Summary | CarriedError]:
        return await super().ask(student, requests, key, calls)


class _RayLauncher:
    """A `ReplicaLauncher` whose replicas are actors that belong to the router's actor."""

    def __init__(self, config: ReplicaConfig, shipment: Any) -> None:
        self._resources, self._shipment = config.resources, shipment
        self._session, self._actors = connect(), f"replica(s) of {config.name}"

    async def require_room(self, count: int) -> None:
        advice = "Ask for fewer, or add them to the cluster"
        await asyncio.to_thread(
            placement.require, self._session, count, self._actors, self._resources, advice
        )

    def start(self, number: int, replicas: int, heartbeat_seconds: float) -> "_RayReplica":
        # Ray would give a replica that holds no CPU one thread.
        cores = min(os.cpu_count() or 1, int(ray.cluster_resources().get("CPU", 1)))
        threads = math.ceil(self._resources.held.get("CPU", 0)) or max(cores // replicas, 1)
        handle = _ReplicaActor.options(
            **placement.options(self._resources),
            runtime_env={"env_vars": {"OMP_NUM_THREADS": str(threads)}},
        ).remote(ray.get_runtime_context().current_actor, number, heartbeat_seconds)
        actor = Actor(handle, self._session).watch(kills=True)
        deadline = placement.StartDeadline(self._session, self._resources)
        return _RayReplica(actor, self._shipment, deadline, self._actors)


class _RayReplica:
    """A `ReplicaProcess` that is a `Replica` actor."""

    def __init__(
        self, actor: Actor, shipment: Any, deadline: placement.StartDeadline, description: str
    ) -> None:
        self._actor, self._shipment = actor, shipment
        self._deadline, self._description = deadline, description

    def ping(self) -> asyncio.Future[None]:
        return _future(self._actor.handle.ping.remote())

    async def check_start(self) -> None:
        if await asyncio.to_thread(self._deadline.has_passed):
            raise ResourceError(self._deadline.explain(1, self._description))

    def load(self) -> asyncio.Future[CarriedError | None]:
        return _future(self._actor.handle.load.remote(self._shipment))

    def answer(self, assignment: Assignment) -> tuple[Any, asyncio.Future[float | CarriedError]]:
        request = assignment.request
        block, outcome = self._actor.handle.answer.remote(
            request.requests, request.key, assignment.first, assignment.stop
        )
        return block, _future(outcome)

    def kill(self) -> None:
        self._actor.kill()


def _future(reference: Any) -> asyncio.Future[Any]:
    """Return a future of the reference's value, which fails with a `CallError`."""

    def copy_outcome(done: Future[Any]) -> None:
        if (error := done.exception()) is None:
            future.set_result(done.result())
        else:
            future.set_exception(driver.translated(error))
            future.exception()  # Otherwise asyncio logs the error of a call that has timed out.

    loop = asyncio.get_running_loop()
    future = loop.create_future()
    reference.future().add_done_callback(lambda done: loop.call_soon_threadsafe(copy_outcome, done))
    return future

"""The service's claims and leases, with a fake host and a fake clock."""

import asyncio
import itertools
from concurrent.futures import Future
from types import SimpleNamespace

from raydata_feed.runtime.sharing.feed_service import CLAIM_SECONDS, FeedService, RunningFeed
from raydata_feed.runtime.sharing.service_config import ServiceConfig
from raydata_feed.scheduler.retry import LeaseExpiredError
from tests.runtime.virtual_time import in_virtual_time, now, skip

LEASE = 30


class FakeHost:
    def __init__(self):
        self.consumers, self.is_closed, self.item = set(), False, "block"
        self._numbers = itertools.count()

    def open(self, *arguments, collate):
        self.consumers.add(number := next(self._numbers))
        return number

    def leave(self, consumer):
        self.consumers.discard(consumer)

    def ask(self, consumer, last_epoch):
        (answer := Future()).set_result(self.item)
        return answer

    def report(self):
        return "report"

    def close(self):
        self.is_closed = True


class Job:
    """A service for two ranks, and what it has started."""

    load_seconds, failures = 1, 0

    def __init__(self, is_detached=True):
        self.hosts, self.is_terminated = [], False
        self.service = FeedService(LEASE, is_detached, self._start, self._terminate, now)

    async def _start(self, config):
        await asyncio.sleep(self.load_seconds)
        if self.failures:
            self.failures -= 1
            raise ImportError("no such module")
        self.hosts.append(FakeHost())
        return RunningFeed(self.hosts[-1], "info", SimpleNamespace(steps=lambda epoch: epoch + 7))

    def _terminate(self):
        self.is_terminated = True

    async def load(self, key="feed", expected_ranks=0):
        return await self.service.load(key, ServiceConfig(None, None, 1, 2, {}, expected_ranks))

    async def join(self, client, key="feed"):
        """Do what a rank does, and return its consumer or the error of its load."""
        if await self.service.claim(key) and (error := await self.load(key)):
            return error.rebuild()
        return await self.service.open(key, client, None, None, None, None)

    async def next(self, client, consumer):
        return (await self.service.next("feed", client, consumer, 0))[0]

    async def send_heartbeats(self, client, seconds, key="feed"):
        for _ in range(seconds // 5):
            await asyncio.sleep(5)
            await self.service.heartbeat(key, client)


@in_virtual_time
async def test_of_ranks_that_come_together_one_sends_the_feed():
    job = Job()
    claims = [asyncio.ensure_future(job.service.claim("feed")) for _ in range(3)]
    info = asyncio.ensure_future(job.service.info("feed"))
    await asyncio.sleep(5)
    assert [each.done() for each in (*claims, info)] == [True, False, False, False]
    await job.load()
    assert await asyncio.gather(*claims, info) == [True, False, False, "info"]


@in_virtual_time
async def test_the_claim_of_a_rank_that_has_died_passes_to_another():
    job = Job()
    assert await job.service.claim("feed")
    assert await job.service.claim("feed")
    assert CLAIM_SECONDS < now() < CLAIM_SECONDS + 1 and not job.is_terminated


@in_virtual_time
async def test_a_load_may_outlast_claims_and_leases():
    job = Job()
    job.load_seconds = 3 * CLAIM_SECONDS
    first = asyncio.ensure_future(job.join("a"))
    await asyncio.sleep(2.5 * LEASE)
    assert not await job.service.claim("feed")
    assert await job.next("a", await first) == "block"
    assert len(job.hosts) == 1 and not job.is_terminated


@in_virtual_time
async def test_after_a_failed_load_the_next_rank_tries_at_once():
    job = Job()
    job.failures = 1
    error, consumer = await asyncio.gather(job.join("a"), job.join("b"))
    assert isinstance(error, ImportError) and await job.next("b", consumer) == "block"
    assert now() < 3


@in_virtual_time
async def test_loads_that_overlap_start_the_feed_once_even_if_the_first_fails():
    job = Job()
    job.failures = 1
    first, *others = await asyncio.gather(job.load(), job.load(), job.load())
    assert isinstance(first.rebuild(), ImportError) and others == [None, None]
    assert len(job.hosts) == 1


@in_virtual_time
async def test_a_silent_rank_loses_its_consumer_and_can_open_another():
    job = Job()
    alive, silent = await job.join("alive"), await job.join("silent")
    await job.send_heartbeats("alive", LEASE - 5)
    assert job.hosts[0].consumers == {alive, silent}
    await job.send_heartbeats("alive", LEASE + 5)
    assert job.hosts[0].consumers == {alive} and await job.next("silent", silent) is None
    assert await job.next("silent", await job.join("silent")) == "block" and len(job.hosts) == 1


@in_virtual_time
async def test_a_service_that_was_held_up_expires_no_lease():
    job = Job()
    consumer = await job.join("a")
    await asyncio.sleep(LEASE + 1)
    skip(10 * LEASE)
    await job.send_heartbeats("a", 2 * LEASE)
    assert await job.next("a", consumer) == "block" and not job.is_terminated


@in_virtual_time
async def test_a_consumer_belongs_to_its_client_and_a_new_one_replaces_it():
    job = Job()
    old, other, new = await job.join("a"), await job.join("b"), await job.join("a")
    assert [await job.next("a", each) for each in (old, other, new)] == [None, None, "block"]
    await job.service.leave("feed", "a", other)
    assert job.hosts[0].consumers == {other, new}
    await job.service.leave("feed", "a", new)
    assert job.hosts[0].consumers == {other}


@in_virtual_time
async def test_the_readers_wait_for_a_late_rank_and_stop_with_the_last():
    job = Job()
    await job.join("early")
    await job.join("early")  # A second consumer is no second rank.
    await job.service.disconnect("feed", "early")
    await asyncio.sleep(LEASE - 5)
    assert await job.next("late", await job.join("late")) == "block"
    await job.service.disconnect("feed", "late")
    assert [host.is_closed for host in job.hosts] == [True]


@in_virtual_time
async def test_ranks_of_other_machines_are_not_waited_for():
    job = Job()
    await job.load(expected_ranks=1)
    await job.join("a")
    await job.service.disconnect("feed", "a")
    assert job.hosts[0].is_closed


@in_virtual_time
async def test_a_detached_service_stops_each_silent_feed_and_then_itself():
    job = Job()
    await job.join("a", "train"), await job.join("a", "validation")
    await job.send_heartbeats("a", 3 * LEASE, "train")
    assert [host.is_closed for host in job.hosts] == [False, True] and not job.is_terminated
    stopped = await job.service.open("validation", "a", None, None, None, None)
    for result in (stopped, await job.service.call("validation", "report")):
        assert isinstance(result.rebuild(), LeaseExpiredError)
    await asyncio.sleep(2 * LEASE)
    assert job.hosts[0].is_closed and job.is_terminated


@in_virtual_time
async def test_a_detached_service_that_gets_no_feed_ends():
    job = Job()
    await asyncio.sleep(LEASE + 1)
    assert job.is_terminated


@in_virtual_time
async def test_a_served_feed_outlasts_its_ranks():
    job = Job(is_detached=False)
    await job.join("closes"), await job.join("dies")
    await job.service.disconnect("feed", "closes")
    await asyncio.sleep(10 * LEASE)
    (host,) = job.hosts
    assert (host.consumers, host.is_closed, job.is_terminated) == (set(), False, False)


@in_virtual_time
async def test_results_and_errors_of_the_host_are_returned():
    job = Job()
    consumer = await job.join("a")
    assert await job.service.next("feed", "a", consumer, 0) == ("block", "report")
    assert await job.service.call("feed", "steps", 1) == 8
    assert isinstance((await job.service.call("feed", "leave")).rebuild(), TypeError)
    job.hosts[0].item = KeyError("no such word")
    assert (await job.next("a", consumer)).rebuild().args == ("no such word",)

"""The router as a plain object, with fake replicas and a fake clock."""

import asyncio
import math
import random

import pytest

import raydata_feed as rf
from raydata_feed.runtime.cluster.calls import ActorDiedError, CallError, ObjectLostError
from raydata_feed.runtime.cluster.resources import ReplicaConfig, Resources
from raydata_feed.runtime.replicas.router import ReplicaRouter
from raydata_feed.scheduler.retry import BlockLostError
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.worker import Summary
from tests.runtime.virtual_time import in_virtual_time, now


class FakeReplica:
    """Its block is the list of the calls that it was given, as (key, number)."""

    def __init__(self, cluster, number):
        self.cluster, self.number = cluster, number
        self.is_dead, self._pending, self._started = False, [], now()
        self._turn = asyncio.Lock()

    def ping(self):
        return self._start(asyncio.sleep(self._started + self.cluster.start_seconds - now()))

    async def check_start(self):
        if now() > self._started + 30:
            raise rf.ResourceError("no room came")

    def load(self):
        return self._start(self.cluster.load(self))

    def answer(self, assignment):
        calls = [(assignment.request.key, n) for n in range(assignment.first, assignment.stop)]
        self.cluster.assignments.append(calls)
        return calls, self._start(self._run(calls))

    def kill(self):
        self.is_dead = True
        for task in self._pending:
            task.cancel()

    async def _run(self, calls):
        async with self._turn:
            began = now()
            for call in calls:
                if error := await self.cluster.call(self, *call):
                    return error
                self.cluster.finished.append((self, *call))
                await self.cluster.router.heartbeat(self.number)
        seconds = now() - began
        if self.cluster.reply_seconds:
            await asyncio.sleep(self.cluster.reply_seconds)
        return seconds

    def _start(self, work):
        def on_done(task):
            if task.cancelled() or task.exception():
                future.set_exception(ActorDiedError("dead") if self.is_dead else task.exception())
                future.exception()
            else:
                future.set_result(task.result())

        future = asyncio.Future()
        self._pending.append(task := asyncio.ensure_future(work))
        task.add_done_callback(on_done)
        if self.is_dead:
            task.cancel()
        return future


class FakeCluster:
    """Loading and each call take a second, unless a test replaces `load` or `call`."""

    room, start_seconds, reply_seconds = math.inf, 0, 0

    def __init__(self, replicas=1, timeout=None, load_timeout=None):
        self.started, self.assignments, self.finished = [], [], []
        config = ReplicaConfig("teacher T", replicas, Resources(), timeout, load_timeout)
        self.router = ReplicaRouter(config, self)

    @property
    def alive(self):
        return [replica for replica in self.started if not replica.is_dead]

    async def require_room(self, count):
        if len(self.alive) + count > self.room:
            raise rf.ResourceError(f"{count} more do not fit")

    def start(self, number, replicas, heartbeat_seconds):
        self.started.append(FakeReplica(self, number))
        return self.started[-1]

    async def load(self, replica):
        await asyncio.sleep(1)

    async def call(self, replica, key, number):
        await asyncio.sleep(1)

    async def ask(self, key, calls=1, student="student"):
        """Check that the response has each call once and in order, and return its summary."""
        response, summary = await self.router.ask(student, [None], key, calls)
        raise_carried(summary)
        assert [call for block in response.blocks for call in block] == [
            (key, number) for number in range(calls)
        ]
        return summary


def raise_carried(result):
    if isinstance(result, CarriedError):
        raise result.rebuild()


async def die(replica):
    replica.kill()
    await asyncio.sleep(1)


@in_virtual_time
async def test_replicas_start_with_the_first_request_and_share_its_calls():
    cluster = FakeCluster(3)
    assert await cluster.router.resize(2) is None
    await asyncio.sleep(100)
    assert not cluster.started
    summary, _ = await asyncio.gather(cluster.ask("a", 6), cluster.ask("b", 4))
    assert (len(cluster.started), now()) == (2, 100 + 1 + 5)
    assert (summary.seconds, summary.replicas, summary.warning) == (6, 2, "")


@in_virtual_time
async def test_students_take_turns_and_each_is_answered_in_order():
    cluster = FakeCluster()
    asked = [("a", 3, "greedy"), ("b", 2, "greedy"), ("c", 2, "greedy"), ("x", 2, "modest")]
    await asyncio.gather(*(cluster.ask(*each) for each in asked))
    assert "".join(key for _, key, _ in cluster.finished) == "axaxabbcc"


@in_virtual_time
async def test_quick_calls_are_assigned_together_but_every_replica_gets_some():
    cluster = FakeCluster(2)
    cluster.call = lambda *_: asyncio.sleep(1 / 64)
    await cluster.ask("first", 2)
    await cluster.ask("long", 128)
    await cluster.ask("short", 10)
    assert list(map(len, cluster.assignments)) == [1, 1, 32, 32, 32, 32, 5, 5]


@pytest.mark.parametrize(
    ("replicas", "seconds", "waits"), [(1, 1 / 8, 1), (1, 1 / 2, 6), (2, 1 / 8, 3)]
)
@in_virtual_time
async def test_only_a_lone_replica_with_brief_work_gets_the_next_early(replicas, seconds, waits):
    cluster = FakeCluster(replicas)
    cluster.call, cluster.reply_seconds = lambda *_: asyncio.sleep(seconds), 1 / 64
    await cluster.ask("first")
    began = now()
    await asyncio.gather(*map(cluster.ask, "abcdef"))
    assert now() - began == 6 / replicas * seconds + waits / 64
    assert "".join(key for _, key, _ in cluster.finished[1:]) == "abcdef"


@in_virtual_time
async def test_a_request_that_comes_during_brief_work_is_sent_at_once():
    cluster = FakeCluster()
    cluster.call = lambda *_: asyncio.sleep(1 / 8)
    await cluster.ask("first")
    asked = []
    for key in "abc":
        asked.append(asyncio.ensure_future(cluster.ask(key)))
        await asyncio.sleep(1 / 64)
    assert cluster.assignments[1:] == [[("a", 0)], [("b", 0)]]
    await asyncio.gather(*asked)


@in_virtual_time
async def test_an_answer_that_is_lost_as_the_next_rows_kill_the_replica_is_made_again():
    cluster = FakeCluster()
    cluster.call = lambda replica, key, _: die(replica) if key == "bad" else asyncio.sleep(1 / 8)
    cluster.reply_seconds = 1 / 64
    await cluster.ask("first")
    good, bad = await asyncio.gather(*map(cluster.ask, ["good", "bad"]), return_exceptions=True)
    assert good.spent.counts["replica_deaths"] == 1 and "died 4 times" in str(bad)


@in_virtual_time
async def test_rows_that_have_killed_a_replica_run_alone_and_before_later_ones():
    cluster = FakeCluster()
    cluster.call = lambda replica, key, _: die(replica) if key == "!" else asyncio.sleep(1 / 8)
    await cluster.ask("first")
    await asyncio.gather(*map(cluster.ask, "!xy"), return_exceptions=True)
    assert "".join(calls[0][0] for calls in cluster.assignments[1:]) == "!x!!!xy"
    assert len(cluster.started) == 5


@in_virtual_time
async def test_a_spare_replica_finishes_the_work_that_it_got_early():
    cluster = FakeCluster()
    cluster.call = lambda replica, key, _: asyncio.sleep(4 if key in "ac" else 1 / 8)
    await cluster.ask("first")
    asked = asyncio.gather(*map(cluster.ask, "abc"))
    await asyncio.sleep(1 / 8)
    for replicas in (2, 1):
        await cluster.router.resize(replicas)
    await asked
    assert cluster.assignments[1:] == [[(key, 0)] for key in "abc"]


@pytest.mark.parametrize("seed", range(40))
@in_virtual_time
async def test_brief_work_fails_only_for_its_own_fault(seed):
    async def call(replica, key, number):
        if key.startswith("kills"):
            await die(replica)
        await asyncio.sleep(999 if key.startswith("hangs") else 1 / 32)

    def pause():
        return asyncio.sleep(rng.randrange(256) / 256)  # Rounding would stall the fake clock.

    async def ask(key):
        await pause()
        return await cluster.ask(key, rng.randint(1, 3), rng.choice("xy"))

    async def resize():
        for replicas in (rng.randint(1, 2), 1):
            await pause()
            await cluster.router.resize(replicas)

    rng, cluster = random.Random(seed), FakeCluster(timeout=20)
    cluster.call = call
    await cluster.ask("first")
    kinds = rng.choices(["good", "kills", "hangs"], [8, 1, 1], k=20)
    asked = (ask(f"{kind} {number}") for number, kind in enumerate(kinds))
    _, *outcomes = await asyncio.gather(resize(), *asked, return_exceptions=True)
    for kind, outcome in zip(kinds, outcomes, strict=True):
        wanted = {"good": Summary, "kills": rf.TeacherError, "hangs": TimeoutError}[kind]
        assert isinstance(outcome, wanted)
        assert kind != "good" or outcome.spent.counts["replica_deaths"] == 0
    calls = [(key, number) for _, key, number in cluster.finished]
    assert len(calls) == len(set(calls))


@in_virtual_time
async def test_a_response_is_in_order_although_its_first_call_ends_last():
    cluster = FakeCluster(2)
    cluster.call = lambda replica, key, number: asyncio.sleep(1 if number else 9)
    await cluster.ask("a", 4)
    assert [number for *_, number in cluster.finished] == [1, 2, 3, 0]


@in_virtual_time
async def test_a_dead_replica_is_replaced_and_only_its_calls_run_again():
    cluster = FakeCluster(2)
    asyncio.get_running_loop().call_later(2.5, lambda: cluster.started[0].kill())
    summary = await cluster.ask("a", 10)
    assert summary.spent.counts["replica_deaths"] == 1
    assert (len(cluster.started), len(cluster.alive), len(cluster.assignments)) == (3, 2, 11)


@in_virtual_time
async def test_rows_that_kill_four_replicas_fail_their_request_and_no_other():
    cluster = FakeCluster()
    cluster.call = lambda replica, key, _: die(replica) if key == "bad" else asyncio.sleep(1)
    other = asyncio.ensure_future(cluster.ask("good", 5, "other"))
    with pytest.raises(rf.TeacherError, match="teacher T died 4 times in a row on the same rows"):
        await cluster.ask("bad")
    assert (await other).spent.counts["replica_deaths"] == 0
    assert (len(cluster.started), len(cluster.alive)) == (5, 1)


@in_virtual_time
async def test_replicas_that_died_together_count_as_one_death_of_the_rows():
    cluster = FakeCluster(6)
    await cluster.router.prepare()
    for replica in cluster.started:
        replica.kill()
    assert (await cluster.ask("a")).spent.counts["replica_deaths"] > 4


@in_virtual_time
async def test_a_call_that_hangs_meets_the_timeout_and_its_replica_is_replaced():
    cluster = FakeCluster(timeout=20)
    cluster.call = lambda replica, key, _: asyncio.sleep(999 if key == "hangs" else 1)
    with pytest.raises(TimeoutError, match="teacher T did not answer a call within timeout=20 s"):
        await cluster.ask("hangs")
    assert 1 + 20 <= now() <= 1 + 22
    await cluster.ask("good")
    assert [replica.is_dead for replica in cluster.started] == [True, False]


@in_virtual_time
async def test_heartbeats_let_an_assignment_take_longer_than_the_timeout():
    cluster = FakeCluster(timeout=20)
    cluster.call = lambda replica, key, _: asyncio.sleep(19 if key == "slow" else 0.001)
    await cluster.ask("quick")
    assert (await cluster.ask("slow", 10)).seconds == pytest.approx(190)
    assert list(map(len, cluster.assignments)) == [1, 10]


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        (CarriedError.of(KeyError("bad row")), KeyError, "bad row"),
        (ObjectLostError("node gone"), BlockLostError, "T could not get its rows: node gone"),
        (CallError("unreadable"), rf.TeacherError, "T could not get its rows: unreadable"),
    ],
    ids=["model", "lost rows", "ray"],
)
@in_virtual_time
async def test_an_error_ends_its_request_and_leaves_the_replica_running(fault, kind, text):
    async def call(replica, key, number):
        if key == "bad" and isinstance(fault, Exception):
            raise fault
        return fault if key == "bad" else None

    cluster = FakeCluster()
    cluster.call = call
    with pytest.raises(kind, match=text):
        await cluster.ask("bad", 5)
    await cluster.ask("good")
    assert cluster.assignments == [[("bad", 0)], [("good", 0)]] and len(cluster.started) == 1


@in_virtual_time
async def test_a_student_that_withdraws_gets_no_more_calls():
    cluster = FakeCluster()
    leaving = asyncio.ensure_future(cluster.ask("a", 50, "leaving"))
    staying = asyncio.ensure_future(cluster.ask("b", 5, "staying"))
    await asyncio.sleep(1.5)
    await cluster.router.withdraw("leaving")
    with pytest.raises(rf.TeacherError, match="the student has left"):
        await leaving
    await staying
    assert "".join(key for _, key, _ in cluster.finished) == "abbbbb"


async def no_weights(replica):
    return CarriedError.of(FileNotFoundError(2, "no weights"))


@pytest.mark.parametrize(
    ("fault", "kind", "text", "starts"),
    [
        ({"load": no_weights}, FileNotFoundError, "no weights", 2),
        ({"load": die}, rf.TeacherError, "teacher T died 4 times as it loaded", 8),
        ({"load": lambda _: asyncio.sleep(99)}, TimeoutError, "within load_timeout=9 s", 2),
        ({"room": 1}, rf.ResourceError, "2 more do not fit", 0),
        ({"start_seconds": 999}, rf.ResourceError, "no room came", 2),
    ],
    ids=["raises", "dies", "hangs", "no room", "never starts"],
)
@in_virtual_time
async def test_a_failed_start_reaches_all_callers_and_the_next_request_tries_again(
    fault, kind, text, starts
):
    cluster = FakeCluster(2, load_timeout=9)
    vars(cluster).update(fault)
    asked = [cluster.ask("a"), cluster.ask("b", student="other")]
    errors = await asyncio.gather(*asked, return_exceptions=True)
    assert (len(cluster.started), cluster.alive) == (starts, [])
    for error in (*errors, (await cluster.router.prepare()).rebuild()):
        assert isinstance(error, kind) and text in str(error)
    delattr(cluster, *fault)
    assert (await cluster.ask("a", 4)).warning == "" and len(cluster.alive) == 2


@in_virtual_time
async def test_if_one_replica_cannot_load_the_others_go_on_with_a_warning():
    cluster = FakeCluster(2)
    cluster.load = lambda own: no_weights(own) if own is cluster.started[0] else asyncio.sleep(1)
    warning = (await cluster.ask("a", 3)).warning
    assert "teacher T goes on with a replica less: FileNotFoundError" in warning


@in_virtual_time
async def test_a_resize_in_mid_request_loses_and_repeats_no_call():
    cluster = FakeCluster()
    asked = asyncio.ensure_future(cluster.ask("a", 40))
    await asyncio.sleep(3.5)
    assert await cluster.router.resize(3) is None and now() == 4.5
    await asyncio.sleep(3.25)
    assert await cluster.router.resize(1) is None and len(cluster.alive) == 3
    assert (await asked).replicas == 1 and len(cluster.alive) == 1
    assert len(cluster.assignments) == 40
    assert {replica for replica, *_ in cluster.finished} == set(cluster.started)
    assert {replica for replica, *_ in cluster.finished[-15:]} == set(cluster.alive)


@pytest.mark.parametrize(
    ("fault", "kind"), [({"room": 2}, rf.ResourceError), ({"load": no_weights}, FileNotFoundError)]
)
@in_virtual_time
async def test_a_resize_that_fails_changes_nothing(fault, kind):
    cluster = FakeCluster()
    asked = asyncio.ensure_future(cluster.ask("a", 9))
    await asyncio.sleep(2)
    vars(cluster).update(fault)
    with pytest.raises(kind):
        raise_carried(await cluster.router.resize(3))
    assert (await asked).warning == "" and await cluster.router.replicas() == 1
    assert cluster.alive == cluster.started[:1]

"""The default number of readers, and the default budget."""

import time

import pytest

from raydata_feed.runtime.cluster.calls import Cluster, Node
from raydata_feed.runtime.cluster.resources import Resources
from raydata_feed.runtime.readers import sizing
from raydata_feed.worker.worker import Summary
from tests.promises import numbers
from tests.scheduler.fakes import Bench, FakeClock

MIB, GIB = 2**20, 2**30
EMBEDDED, OTHER = Cluster("", "", is_embedded=True), Cluster("", "", is_embedded=False)


def node(cpus=64, free=None, store=0):
    total = {"CPU": cpus, "object_store_memory": store}
    return Node("", True, {}, total | {"CPU": cpus if free is None else free}, total)


def test_the_most_readers_follow_the_cores_that_a_rank_may_use(monkeypatch):
    def most(cluster, nodes, cpus, pools=1):
        return sizing.most_readers(cluster, nodes, Resources({"CPU": cpus}), pools)

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96), raising=False)
    assert [most(EMBEDDED, [node(cpus)], 0) for cpus in (2, 64, 192)] == [2, 64, 96]
    assert [most(EMBEDDED, [node(cpus)], 0, pools=8) for cpus in (2, 64)] == [1, 8]
    assert [most(OTHER, [node(free=40)] * count, 1) for count in (0, 1, 3, 99)] == [1, 20, 60, 128]


def size_after_a_while(needed, task_seconds, most=60, memory=None, reader_bytes=0):
    """The consumer takes as much as `needed` readers make, and tasks end evenly."""
    clock, size = FakeClock(), sizing.FIRST_READERS
    growth = sizing.Growth(most, memory, clock)
    for _ in range(3000):
        clock.now += task_seconds / min(size, needed)
        size = growth.size_after(Summary(seconds=task_seconds, reader_bytes=reader_bytes), size)
    return size


@pytest.mark.parametrize("task_seconds", [0.05, 30])
def test_a_pool_grows_only_while_it_is_busy_and_has_room(task_seconds):
    sizes = [size_after_a_while(needed, task_seconds) for needed in (0.5, 6, 10, 14, 500)]
    assert sizes == [8, 8, 16, 32, 60]
    assert size_after_a_while(500, task_seconds, memory=100 * GIB, reader_bytes=1792 * MIB) == 25
    assert size_after_a_while(500, task_seconds, memory=GIB) == 8


def test_the_default_budget_fits_the_store():
    assert [sizing.default_budget(n, 1, 0) // MIB for n in (1, 2, 14)] == [256, 256, 1792]
    assert sizing.default_budget(2, 8, 100 * GIB) == 2 * GIB
    assert sizing.default_budget(60, 8, 400 * MIB) == 100 * MIB
    nodes = [node(store=size * GIB) for size in (9, 0, 1, 4)]
    assert [sizing.store_bytes(OTHER, nodes, n) // GIB for n in (1, 2, 50)] == [1, 5, 14]
    assert sizing.store_bytes(Cluster("", "", False, store_bytes=2 * GIB), nodes, 50) == 2 * GIB


def test_a_real_pool_grows_and_changes_no_batch(monkeypatch):
    def slow(row):
        time.sleep(0.002)
        return row

    monkeypatch.setattr(sizing, "FIRST_READERS", 1)
    monkeypatch.setattr(sizing, "_BUSY_SECONDS", 0.1)
    monkeypatch.setattr(sizing, "_BUSY_SHARE", 0.01)
    monkeypatch.setattr(sizing, "most_readers", lambda *_: 2)
    reported, size_after = [], sizing.Growth.size_after
    monkeypatch.setattr(
        sizing.Growth,
        "size_after",
        lambda *given: reported.append(given[1].reader_bytes) or size_after(*given),
    )
    with numbers(4000).map(slow).batch(8).loader() as loader:
        for step, batch in enumerate(loader):
            assert batch["n"].tolist() == list(range(8 * step, 8 * step + 8))
            if step % 8 == 0 and loader.stats()["readers"] == 2:
                break
        else:
            raise AssertionError("the pool did not grow")
    assert 16 * MIB < reported[0] < 2 * GIB


@pytest.mark.parametrize(("options", "wanted"), [({}, [2, 30]), ({"budget": 50_000}, [3, 3])])
def test_a_scheduler_follows_its_pools_budget_unless_it_has_its_own(options, wanted):
    bench = Bench(numbers(10**5).batch(1000), readers=14, **options)
    bench.pool.budget, ahead = 40_000, []
    cursor = bench.open()
    for budget in 40_000, 10**7:
        bench.pool.budget = budget
        for _ in range(30):  # The first blocks are posted before their size is known.
            block = bench.next(cursor)
        bench.settle()
        ahead.append(bench.scheduler.nbytes // block.nbytes)
    assert ahead == wanted

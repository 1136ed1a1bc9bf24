"""A mix whose windows cannot fit in memory is refused before the first batch."""

import re
import resource
from types import SimpleNamespace

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.primitives import memory
from raydata_feed.runtime.cluster.calls import Node
from raydata_feed.runtime.cluster.placement import node_memory
from raydata_feed.runtime.cluster.resources import Resources
from tests.promises import numbers, write_parquet

MIB, FEEDS = 2**20, 4
pytestmark = pytest.mark.filterwarnings("ignore:the shuffle's window", "ignore:.*too few to mix")


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Return a function that puts this process in a made-up cgroup with these files."""

    def enter(groups, files):
        for name, text in {"own": groups, **files}.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "cgroup/own")
    monkeypatch.setattr(memory, "_GROUPS_ROOT", tmp_path / "cgroup")
    return enter


@pytest.fixture
def one_mib(cgroup):
    cgroup("0::/", {"memory.max": MIB})


@pytest.fixture
def path(tmp_path):
    """It holds half a MiB in 32 row groups, nearly all of it in the field `ids`."""
    ids = list(np.random.default_rng(0).integers(2**40, size=(512, 128)))
    return write_parquet(tmp_path / "a.parquet", {"n": np.arange(512), "ids": ids}, 16)


def shard(number):
    return ({"n": n, "ids": np.full(128, n)} for n in range(512))


def mix(feed, feeds=FEEDS, rows=256):
    return rf.mix([feed] * feeds, [1] * feeds, rows)


def first(feed, **options):
    return next(iter(feed.batch(8).loader(0, **options)))


MIXES = {
    "files": lambda path, **w: mix(rf.read_parquet(path)).shuffle(**w),
    "own shuffles": lambda path, **w: mix(rf.read_parquet(path).shuffle(**w)),
    "nested": lambda path, **w: mix(mix(rf.read_parquet(path), 2), 2).shuffle(**w),
    "packed": lambda path, **w: mix(rf.read_parquet(path).pack("ids", 256)).shuffle(**w),
    "then packed": lambda path, **w: mix(rf.read_parquet(path)).pack("ids", 256).shuffle(**w),
    "selected": lambda path, **w: mix(rf.read_parquet(path).select("ids")).shuffle(**w),
    "generators": lambda path, **w: mix(rf.from_generator(shard, [0])).shuffle(**w),
}


@pytest.mark.parametrize("kind", MIXES)
def test_the_refusal_names_a_window_that_works(kind, path, one_mib):
    with pytest.raises(rf.ResourceError, match=r"\(cgroup\) has 1.0 MiB") as refusal:
        first(MIXES[kind](path))
    advised = int(re.search(r"window_bytes=(\w+)", str(refusal.value))[1])
    assert MIB // 256 <= advised <= MIB // 4 // FEEDS // 2
    assert sum(b.num_rows for b in MIXES[kind](path, window_bytes=advised).batch(8).loader(0)) > 99


FITTING = {
    "smaller than their windows": lambda path: mix(rf.read_parquet(path).take(32), 20),
    "a narrow field": lambda path: mix(rf.read_parquet(path).select("n")),
    "filters=": lambda path: mix(rf.read_parquet(path, filters=[("n", "in", range(0, 512, 16))])),
    "a take after a filter": lambda path: mix(rf.read_parquet(path).filter(bool).take(20)),
    "weights of 0": lambda path: rf.mix([rf.read_parquet(path)] * 4, [1, 0, 0, 0]),
    "arrays": lambda path: mix(rf.from_arrays({"x": np.zeros((512, 512))})),
    "short generators": lambda path: mix(rf.from_generator(shard, [0]).take(20)),
    "cached": lambda path: mix(rf.read_parquet(path).map(lambda s: {"n": s["n"]}).cache()),
}


@pytest.mark.parametrize("kind", FITTING)
def test_a_mix_that_fits_is_read_however_large_its_windows_may_be(kind, path, one_mib):
    assert first(FITTING[kind](path).shuffle(window_bytes=2**50)).num_rows == 8


def numbers_only(sample):
    return [{"n": sample["n"]}]


def test_the_windows_before_a_flat_map_count_once(path, one_mib):
    files = rf.read_parquet(path)
    assert first(mix(files.flat_map(numbers_only), 1).shuffle()).num_rows == 8
    assert first(mix(files.flat_map(numbers_only).cache()).shuffle()).num_rows == 8
    with pytest.raises(rf.ResourceError, match="windows for each of 3 feed"):
        first(rf.mix([files] * 4, [0, 1, 1, 1], 99).flat_map(numbers_only).shuffle())


def test_the_spans_of_a_shuffled_flat_map_count(cgroup):
    cgroup("0::/", {"memory.max": 12 * MIB})
    clips = numbers(64).flat_map(lambda sample: [{"clip": np.zeros(2**11)}] * 2)
    assert first(mix(clips)).num_rows == 8
    with pytest.raises(rf.ResourceError, match="holds up to 2 spans for each of 4") as refusal:
        first(mix(clips).shuffle())
    advised = int(re.search(r"window_bytes=(\w+)", str(refusal.value))[1])
    assert first(mix(clips).shuffle(window_bytes=advised)).num_rows == 8


def test_chunks_that_cannot_fit_are_refused_with_other_advice(path, one_mib):
    with pytest.raises(rf.ResourceError, match=r"No window_bytes .* smaller row groups"):
        first(mix(rf.read_parquet(path), 40).shuffle())


def test_writing_is_refused_and_leaves_nothing(path, one_mib, tmp_path):
    with pytest.raises(rf.ResourceError, match="window_bytes="):
        MIXES["files"](path).write_recordio(tmp_path / "out", num_workers=0)
    assert not list(tmp_path.glob("out/*"))


def test_len_holds_no_windows_and_is_not_refused(path, one_mib):
    assert len(MIXES["files"](path).batch(budget=1024, weight="ids").loader(0)) == 32


def test_the_ranks_of_one_machine_divide_its_memory(path, cgroup, monkeypatch):
    cgroup("0::/", {"memory.max": 4 * MIB})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert first(MIXES["files"](path), world_size=1).num_rows == 8
    with pytest.raises(rf.ResourceError, match="each of the 4 ranks"):
        first(MIXES["files"](path), rank=0, world_size=8)


def test_readers_are_refused_too(path, one_mib):
    with MIXES["files"](path).batch(8).loader(1) as loader:
        for _ in range(2):
            with pytest.raises(rf.ResourceError, match="window_bytes="):
                next(iter(loader))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": MIB}),
        ("4:memory:/job\n3:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": MIB}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": MIB}),
    ],
)
def test_the_least_limit_of_the_cgroups_counts(groups, files, cgroup):
    cgroup(groups, files)
    assert memory.machine_memory().nbytes == MIB


def test_with_no_cgroup_the_machine_or_a_ulimit_counts(cgroup, monkeypatch):
    assert memory.machine_memory().owner == "this machine"
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (MIB, resource.RLIM_INFINITY))
    assert memory.process_memory().nbytes == MIB < memory.machine_memory().nbytes


def test_on_a_cluster_the_largest_node_that_can_run_a_reader_counts():
    def node(cpus, heap, is_alive=True):
        return Node("", is_alive, {}, {}, {"CPU": cpus, "memory": heap, "object_store_memory": 3})

    nodes, reader = [node(0, 90), node(2, 80, False), node(2, 7), node(2, 5)], Resources({"CPU": 1})
    assert node_memory(SimpleNamespace(ask=lambda _: nodes), reader).nbytes == 10
    assert node_memory(SimpleNamespace(ask=lambda _: nodes[:2]), reader) is None

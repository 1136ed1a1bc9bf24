"""A cluster of three nodes, which a program of its own keeps, and jobs that attach to it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.processes import importing_tests, is_running, run_python, wait_until, write_script
from tests.promises import epochs, numbers, record

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several nodes need Linux")

NODES = """
    import sys
    from tests.nodes import cluster_with_head

    with cluster_with_head(num_cpus=0, num_gpus=1, labels={"role": "trainer"}) as cluster:
        cluster.add_node(num_cpus=2, labels={"role": "reader"}, resources={"disk": 1}, wait=False)
        cluster.add_node(num_cpus=2, num_gpus=1, labels={"role": "teacher"})
        print(cluster.address, flush=True)
        sys.stdin.read()
"""

PLACING = """
    import os, time
    import pytest, ray
    import raydata_feed as rf
    from raydata_feed.runtime.cluster import placement

    def role():
        return ray.get_runtime_context().get_node_labels()["role"]

    def sign(row):
        time.sleep(0.01)
        return {**row, "reader": role()}

    def roles(loader, field, wanted):
        seen = set()
        for batch in loader:
            if (seen := seen | set(batch[field])) >= wanted:
                return seen

    def load():
        where = f"{role()} {os.environ['CUDA_VISIBLE_DEVICES']}"
        return lambda batch: {"teacher": [where] * batch.num_rows}

    rows = rf.from_arrays({"n": list(range(10_000))}).map(sign)
    teacher = rf.Teacher(load, ["n"], version=1, num_gpus=1, labels={"role": "!trainer"})
    with rows.distill(teacher).batch(10).serve("feed", 1, 2), rf.connect("feed") as loader:
        assert roles(loader, "reader", {"reader", "teacher"}) == {"reader", "teacher"}
        assert roles(loader, "teacher", {"teacher 0"}) == {"teacher 0"}
    feed = rows.batch(10)
    with feed.loader(2, reader_resources={"disk": 0.5}) as loader:
        assert roles(loader, "reader", {"reader"}) == {"reader"}
        ray.init()  # The loader keeps its gateway, on the same cluster.
        while ray.available_resources().get("disk"):
            time.sleep(0.1)
        placement._WAIT_SECONDS = placement._RETURN_SECONDS = 0.5
        with pytest.raises(rf.ResourceError, match="short"):
            loader.resize(3)
        assert loader.stats()["readers"] == 2 and next(iter(loader)).num_rows == 10
    while [ray.available_resources().get(name) for name in ("CPU", "GPU")] != [4, 2]:
        time.sleep(0.1)
    with pytest.raises(rf.ResourceError, match=r"'role': 'writer'.*the cluster has none"):
        feed.serve("feed", 2, reader_labels={"role": "writer"})
    with pytest.raises(rf.ResourceError, match=r"need 3 CPU on nodes .*'reader'.*: 1 CPU short"):
        list(feed.loader(3, reader_labels={"role": "reader"}))
    with pytest.raises(rf.ResourceError, match="no node has over 2: 1 CPU short"):
        rows.write_recordio("shards", num_workers=1, worker_cpus=3)
    with pytest.raises(rf.ResourceError, match="of teacher load .*need 2 GPU on .*1 GPU short"):
        away = {"role": "teacher"}
        rf.Teacher(load, ["n"], version=1, replicas=2, num_gpus=1, labels=away).start()
"""

DRIVER = """
    import sys
    import raydata_feed as rf

    teacher = rf.Teacher(lambda: lambda batch: {"m": batch["n"]}, ["n"], version=1)
    with rf.from_arrays({"n": [1, 2]}).distill(teacher).batch(2).serve("feed", 1, 1):
        print(len(list(rf.connect("feed"))), flush=True)
        sys.stdin.read()
"""

RANKS = """
    import json, sys
    import pytest
    import raydata_feed as rf
    from raydata_feed.runtime.cluster import watchdog

    watchdog.ROUND_SECONDS = 0.5
    feed = rf.from_arrays({"n": list(range(2000))}).shuffle().batch(20)
    with feed.serve("feed", 2, 1, prefetch_bytes=1000):
        loaders = [rf.connect("feed", rank) for rank in range(2)]
        ranks = list(map(iter, loaders))
        print(len(list(map(next, ranks))), flush=True)
        sys.stdin.readline()
        for steps in ranks:
            with pytest.raises(rf.ReaderError, match="has died with its job or cluster"):
                list(steps)
    print(json.dumps([loader.state_dict() for loader in loaders]), flush=True)
"""


@contextmanager
def started(folder, name, code, **settings):
    """The process, and its first line."""
    command, pipe = [sys.executable, write_script(folder, code, name)], subprocess.PIPE
    with psutil.Popen(command, stdin=pipe, stdout=pipe, text=True, **settings) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            kill(process)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def actors_of(cluster):
    actors = {}
    for process in cluster.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = "".join(process.cmdline()[:1]).split(".")[0]
            if title.startswith("ray::") and "Agent" not in title and title != "ray::IDLE":
                actors[process.pid] = title.removeprefix("ray::")
    return actors


def test_placement_then_a_killed_driver_then_the_clusters_death(tmp_path):
    """In one test, since the nodes take long to start."""
    with started(tmp_path, "nodes.py", NODES, env=importing_tests()) as (cluster, address):
        job = {"cwd": tmp_path, "env": os.environ | {"RAY_ADDRESS": address}}
        run_python(write_script(tmp_path, PLACING), **job)
        wait_until(lambda: not actors_of(cluster))

        with started(tmp_path, "driver.py", DRIVER, **job) as (driver, steps):
            actors = actors_of(cluster)
            assert steps == "1"
            assert sorted(actors.values()) == ["Reader", "Replica", "RouterActor", "ServiceActor"]
            driver.kill()
            wait_until(lambda: not any(map(is_running, actors)))

        with started(tmp_path, "ranks.py", RANKS, **job) as (ranks, count):
            assert count == "2"
            kill(cluster)
            output, _ = ranks.communicate("\n", timeout=50)
    feed = numbers(2000).shuffle().batch(20)
    for rank, state in enumerate(json.loads(output.splitlines()[-1])):
        with feed.loader(0, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            assert 1 <= loader.step < 100
            rest = epochs(feed, rank=rank, world_size=2)[loader.step :]
            assert list(map(record, loader)) == rest


def test_kills_at_random_moments_change_no_batch_and_no_shard(request):
    script = request.config.rootpath / "benchmarks" / "faults.py"
    assert "1 of 1 runs had all their kills, and equal" in run_python(script, "--runs", 1).stdout

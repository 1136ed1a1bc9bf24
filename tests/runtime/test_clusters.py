"""Each test runs a program of its own, since it is about how that program meets Ray."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

import raydata_feed as rf
from raydata_feed.primitives.waiting import in_thread
from raydata_feed.runtime.cluster import startup
from tests.processes import importing_tests, is_running, run_python, wait_until, write_script


def test_the_embedded_cluster_is_quiet_private_and_gone_at_exit(tmp_path):
    write_script(tmp_path, "def double(row): return {'n': row['n'] * 2}", "beside.py")
    script = write_script(
        tmp_path,
        """
        import json, signal, psutil
        import raydata_feed as rf
        from beside import double

        def plus_one(row):
            return {"n": row["n"] + 1}

        def has_token_auth(batch):
            from ray._private.authentication.authentication_utils import is_token_auth_enabled
            return is_token_auth_enabled()

        signal.signal(signal.SIGTERM, plus_one)
        feed = rf.from_arrays({"n": [1, 2]}).map(double).map(plus_one).batch(2)
        train, validation = feed.loader(3), feed.loader()
        values = [(a["n"] + b["n"]).tolist() for a, b in zip(train, validation)]

        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        raylet = next(p for p in family if p.name() == "raylet")
        print(json.dumps({
            "values": values,
            "pids": [p.pid for p in family],
            "listening": [
                c.laddr.ip for p in family if p.status() != "zombie"
                for c in p.net_connections() if c.status == "LISTEN"
            ],
            "dashboard": any("dashboard.py" in " ".join(p.cmdline()) for p in family),
            "usage": raylet.environ()["RAY_USAGE_STATS_ENABLED"],
            "auth": next(iter(feed.loader(1, collate=has_token_auth))),
            "handler": signal.getsignal(signal.SIGTERM) is plus_one,
        }))
        """,
    )
    environment = dict(os.environ)
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        del environment[name]
    result = run_python(script, cwd="/", env=environment)
    seen = json.loads(result.stdout)
    assert seen["values"] == [[6, 10]]
    assert {ip.removeprefix("::ffff:") for ip in seen["listening"]} == {"127.0.0.1"}
    assert (seen["dashboard"], seen["usage"], seen["auth"], seen["handler"]) == (
        False,
        "0",
        True,
        True,
    )
    assert [line for line in result.stderr.splitlines() if "authentication token" not in line] == []
    assert not any(map(is_running, seen["pids"]))


def test_a_module_beside_the_script_reaches_a_reader_that_cannot_see_the_file(
    tmp_path, same_cluster
):
    (tmp_path / "tools").mkdir()
    write_script(tmp_path, "FACTOR = 3", "tools/constants.py")
    write_script(
        tmp_path,
        """
        from tools.constants import FACTOR
        def scale(row): return {"n": row["n"] * FACTOR}
        """,
        "beside.py",
    )
    script = write_script(
        tmp_path,
        """
        import os, shutil
        import raydata_feed as rf
        from beside import scale

        loader = rf.from_arrays({"n": [1, 2]}).map(scale).batch(2).loader(1)
        os.remove("beside.py")
        shutil.rmtree("tools")
        print(next(iter(loader))["n"].tolist())
        """,
    )
    assert run_python(script, cwd=tmp_path, env=same_cluster).stdout.strip() == "[3, 6]"


def test_a_killed_driver_leaves_nothing_and_a_rerun_works(tmp_path):
    """The rerun is typed as into a notebook, and its cluster is started by a thread that ends."""
    cell = """if True:
        import threading, time
        import raydata_feed as rf
        OFFSET = 10
        class Add:
            def __call__(self, row):
                return {"n": row["n"] + OFFSET}
        loader = rf.from_arrays({"n": [1, 2]}).map(Add).batch(2).loader(1)
        thread = threading.Thread(target=list, args=(loader,))
        thread.start(); thread.join(); time.sleep(1)
        print(next(iter(loader))["n"].tolist())
    """
    script = write_script(
        tmp_path,
        """
        import sys
        import numpy as np
        import raydata_feed as rf

        loader = rf.from_arrays({"x": np.ones((10_000, 100))}).batch(10).loader(2)
        print(next(iter(loader)).num_rows, flush=True)
        sys.stdin.read()
        """,
    )
    driver = psutil.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        assert driver.stdout.readline() == b"10\n"
        family = driver.children(recursive=True)
        segments = [m.path for m in driver.memory_maps() if m.path.startswith("/dev/shm")]
    finally:
        driver.kill()
        driver.communicate()
    wait_until(lambda: not any(is_running(p.pid) for p in family), 30)
    assert segments
    assert not any(map(os.path.exists, segments))
    assert run_python("-c", cell).stdout == "[11, 12]\n"


def test_on_the_programs_own_cluster(tmp_path):
    """It covers RAY_ADDRESS in a second program, busy CPUs, and a shutdown under a loader."""
    write_script(
        tmp_path,
        """
        import os
        import raydata_feed as rf

        os.environ["FEED_SECRET"] = "stays here"

        def node(batch):
            import ray
            assert "FEED_SECRET" not in os.environ
            return ray.get_runtime_context().get_node_id()

        print(*rf.from_arrays({"n": [1]}).batch(1).loader(1, collate=node))
        """,
        "attached.py",
    )
    script = write_script(
        tmp_path,
        """
        import os, subprocess, sys, time
        import pytest, ray
        import raydata_feed as rf
        from raydata_feed.runtime.ray_internals import no_usage_report

        with no_usage_report():
            context = ray.init(address="local", num_cpus=2, include_dashboard=False)
        feed = rf.from_arrays({"n": list(range(100))}).batch(1)
        for _ in range(2):  # A closed loader gives its CPUs back.
            with feed.loader(2) as loader:
                assert len(list(loader)) == 100

        address = {"RAY_ADDRESS": context.address_info["gcs_address"]}
        node = subprocess.check_output([sys.executable, "attached.py"], env=os.environ | address)
        assert node.decode().strip() == ray.get_runtime_context().get_node_id()

        trainer = ray.util.placement_group([{"CPU": 2}])
        ray.get(trainer.ready())
        while ray.available_resources().get("CPU"):
            time.sleep(0.05)
        from raydata_feed.runtime.cluster import placement
        placement._RETURN_SECONDS = 0.5
        with pytest.raises(rf.ResourceError, match=r"need 2 CPU.* 0 of its 2 free.*reader_cpus=0"):
            list(feed.loader(2))
        loader = feed.loader(2, reader_cpus=0)
        steps = iter(loader)
        next(steps)

        ray.shutdown()
        with pytest.raises(rf.ReaderError, match="shut down"):
            list(steps)
        loader.close()
        print(ray.is_initialized())
        """,
    )
    assert run_python(script, cwd=tmp_path).stdout.splitlines()[-1] == "False"


@pytest.mark.parametrize("server", ["none", "silent", "other protocol"])
def test_an_address_where_no_cluster_listens_is_an_error(server, monkeypatch):
    """Redis, whose port Ray uses by default, says nothing first and then refuses."""
    monkeypatch.setattr(startup, "_ATTACH_SECONDS", 0.3)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if server != "none":
            other.listen()
        if server == "other protocol":
            in_thread(lambda: other.accept()[0].sendall(b"-ERR unknown command\r\n"))
        with pytest.raises(rf.ResourceError, match=r"cluster at 127.0.0.1.*RAY_ADDRESS=local"):
            startup.attach(f"127.0.0.1:{other.getsockname()[1]}")


@pytest.mark.skipif(sys.platform != "linux", reason="several nodes on one machine need Linux")
def test_a_loaders_blocks_and_a_writers_rows_that_die_with_their_node_are_made_again(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, pyarrow as pa, pyarrow.parquet as pq
        import raydata_feed as rf
        from tests.nodes import cluster_for_kills

        def rows():
            for n in range(24):
                while n == 14 and not os.path.exists("replaced"):
                    open("reached", "w").close()
                    time.sleep(0.05)
                yield {"x": np.full((1, 2**22), n, "u1")}

        pq.write_table(pa.table({"n": np.arange(400_000)}), "a.parquet", row_group_size=10_000)
        feed = rf.read_parquet("a.parquet").shuffle(window_bytes=800_000).batch(20_000)
        write = rf.from_generator(rows, batched=True).write_recordio
        with cluster_for_kills(num_cpus=0) as cluster:
            doomed = cluster.add_node(num_cpus=3, object_store_memory=300 * 2**20)
            os.environ["RAY_ADDRESS"] = cluster.address
            # With the default budget, all blocks would have left the node before it dies.
            with feed.loader(2, prefetch_bytes=1) as loader:
                for expected, batch in zip(feed.loader(0), loader, strict=True):
                    assert np.array_equal(batch["n"], expected["n"])
                    if batch.step == 1:
                        job = ThreadPoolExecutor().submit(
                            write, "out", num_workers=1, rows_per_shard=8
                        )
                        while not os.path.exists("reached") and not job.done():
                            time.sleep(0.05)
                        cluster.add_node(num_cpus=3)
                        cluster.remove_node(doomed, allow_graceful=False)
                        open("replaced", "w").close()
                job.result()
            figures = loader.stats(show=False)
            print("steps", figures["steps"], figures["reader_deaths"] > 0)
        """,
    )
    assert "steps 20 True" in run_python(script, cwd=tmp_path, env=importing_tests()).stdout
    with rf.read_recordio(tmp_path / "out").batch(1).loader(0) as loader:
        assert [int(batch["x"][0, -1]) for batch in loader] == list(range(24))
    assert len(os.listdir(tmp_path / "out")) == 4

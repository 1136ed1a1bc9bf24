"""Whatever happens to the cluster, the trainer gets an exception, can save, and exits normally."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.processes import missing, wait_until, write_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="they look at /proc"),
]

PRELUDE = """
    import os, signal, subprocess, sys, time
    from itertools import islice
    import numpy as np, psutil, pytest
    import raydata_feed as rf
    from raydata_feed.runtime.cluster import watchdog

    watchdog.ROUND_SECONDS = 0.3

    def job():
        return [p for p in psutil.process_iter(["environ"])
                if (p.info["environ"] or {}).get("JOB") == os.environ["JOB"]]

    def kill(name):
        (victim,) = (p for p in job() if p.name() == name)
        victim.kill()

    def firsts(batches):
        return [int(batch["x"][0, 0]) for batch in batches]

    rows = rf.from_arrays({"x": np.arange(3000).repeat(1000).reshape(-1, 1000)}).shuffle()
    feed = rows.batch(30)
"""

TRAINER = """
    def ends_its_child(batch):
        child = subprocess.Popen(["sleep", "600"])
        child.terminate()
        assert child.wait(60) == -signal.SIGTERM
        return batch

    expected, got, warnings = firsts(feed.loader(0)), [], []
    teacher = rf.Teacher(lambda: lambda batch: {"y": batch["x"]}, "x", version=1).start()
    loader = feed.loader(1, prefetch_steps=2, collate=ends_its_child)
    feed.serve("feed", 1, 1, prefetch_bytes=1)
    served = rf.connect("feed")
    steps, served_steps = iter(loader), iter(served)
    got += firsts(islice(steps, 2))
    next(served_steps)
    assert "ray" not in sys.modules

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: warnings.append(number))
        os.killpg(0, number)
        for process in job():
            process.send_signal(number)
        got += firsts(islice(steps, 8))
    assert len(set(warnings)) == 4 and loader.stats(show=False)["reader_deaths"] == 0
    assert teacher({"x": [7]})["y"] == [7] and firsts(islice(served_steps, 9)) == expected[1:10]

    # The job is suspended for longer than any of its processes may be silent.
    pids = " ".join(str(process.pid) for process in job())
    subprocess.run(["sh", "-c", f"kill -STOP {pids}; sleep 5; kill -CONT {pids}"])
    got += firsts(islice(steps, 8))
    assert loader.stats(show=False)["reader_deaths"] == 0

    kill("raylet")
    with pytest.raises(rf.ReaderError, match="embedded Ray cluster has failed.*state_dict"):
        for batch in steps:
            got += firsts([batch])
    with pytest.raises(rf.ReaderError, match="has died with its job or cluster"):
        list(served_steps)
    state = loader.state_dict()
    assert served.state_dict()["step"] >= 10 and os.environ.get("RAY_ADDRESS") is None

    with feed.loader(1, prefetch_steps=2) as second:  # It gets a new cluster.
        second.load_state_dict(state)
        assert got + firsts(second) == expected

    def kills_the_head(row):
        if not os.path.exists("killed"):
            open("killed", "w").close()
            kill("gcs_server")
        time.sleep(600)

    with pytest.raises(rf.ReaderError, match="embedded Ray cluster has failed"):
        rows.map(kills_the_head).write_recordio("shards", num_workers=1)
    while len(job()) > 1:  # With no Ray process left, nothing can end this one.
        time.sleep(0.1)
    print("saved")
"""

RANK = """
    rank = int(os.environ["RANK"])
    share = {"rank": rank, "world_size": 2}
    loader = feed.loader(1, shared=True, prefetch_bytes=1, **share)
    steps = iter(loader)
    got = firsts(islice(steps, 3))
    open(f"reads {rank}", "w").close()
    while not (os.path.exists("reads 0") and os.path.exists("reads 1")):
        time.sleep(0.1)
    if rank == 0:
        kill("raylet")
        open("killed", "w").close()
    while not os.path.exists("killed"):
        time.sleep(0.1)
    with pytest.raises(rf.ReaderError, match="embedded Ray cluster has failed"):
        for batch in steps:
            got += firsts([batch])
    with feed.loader(1, shared=True, **share) as second:
        second.load_state_dict(loader.state_dict())
        assert got + firsts(second) == firsts(feed.loader(0, **share))
    print("saved")
"""

FILLER = """
    wide = rf.from_arrays({"n": np.arange(1500)}).map(lambda row: {"x": np.ones(10**6, "u1")})
    with wide.batch(4).loader(1) as loader:
        with pytest.raises(rf.ReaderError, match="/dev/shm, where Ray keeps blocks, is full"):
            for batch in loader:
                if batch.step == 0:
                    subprocess.run("cat /dev/zero > /dev/shm/other", shell=True)
        assert 0 < loader.state_dict()["step"] < 375
    print("saved")
"""


@pytest.fixture
def job(tmp_path):
    """Runs a script as each of the job's ranks, and sees that they leave no process behind."""
    name, started = secrets.token_hex(8), []

    def members():
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("JOB") == name]

    def run(code, *ranks, launcher=()):
        command = [*launcher, sys.executable, write_script(tmp_path, PRELUDE + code)]
        # Ray's agents would otherwise overwrite their environment with their titles.
        common = os.environ | {"JOB": name, "SPT_NOENV": "1"}
        del common["RAY_ADDRESS"]
        for rank in ranks:
            options = {"cwd": tmp_path, "env": common | rank, "start_new_session": True}
            started.append(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
        for process in started:
            output, _ = process.communicate(timeout=280)
            assert (process.returncode, output.split()[-1:]) == (0, [b"saved"])
        wait_until(lambda: not members(), 20)

    yield run
    for process in members():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def ray_folder():
    """Its path is short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield {"RAY_TMPDIR": folder}


def test_signals_a_suspension_a_dead_raylet_and_a_dead_head(job, ray_folder):
    """It also starts beside the file of a `ray start` whose port another server has taken."""
    with socket.create_server(("127.0.0.1", 0)) as other:
        (folder := Path(ray_folder["RAY_TMPDIR"], "ray")).mkdir()
        (folder / "ray_current_cluster").write_text(f"127.0.0.1:{other.getsockname()[1]}")
        job(TRAINER, ray_folder)


def test_ranks_outlive_their_shared_cluster_and_resume_on_a_new_one(job, ray_folder):
    launched = {"WORLD_SIZE": "2", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": secrets.token_hex(4)}
    job(RANK, *(ray_folder | launched | {"RANK": str(rank)} for rank in range(2)))


def test_a_full_dev_shm_is_named(job, ray_folder):
    mounted = 'mount -t tmpfs -o size=600m none /dev/shm && exec "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", mounted, "sh"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        missing("a /dev/shm of its own needs root")
    store = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "400000000"}
    job(FILLER, ray_folder | store, launcher=launcher)

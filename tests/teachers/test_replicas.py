"""Teachers on real Ray actors. tests/runtime/test_router.py has the router's other cases."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raydata_feed as rf
from tests.processes import importing_tests, is_running, run_python, wait_until, write_script
from tests.promises import epochs, numbers, record
from tests.teachers.echo import assert_aligned


def slowly(batch):
    time.sleep(0.01)


def test_replicas_are_added_killed_and_removed_in_mid_epoch(spy):
    teacher = spy.teacher(slowly, batch_size=4)
    feed, records = numbers(6000).shuffle().distill(teacher).batch(100), []
    with feed.loader(1, prefetch_bytes=30_000) as loader:
        for batch in loader:
            records.append(record(batch))
            if batch.step == 1:
                teacher.resize(3)
                assert teacher.replicas == len(spy.loads.values()) == 3
            elif batch.step == 20:
                assert set(spy.callers.values()) == set(spy.loads.values())
                for pid in spy.loads.values()[:2]:
                    os.kill(pid, signal.SIGKILL)
                wait_until(
                    lambda: (
                        len(spy.loads.values()) > 3 or not loader.stats(show=False)["bytes_ahead"]
                    ),
                    30,
                )
            elif batch.step == 45:
                teacher.resize(1)
        assert len(set(spy.callers.values()[-20:])) == 1
    assert_aligned(records, range(6000))
    assert len(set(spy.loads.values())) == len(spy.loads.values())
    wait_until(lambda: not any(map(is_running, spy.loads.values())))


@pytest.mark.usefixtures("reused_readers")
def test_faults_of_a_started_teacher_name_it_and_leave_it_usable(spy, tmp_path):
    class Planted(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def misbehave(batch):
        rows = batch["n"]
        if -1 in rows:
            raise Planted("bad", "row")
        if -2 in rows:
            time.sleep(600)
        if -4 in rows and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        time.sleep(0.3 * (-5 in rows))

    def feed(n):
        return rf.from_arrays({"n": [*range(40), n]}).distill(teacher).batch(50)

    with spy.teacher(misbehave, timeout=2, batch_size=1) as teacher:
        assert_aligned(epochs(feed(-4), num_workers=1), [*range(40), -4])
        with pytest.raises(Planted, match=r"(?s)bad row.*teacher load_echo.*\[40\].*in misbehave"):
            epochs(feed(-1), num_workers=1)
        # Earlier calls were quick, so these form one assignment, which outlasts the timeout.
        assert teacher({"n": [-5] * 10})["echo"][:, 0].tolist() == [-5] * 10
        with pytest.raises(TimeoutError, match=r"teacher load_echo .* within timeout=2 s"):
            epochs(feed(-2))
        assert teacher({"n": [5]})["echo"].tolist() == [[5, -5]]
    assert os.getpid() not in spy.loads.values()
    wait_until(lambda: not any(map(is_running, spy.loads.values())))


def no_weights():
    raise FileNotFoundError(2, "no weights")


def test_a_model_that_does_not_load():
    with pytest.raises(FileNotFoundError, match="teacher no_weights") as caught:
        epochs(numbers(9).distill(rf.Teacher(no_weights, "n", version=1)).batch(1), num_workers=1)
    assert caught.value.errno == 2
    with pytest.raises(FileNotFoundError, match="teacher no_weights"):
        rf.Teacher(no_weights, "n", version=1).listen(0)


def test_students_of_a_served_teacher_get_their_own_answers(spy, tmp_path, same_cluster):
    script = write_script(
        tmp_path,
        """
        import numpy as np
        import raydata_feed as rf

        teacher = rf.Teacher.connect("shared", timeout=60)
        feed = rf.from_arrays({"n": np.arange(10_000, 13_000)}).shuffle().distill(teacher)
        with teacher, feed.batch(64).loader(1) as loader:
            print(teacher.version, sum((b["echo"][:, 0] == b["n"]).sum() for b in loader))
        """,
    )
    teacher = spy.teacher(replicas=2)
    with teacher.serve("shared"), ThreadPoolExecutor(3) as threads:
        job = threads.submit(run_python, script, env=same_cluster)
        student = rf.Teacher.connect("shared")

        def study(first):
            while not job.done():
                rows = np.arange(first, first + 200)
                assert np.array_equal(student({"n": rows})["echo"][:, 0], rows)
                time.sleep(0.05)

        list(threads.map(study, [0, 5000]))
        assert "v1 3000" in job.result().stdout
        assert len(spy.loads.values()) == 2
        with pytest.raises(rf.ArgumentError, match="served as 'shared' already"):
            spy.teacher().serve("shared")
        with pytest.raises(
            rf.TeacherError, match=r"no teacher is served as 'share' .* has 'shared'"
        ):
            rf.Teacher.connect("share", timeout=0)
    wait_until(lambda: not any(map(is_running, spy.loads.values())))
    with pytest.raises(rf.TeacherError, match=r"teacher load_echo .* was closed"):
        student({"n": [1]})
    with teacher.serve("shared"):
        assert student({"n": [1]})["echo"].tolist() == [[1, -1]]


def test_a_direct_call_outlives_the_loader_whose_replicas_it_uses(spy, tmp_path):
    def waits(batch):
        if -1 in batch["n"]:
            (tmp_path / "called").touch()
            wait_until((tmp_path / "closed").exists)

    teacher = spy.teacher(waits)
    with numbers(9).distill(teacher).batch(9).loader(1) as loader:
        list(loader)
        call = ThreadPoolExecutor(1).submit(teacher, {"n": [-1]})
        wait_until((tmp_path / "called").exists)
    (tmp_path / "closed").touch()
    assert call.result(60)["echo"].tolist() == [[-1, 1]]
    (replica,) = spy.loads.values()
    wait_until(lambda: not is_running(replica))


@pytest.mark.skipif(sys.platform != "linux", reason="several nodes on one machine need Linux")
def test_replicas_hold_gpus_and_a_node_dies_with_one_while_readers_fill_the_cache(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time
        import numpy as np, ray
        import raydata_feed as rf
        from tests.nodes import cluster_for_kills

        def load():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
            return lambda b: time.sleep(0.01) or {"echo": np.outer(b["n"], np.ones(500))}

        teacher = rf.Teacher(load, "n", version=1, replicas=2, num_gpus=1)
        feed = rf.from_arrays({"n": np.arange(20_000)}).shuffle().distill(teacher, "cache")
        with cluster_for_kills(num_cpus=1, num_gpus=1) as cluster:
            doomed = cluster.add_node(num_cpus=1, num_gpus=1)
            ray.init(address=cluster.address)
            for run in range(2):
                seen = []
                with feed.batch(500).loader(2) as loader:
                    for batch in loader:
                        assert (batch["echo"] == batch["n"][:, None]).all()
                        seen += batch["n"].tolist()
                        if (run, batch.step) == (0, 10):
                            cluster.add_node(num_cpus=1, num_gpus=1)
                            cluster.remove_node(doomed, allow_graceful=False)
                    scored = loader.stats(show=False)["scored_rows"]
                    print(sorted(seen) == list(range(20_000)), scored > 0)
        """,
    )
    lines = run_python(script, cwd=tmp_path, env=importing_tests()).stdout.splitlines()
    assert [line for line in lines if line.startswith(("True", "False"))] == [
        "True True",
        "True False",
    ]

"""A data set appears whole or not at all, and finished work is kept only when it is the same."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.compute as pc
import pytest
from pyarrow import fs

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.storage.folder import Folder
from raydata_feed.writing import tasks
from tests.files import contents, flip, names_in, write_fluid
from tests.processes import CallCounter, is_running, missing, run_python, wait_until, write_script
from tests.promises import numbers, read, write_parquet
from tests.samples import lengths_of, tokens

pytestmark = [pytest.mark.slow, pytest.mark.new_readers]

CHANGING = {name: getattr(Folder, name) for name in ("put", "write", "delete")}


class Stop(BaseException):
    pass


def stamps(folder):
    return {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.glob("part-*")}


def interrupted(feed, folder, files=3, **options):
    """Leaves what a job has left after writing that many files."""
    run, count = tasks.Write.run, iter(range(files))

    def run_some(*given):
        if next(count, None) is None:
            raise Stop
        return run(*given)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop):
        patch.setattr(tasks.Write, "run", run_some)
        feed.write_recordio(folder, num_workers=0, **options)


def assert_only(folder, written, others=()):
    assert names_in(folder) == sorted(
        ["manifest.json", *map(os.path.basename, written.shards), *others]
    )


def test_readers_see_all_rows_once_or_none_while_writers_are_killed(tmp_path):
    folder, stop, seen = tmp_path / "out", threading.Event(), []
    feed, killed = numbers(3000).shuffle(), CallCounter(tmp_path / "killed")

    class Deadly(fs.FSSpecHandler):
        """The first writer of some shards dies with its file half written, or not yet renamed."""

        def die_once(self, number):
            if number not in killed.values():
                killed.add(number)
                os.kill(os.getpid(), signal.SIGKILL)

        def open_output_stream(self, path, metadata):
            if ".part-00002" in path:
                Path(path).write_bytes(b"half")
                self.die_once(2)
            return super().open_output_stream(path, metadata)

        def move(self, source, destination):
            if ".part-00007" in source:
                self.die_once(7)
            super().move(source, destination)

    def watch():
        while not stop.wait(0.02):
            try:
                seen.append(read(rf.read_recordio(folder)) == read(feed))
            except rf.FeedError:
                seen.append(None)

    storage = fs.PyFileSystem(Deadly(fsspec.filesystem("file")))
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        written = feed.write_recordio(
            str(folder), num_workers=2, rows_per_shard=300, filesystem=storage
        )
        wait_until(lambda: seen and seen[-1] is not None)
    finally:
        stop.set()
        watcher.join()
    assert sorted(killed.values()) == [2, 7]
    assert set(seen) == {None, True}
    assert_only(folder, written)


SCRIPT = """
    import os, sys, time
    import raydata_feed as rf

    def square(row):
        open(f"worker {os.getpid()}", "w").close()
        while row["n"] == 650 and os.path.exists("hold"):
            time.sleep(0.05)
        with open("calls", "a") as calls:
            print(row["n"], file=calls)
        return {"n": row["n"] ** 2}

    feed = rf.from_arrays({"n": range(1000)}).map_batches(dict, 1).map(square)
    print(feed.write_recordio("out", num_workers=2, rows_per_shard=20, version="v1").kept_shards)
"""


def test_a_job_goes_on_after_its_driver_is_killed(tmp_path, same_cluster):
    script, folder, calls = (
        write_script(tmp_path, SCRIPT),
        tmp_path / "out",
        CallCounter(tmp_path / "calls"),
    )
    (tmp_path / "hold").touch()
    driver = subprocess.Popen([sys.executable, script], cwd=tmp_path, env=same_cluster)
    try:
        wait_until(lambda: {f"{n:05}" for n in range(3)} <= {name[5:10] for name in stamps(folder)})
    finally:
        driver.send_signal(signal.SIGKILL)
        driver.wait()
    workers = [int(path.name.split()[1]) for path in tmp_path.glob("worker *")]
    assert workers and driver.pid not in workers
    wait_until(lambda: not any(map(is_running, workers)))
    finished = stamps(folder)
    for paths in (folder, folder / "*.recordio"):
        with pytest.raises(rf.DataError, match="has not finished"):
            rf.read_recordio(paths, names="n")
    (tmp_path / "hold").unlink()
    calls.clear()
    kept = run_python(script, cwd=tmp_path, env=same_cluster).stdout.split()[-1]
    assert int(kept) == len(finished)
    assert finished.items() <= stamps(folder).items()
    assert not set(range(32, 60)) & set(calls.values())
    assert read(rf.read_recordio(folder))["n"] == [n * n for n in range(1000)]
    assert len(names_in(folder)) == 51


def sources(folder):
    parquet = rf.read_parquet(write_parquet(folder / "a", {"n": np.arange(6000)}, 50))
    stream = rf.from_generator(lambda s: ({"n": s * 2000 + n} for n in range(2000)), range(3))
    return {
        "arrays": numbers(6000).shuffle(),
        "windows": parquet.shuffle(window_bytes=9000).filter(lambda row: row["n"] % 9),
        "stream": stream.random_map(lambda row, rng: {"x": [1] * rng.integers(3)}),
        "full": parquet.shuffle(window_bytes=30_000, full=True),
        "packed": tokens(lengths_of(600)).shuffle().pack("ids", 16),
        "mixed": rf.mix([numbers(70), stream], [1, 2], 9000),
    }


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("name", ["arrays", "windows", "stream", "full", "packed", "mixed"])
def test_a_job_resumed_after_any_file_writes_the_same_bytes(name, tmp_path):
    feed = sources(tmp_path)[name]
    whole = feed.write_recordio(tmp_path / "whole", num_workers=0, version=1)
    spills = 5 * (name == "full")
    for files in range(1, spills + len(whole.shards)):
        interrupted(feed, tmp_path / str(files), files, version=1)
        written = feed.write_recordio(tmp_path / str(files), num_workers=0, version=1)
        assert (contents(written), written.kept_shards) == (contents(whole), max(files - spills, 0))
        assert_only(tmp_path / str(files), written)


def test_a_finished_shard_that_is_damaged_or_gone_is_written_again(tmp_path):
    interrupted(numbers(100), tmp_path, 6, rows_per_shard=10)
    shards = sorted(tmp_path.glob("part-*"))
    flip(shards[1], -1), shards[3].unlink(), flip(next(tmp_path.glob("*shard-4.json")), 50)
    assert numbers(100).write_recordio(tmp_path, num_workers=0, rows_per_shard=10).kept_shards == 3
    assert read(rf.read_recordio(tmp_path)) == read(numbers(100))


def plus(amount):
    return lambda row: {"n": row["n"] + amount}


def from_file(folder, first):
    path = write_parquet(folder / "a.parquet", {"n": np.arange(first, first + 100)})
    os.utime(path, (first, first))
    return rf.read_parquet(path)


def held_out(folder, n):
    path = folder / "b.parquet"
    path.exists() or write_parquet(path, {"n": np.arange(200)})
    return rf.read_parquet(path, filters=~pc.field("n").isin([*range(15), 15 + n, *range(40, 55)]))


def foreign(folder, n):
    path, record = folder / "b", recordio.encode_tensors([([1] * 100, []), ([2] * 100, [])])
    path.exists() or write_fluid(path, [record])
    return rf.read_recordio(path, ["a", "b"], names=["a", "b"][:: 3 - 2 * n])


def timeless(folder, n):
    with fsspec.filesystem("memory").open("/rows.csv", "w") as file:
        file.write("n\n" + f"{n}\n" * 100)
    return rf.read_csv(
        "/rows.csv", filesystem=fs.PyFileSystem(fs.FSSpecHandler(fsspec.filesystem("memory")))
    )


CHANGES = {
    "the middle of a filter's list": (held_out, None, None),
    "the order of names": (foreign, None, None),
    "a file with no time": (timeless, None, None),
    "the folder of shards": (
        lambda p, n: rf.from_generator(
            lambda s: [{"t": s[0]}] * 50, [(f"{n}/a", 0), (f"{n}/b", 0)]
        ),
        1,
        1,
    ),
    "a function with no version": (lambda p, n: numbers(100).map(plus(n)), None, None),
    "the version": (lambda p, n: numbers(100).map(plus(n)), "a", "b"),
    "a generator": (lambda p, n: rf.from_generator(lambda: [{"n": n}] * 100), None, None),
    "a data set object": (
        lambda p, n: rf.from_items(np.full((100, 1), {"n": n})[:, 0]),
        None,
        None,
    ),
    "the items of a list": (lambda p, n: rf.from_items([{"n": n}] * 100), 1, 1),
    "values in memory": (lambda p, n: rf.from_arrays({"n": np.full(100, n)}), None, None),
    "a file of the same size": (from_file, None, None),
    "a teacher's model under one version": (
        lambda p, n: numbers(100).distill(
            rf.Teacher(
                (lambda: lambda b: {"y": b["n"]}, lambda: lambda b: {"y": b["n"] * 2})[n - 1],
                "n",
                version=1,
            )
        ),
        None,
        None,
    ),
    "the seed": (lambda p, n: numbers(100).shuffle(n), None, None),
    "the rows": (lambda p, n: numbers(200).split([0.5, 0.5])[n - 1], None, None),
    "a type": (lambda p, n: numbers(100).map(plus([0, 0.5][n - 1])), 1, 1),
}


def test_a_job_does_not_go_on_with_a_file_that_changed_under_its_feed(tmp_path):
    feed, folder = from_file(tmp_path, 1), tmp_path / "out"
    interrupted(feed, folder, rows_per_shard=10)
    from_file(tmp_path, 2)
    with pytest.raises(rf.DataError, match=r"a\.parquet has changed since the feed was built"):
        feed.write_recordio(folder, num_workers=0, rows_per_shard=10)
    assert not (folder / "manifest.json").exists()


@pytest.mark.parametrize("change", CHANGES)
def test_old_and_new_never_mix(change, tmp_path):
    make, old, new = CHANGES[change]
    folder = tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:  # As after a kill, which clears nothing up.
        patch.setattr("raydata_feed.writing.commit.Destination.abandon", lambda *a, **k: None)
        interrupted(make(tmp_path, 1), folder, rows_per_shard=10, version=old)
    assert len(stamps(folder)) == 3
    feed = make(tmp_path, 2)
    written = feed.write_recordio(folder, num_workers=0, rows_per_shard=10, version=new)
    assert written.kept_shards == 0
    assert read(rf.read_recordio(folder)) == read(feed)
    assert_only(folder, written)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_job_that_cannot_be_resumed_leaves_nothing(workers, tmp_path):
    feed = numbers(3000).map(lambda row: {"x": 1 // (2900 - int(row["n"]))})
    with pytest.raises(ZeroDivisionError):
        feed.write_recordio(tmp_path, num_workers=workers, rows_per_shard=50)
    assert names_in(tmp_path) == []


def test_a_data_set_is_replaced_only_when_asked_and_at_once(tmp_path, monkeypatch):
    others = ["notes.txt", "part-00000.recordio", "part-00000-0123456789ab.recordio", ".a.tmp"]
    for name in others:
        (tmp_path / name).write_text("not ours")
    old, new = numbers(30), numbers(50).shuffle()
    first = old.write_recordio(tmp_path, num_workers=0, rows_per_shard=10)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        new.write_recordio(tmp_path)
    seen = []
    for method, do in CHANGING.items():

        def watched(*given, do=do, **options):
            result = do(*given, **options)
            seen.append(read(rf.read_recordio(tmp_path)))
            return result

        monkeypatch.setattr(Folder, method, watched)
    written = new.write_recordio(tmp_path, num_workers=0, rows_per_shard=10, overwrite=True)
    switch = seen.index(read(new))
    assert switch > 5 and seen == [read(old)] * switch + [read(new)] * (len(seen) - switch)
    again = new.write_recordio(tmp_path, num_workers=0, rows_per_shard=10, overwrite=True)
    assert len({*first.shards, *written.shards, *again.shards}) == 13
    assert_only(tmp_path, again, others)


def test_a_kill_at_any_step_of_replacing_leaves_one_whole_data_set(tmp_path):
    old, new, options = numbers(20), numbers(30), {"num_workers": 0, "rows_per_shard": 10}
    old.write_recordio(tmp_path / "old", **options)
    for steps in range(100):
        folder, count = shutil.copytree(tmp_path / "old", tmp_path / str(steps)), iter(range(steps))
        with pytest.MonkeyPatch.context() as patch:
            for method, do in CHANGING.items():

                def until_killed(*given, do=do, count=count, **more):
                    if next(count, None) is None:
                        raise Stop
                    return do(*given, **more)

                patch.setattr(Folder, method, until_killed)
            try:
                new.write_recordio(folder, overwrite=True, **options)
                break
            except Stop:
                assert read(rf.read_recordio(folder)) in (read(old), read(new))
        if read(rf.read_recordio(folder)) == read(new):
            with pytest.raises(FileExistsError):
                new.write_recordio(folder, **options)
            assert len(names_in(folder)) == 4
        assert_only(folder, new.write_recordio(folder, overwrite=True, **options))
    assert 10 < steps < 99


def test_a_data_set_can_be_replaced_by_a_feed_of_itself(tmp_path):
    numbers(100).write_recordio(tmp_path, num_workers=0, rows_per_shard=10)
    rf.read_recordio(tmp_path).map(plus(1)).write_recordio(tmp_path, num_workers=0, overwrite=True)
    assert read(rf.read_recordio(tmp_path))["n"] == list(range(1, 101))


def test_what_is_not_ours_is_never_replaced_or_deleted(tmp_path):
    options = {"num_workers": 0, "overwrite": True}
    write_fluid(tmp_path / "a.recordio", [b"x"])
    rf.index_recordio(tmp_path, names="data")
    assert_only(tmp_path, numbers(3).write_recordio(tmp_path, **options), ["a.recordio"])
    path = tmp_path / "manifest.json"
    for text in ('{"app": 1}', "", json.dumps(json.loads(path.read_text()) | {"version": 9})):
        path.write_text(text)
        with pytest.raises(FileExistsError, match="never replaced"):
            numbers(3).write_recordio(tmp_path, **options)
        assert path.read_text() == text
    with pytest.raises(rf.StorageError, match="is a file"):
        numbers(3).write_recordio(path, **options)


@pytest.mark.parametrize("second", ["the same", "another", "one that fails"])
def test_a_second_job_at_any_step_of_the_first_leaves_one_whole_data_set(second, tmp_path):
    draws = itertools.count()
    feed = numbers(30).map(lambda row: {"n": row["n"], "noise": next(draws)})
    other = {"the same": feed, "another": numbers(30)}.get(
        second, numbers(30).map(lambda row: 1 / 0)
    )
    options = {"num_workers": 0, "rows_per_shard": 10, "overwrite": True, "version": 1}
    numbers(30).write_recordio(tmp_path / "old", **options)
    outcomes = set()
    for step in range(12):
        folder, count = shutil.copytree(tmp_path / "old", tmp_path / str(step)), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            for method in ("put", "write"):

                def overtaken(*given, do=CHANGING[method], step=step, count=count, **more):
                    # No storage can keep a whole job out of the moment before the manifest.
                    is_open = given[1] != "manifest.json" and second != "one that fails"
                    if next(count) == step and (is_open or second == "one that fails"):
                        with contextlib.suppress(ZeroDivisionError):
                            other.write_recordio(given[0].path, **options)
                    return do(*given, **more)

                patch.setattr(Folder, method, overtaken)
            try:
                feed.write_recordio(folder, **options)
                outcomes.add("written")
            except rf.StorageError as error:
                outcomes.add(str(error)[:11])
        assert read(rf.read_recordio(folder))["n"] == list(range(30)), step
    assert {"written", "another job"} <= outcomes


def test_a_damaged_manifest_is_replaced_and_costs_no_shard_until_then(tmp_path, caplog):
    old = numbers(30).write_recordio(tmp_path, num_workers=0, rows_per_shard=10)
    flip(tmp_path / "manifest.json", -10)
    interrupted(numbers(30), tmp_path, 0, rows_per_shard=10, overwrite=True)
    written = numbers(30).write_recordio(tmp_path, num_workers=0, rows_per_shard=10, overwrite=True)
    assert_only(tmp_path, written, map(os.path.basename, old.shards))
    assert "was damaged" in caplog.text


def test_a_full_disk_is_an_error_and_the_job_goes_on_once_there_is_room(tmp_path):
    script = """
        import os, subprocess
        import numpy as np
        import raydata_feed as rf

        subprocess.run("mount -t tmpfs -o size=300k none out".split(), check=True)
        rf.from_arrays({"n": [1]}).write_recordio("out", num_workers=0)
        feed = rf.from_arrays({"n": np.random.default_rng(0).random(100_000)})
        options = {"num_workers": 0, "rows_per_shard": 10_000, "overwrite": True}
        try:
            feed.write_recordio("out", **options)
        except rf.StorageError as error:
            print(error.errno, error)
        print(rf.read_recordio("out").num_rows, [n for n in os.listdir("out") if ".tmp" in n])
        subprocess.run("mount -o remount,size=3m out".split(), check=True)
        print(feed.write_recordio("out", **options).kept_shards, rf.read_recordio("out").num_rows)
    """
    (tmp_path / "out").mkdir()
    private = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        missing("needs a mount namespace, for a small file system")
    command = [*private, sys.executable, write_script(tmp_path, script)]
    error, after, resumed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert error.startswith(f"{errno.ENOSPC} {Path(tmp_path, 'out', 'part-00003')}")
    assert "No space left" in error
    assert (after, resumed) == ("1 []", "3 100000")

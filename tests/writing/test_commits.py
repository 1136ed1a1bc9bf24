"""What must hold when a writer commits: its files are on the disk, and nothing good is lost."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.compat import fluid
from raydata_feed.compat.pantheon import Teacher
from raydata_feed.compat.recordio_writer import convert_reader_to_recordio_files
from tests.files import write_mxnet
from tests.processes import run_python
from tests.promises import numbers, read
from tests.writing.test_crashes import interrupted


@pytest.fixture
def flushes(monkeypatch):
    """For each flush: the inode; and its size, or for a folder the inode of each entry."""
    calls, fsync = [], os.fsync

    def recorded(descriptor):
        status = os.fstat(descriptor)
        try:
            state = {entry.name: entry.inode() for entry in os.scandir(descriptor)}
        except NotADirectoryError:
            state = status.st_size
        calls.append((status.st_ino, state, set(map(str, Path().rglob("*")))))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recorded)
    return calls


def write_records():
    with recordio.Writer("a.recordio") as writer:
        writer.write(b"x")


def write_index():
    Path("set/inner").mkdir(parents=True)
    write_mxnet(Path("set/inner/a.rec"), [b"x"])
    rf.index_recordio("set", names="data")


def write_fluid():
    feeder = fluid.DataFeeder([fluid.data("n", [None, 1], "int64")], fluid.CPUPlace())
    convert_reader_to_recordio_files("p", 1, lambda: [[(1,)], [(2,)]], feeder)


def write_knowledge():
    with Teacher(out_path="a.dat") as teacher:
        teacher.start()
        teacher.dump({"x": np.ones(2)})


def write_shards(folder="new/set", **options):
    numbers(9).write_recordio(folder, num_workers=0, rows_per_shard=4, **options)


WRITERS = {
    "shards": write_shards,
    "shards below a subtree": lambda: write_shards(
        filesystem=fs.SubTreeFileSystem(os.getcwd(), fs.LocalFileSystem())
    ),
    "parquet": lambda: numbers(9).write_parquet("new/a.parquet", num_workers=0),
    "index": write_index,
    "records": write_records,
    "fluid": write_fluid,
    "knowledge": write_knowledge,
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_is_flushed_before_the_name_that_commits_it(name, flushes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WRITERS[name]()
    files = [path for path in Path().rglob("*") if path.is_file()]
    manifest = next((path for path in files if path.name == "manifest.json"), None)
    assert files
    for path in files:
        commit, status = str(manifest or path), path.stat()
        before = [(inode, state) for inode, state, names in flushes if commit not in names]
        assert (status.st_ino, status.st_size) in before, path
        # The names of shards must be safe before the manifest appears, and its own after that.
        calls = before if manifest and path != manifest else [call[:2] for call in flushes]
        for entry in [path, *path.parents][: -2 if name == "index" else -1]:
            folder, inode = entry.parent.stat().st_ino, entry.stat().st_ino
            assert any(
                flushed == folder and isinstance(state, dict) and state.get(entry.name) == inode
                for flushed, state in calls
            ), entry


@pytest.mark.parametrize(("number", "is_written"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_flush_that_fails_commits_nothing_unless_the_mount_has_none(
    number, is_written, tmp_path, monkeypatch
):
    def fail(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    try:
        write_shards(tmp_path)
    except rf.StorageError as error:
        assert "cannot be written" in str(error)
    assert (tmp_path / "manifest.json").exists() == is_written


def test_an_empty_feed_replaces_no_rows(tmp_path):
    empty = numbers(9).filter(lambda row: False)
    assert empty.write_recordio(tmp_path, num_workers=0).num_rows == 0
    write_shards(tmp_path, overwrite=True)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(FileExistsError, match=r"no rows, so the 9 in .* were not replaced"):
        empty.write_recordio(tmp_path, num_workers=0, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == before
    assert read(rf.read_recordio(tmp_path)) == read(numbers(9))


def test_an_empty_feed_replaces_no_parquet_file(tmp_path):
    empty, path = numbers(9).filter(lambda row: False), tmp_path / "a.parquet"
    assert empty.write_parquet(path, num_workers=0).num_rows == 0
    numbers(9).write_parquet(path, num_workers=0, overwrite=True)
    with pytest.raises(FileExistsError, match=r"no rows, so .* was not replaced"):
        empty.write_parquet(path, num_workers=0, overwrite=True)
    assert os.listdir(tmp_path) == ["a.parquet"]
    assert read(rf.read_parquet(path)) == read(numbers(9))


def test_a_job_starts_afresh_on_other_input_of_the_same_size_and_time(tmp_path, small_shards):
    for name, first in (("a.csv", 10_000), ("b.csv", 20_000)):
        (tmp_path / name).write_text("n\n" + "".join(f"{first + n}\n" for n in range(9000)))
    interrupted(rf.read_csv(path := tmp_path / "a.csv"), tmp_path / "out")
    shutil.copystat(path, tmp_path / "b.csv")
    (tmp_path / "b.csv").replace(path)
    assert rf.read_csv(path).write_recordio(tmp_path / "out", num_workers=0).kept_shards == 0
    assert read(rf.read_recordio(tmp_path / "out"))["n"] == list(range(20_000, 29_000))


def test_no_job_waits_for_the_lock_that_a_dead_process_took_from_tqdm(tmp_path):
    code = """if True:
        import os, signal, tqdm, raydata_feed as rf
        lock = tqdm.tqdm.get_lock()
        if not os.fork():
            lock.acquire()
            os._exit(0)
        os.wait()
        signal.alarm(120)
        for shown in (False, None, True):
            rf.from_arrays({"n": [1]}).write_recordio(str(shown), num_workers=0, progress=shown)
            assert not rf.verify_recordio(str(shown), progress=shown).problems
    """
    assert "writing: 100%" in run_python("-c", code, cwd=tmp_path).stderr

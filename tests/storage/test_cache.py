"""`cache_dir=`, and the limit on a node's copies of knowledge caches."""

import errno
import json
import os
import pickle
import random
import shutil
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, fs

import raydata_feed as rf
from raydata_feed.storage import cache, disk, entries, file, retries
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.changes import watch
from raydata_feed.storage.listing import list_files
from tests.files import flip
from tests.processes import wait_until
from tests.promises import check_promises, epochs, numbers, read
from tests.sources.token_files import write_megatron
from tests.storage.server import S3
from tests.storage.test_changes import CHANGED, READERS, save
from tests.storage.test_s3 import upload
from tests.teachers.echo import Spy, assert_aligned

PAGE = 4000


@pytest.fixture(scope="module")
def server():
    server = S3()
    yield server
    server.close()


@pytest.fixture
def bucket(server):
    server.filesystem(allow_bucket_creation=True).create_dir(name := uuid.uuid4().hex)
    return name


def remote(folder):
    """A local folder that passes for remote storage."""
    return fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())


def bytes_in(folder):
    return sum(disk.taken_by(path.stat().st_size) for path in folder.rglob("*") if path.is_file())


class Store:
    """One file of random bytes, and a count of the bytes that are fetched of it."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.cache_dir, self.fetched = folder, folder / "cache", 0
        self.data = self.replace(0)
        monkeypatch.setattr(cache, "PAGE_BYTES", PAGE)
        monkeypatch.setattr(file, "PAGE_BYTES", PAGE)
        for name in ("_fetch_uncached", "_fetch_to_keep"):
            monkeypatch.setattr(file._CachedReads, name, self._counted(name))

    def _counted(self, name):
        fetch = getattr(file._CachedReads, name)

        def counted(reads, size, offset):
            self.fetched += size
            return fetch(reads, size, offset)

        return counted

    def replace(self, seed):
        (self.folder / "data").write_bytes(data := random.Random(seed).randbytes(40 * PAGE - 7))
        os.utime(self.folder / "data", ns=(1, seed + 1))
        return data

    def listed(self, limit=None):
        given = ChunkCache.of(self.cache_dir, limit)
        return list_files("data", remote(self.folder), cache=given)[0]

    def scan(self, listed, seed=0):
        """Read the file in a random order, and return the share of it that was fetched."""
        self.fetched, draws = 0, random.Random(seed)
        cuts = sorted([0, len(self.data), *draws.sample(range(len(self.data)), 30)])
        for at in draws.sample(range(31), 31):
            with listed.open() as handle:
                start, stop = cuts[at : at + 2]
                assert handle.read_at(stop - start, start) == self.data[start:stop]
        return self.fetched / len(self.data)


@pytest.fixture
def store(tmp_path, monkeypatch):
    return Store(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("form", [*READERS, "shards"])
def test_later_epochs_and_jobs_fetch_nothing(form, server, bucket, tmp_path):
    url, reader = server.url(key := f"{bucket}/data.{form}"), READERS.get(form, rf.read_recordio)
    if form == "shards":
        numbers(50).write_recordio(tmp_path / "set", num_workers=0)
        for path in (tmp_path / "set").iterdir():
            upload(server, f"{key}/{path.name}", path.read_bytes())
    else:
        upload(server, key, save(form, tmp_path, range(100, 150)).read_bytes())
    with reader(url).shuffle().batch(20).loader(0) as plain:
        expected = [[batch.row_ids.tolist() for batch in plain] for _ in range(2)]
        state = plain.state_dict()
    feed = reader(url, cache_dir=tmp_path / "cache")
    with feed.shuffle().batch(20).loader(0) as loader:
        assert [batch.row_ids.tolist() for batch in loader] == expected[0]
        server.requests.clear()
        assert [batch.row_ids.tolist() for batch in loader] == expected[1]
        assert loader.state_dict() == state
    rows = read(feed)
    assert not server.requests
    other_user = url.replace("key:hidden", "other:secret")
    assert read(reader(other_user, cache_dir=tmp_path / "cache")) == rows
    assert not [span for _, span in server.requests if span]
    assert read(reader(url)) == rows


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "arrow", "tokens"])
def test_arrays_arrow_and_token_files_are_fetched_once(form, server, bucket, tmp_path):
    rows = [{"ids": [n, n]} for n in range(50)]
    (folder := tmp_path / "data").mkdir()
    if form == "json":
        (folder / "a.json").write_text(json.dumps(rows))
    elif form == "arrow":
        feather.write_feather(pa.Table.from_pylist(rows), folder / "a.arrow")
    else:
        write_megatron(folder / "a", [[row["ids"]] for row in rows])
    for path in folder.iterdir():
        upload(server, f"{bucket}/{path.name}", path.read_bytes())
    url = server.url(f"{bucket}/{max(folder.iterdir()).name}")
    for _ in range(2):
        server.requests.clear()
        feed = getattr(rf, f"read_{form}")(url, cache_dir=tmp_path / "cache")
        assert read(feed) == {"ids": [row["ids"] for row in rows]}
    assert not [span for _, span in server.requests if span]


@pytest.mark.slow
def test_a_reader_uses_what_another_process_has_fetched(server, bucket, tmp_path):
    upload(server, key := f"{bucket}/a", save("parquet", tmp_path, range(3000)).read_bytes())
    feed = rf.read_parquet(server.url(key), cache_dir=tmp_path / "cache").shuffle().batch(1000)
    server.requests.clear()
    expected = check_promises(feed, readers=(), rows=3000)
    assert epochs(feed, 2, num_workers=1) == expected
    assert not server.requests


@pytest.mark.slow
def test_an_object_replaced_within_a_second_is_fetched_again(server, bucket, tmp_path):
    for first in (100, 200, 300):
        upload(server, key := f"{bucket}/a", b"n\n%d\n" % first)
        assert read(rf.read_csv(server.url(key), cache_dir=tmp_path)) == {"n": [first]}


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True])
def test_each_request_of_a_filter_is_retried(cached, server, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.001,) * 6)
    upload(server, key := f"{bucket}/a", save("parquet", tmp_path, range(2000)).read_bytes())
    # Every other request for bytes fails, so each of them fails once.
    server.faults[:] = [("GET", how) for _ in range(50) for how in (503, None)]
    options = {"filesystem": server.filesystem(), "cache_dir": tmp_path / "c" if cached else None}
    feed = rf.read_parquet(key, filters=[("n", ">", 1997)], **options)
    assert read(feed) == {"n": [1998, 1999]}
    assert 0 < len(server.faults) < 100
    server.faults.clear()


def test_two_versions_are_never_blended(store):
    watch([old := store.listed()])
    with old.open() as handle:
        assert handle.read_at(9, 0) == store.data[:9]
    store.data = store.replace(1)
    with pytest.raises(rf.DataError, match=CHANGED):
        old.read()
    assert store.listed().read() == store.data


def test_a_file_with_no_telling_version_is_kept_for_one_feed(store):
    os.utime(store.folder / "data", (0, 0))
    listed = store.listed()
    assert [store.scan(listed), store.scan(listed), store.scan(store.listed())] == [1, 0, 1]


def test_damage_is_mended(store):
    store.scan(listed := store.listed())
    paths = sorted(store.cache_dir.glob("*/*"))
    for number, path in enumerate(paths):
        if number % 3 == 0:
            flip(path, number % path.stat().st_size)
        elif number % 3 == 1:
            os.truncate(path, path.stat().st_size // 2)
        else:
            shutil.copy(paths[-3 if number != len(paths) - 3 else 0], path)
    assert [store.scan(listed), store.scan(listed)] == [1, 0]
    shutil.rmtree(store.cache_dir)
    assert [store.scan(listed), store.scan(listed)] == [1, 0]
    with pytest.raises(rf.DataError), listed.open() as handle:
        raise rf.DataError(f"{handle.read_at(1, 0)} arrived damaged")
    assert 0 < store.scan(listed) < 0.05


def test_more_data_than_fits_still_gains_and_gives_way_to_other_data(store):
    store.scan(listed := store.listed(limit := 22 * 4096))
    (notes := next(store.cache_dir.iterdir()) / "notes.1").touch()
    assert [store.scan(listed, seed) for seed in (1, 2)] == pytest.approx([0.5, 0.5], abs=0.01)
    assert bytes_in(store.cache_dir) == limit
    store.data = store.replace(1)
    store.scan(listed := store.listed(limit := 12 * 4096))
    assert store.scan(listed, 1) == pytest.approx(0.75, abs=0.01)
    assert bytes_in(store.cache_dir) == limit and notes.exists()


def test_more_data_than_fits_gains_when_a_job_runs_again(store):
    for job in range(3):
        listed, store.fetched = store.listed(22 * 4096), 0
        for page in (39 - job, *range(40)):
            with listed.open() as handle:
                handle.read_at(PAGE, page * PAGE)
        assert job == 0 or store.fetched < 0.65 * len(store.data)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_limit_holds_among_threads_and_killed_processes(store):
    limit, listed = 30 * 4096, store.listed()
    for seed in range(3):
        if not (child := os.fork()):
            try:
                while True:
                    store.scan(store.listed(limit), seed)
            finally:
                os._exit(1)
        wait_until(lambda: any(store.cache_dir.glob("*/*")))
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda n: store.scan(store.listed(limit), n), range(3)))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert bytes_in(store.cache_dir) <= limit
    store.scan(listed)
    assert store.scan(pickle.loads(pickle.dumps(listed))) == 0


def test_a_full_disk_or_a_frozen_process_only_slows_reading(store, monkeypatch, caplog):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    listed = store.listed()
    with monkeypatch.context() as patch:
        patch.setattr(entries, "spare_bytes", lambda folder: 0)
        assert store.scan(listed) == 1 and bytes_in(store.cache_dir) == 4096
    with monkeypatch.context() as patch:
        patch.setattr(entries, "open", no_space, raising=False)
        assert store.scan(listed) == 1 and caplog.text.count("No space") == 1
    entries._paused_until.clear()
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.01)
    with disk.locked(str(next(store.cache_dir.glob("*/ledger")))):
        assert store.scan(listed) == 1 and "Another process holds it" in caplog.text


def test_wrong_arguments_are_refused_and_local_files_are_not_copied(tmp_path):
    path = save("csv", tmp_path, [1])
    assert read(rf.read_csv(path, cache_dir=tmp_path / "c")) == {"n": [1]}
    assert not (tmp_path / "c").exists()
    for options in ({"cache_bytes": 2**30}, {"cache_dir": "s3://a"}, {"cache_dir": True}):
        with pytest.raises(rf.ArgumentError, match="cache_dir"):
            rf.read_csv(path, **options)
    with pytest.raises(rf.ArgumentError, match="cache_bytes must be at least"):
        rf.read_csv(path, cache_dir=tmp_path, cache_bytes=100)
    with pytest.raises(rf.StorageError, match="cache_dir= cannot be used"):
        rf.read_csv(path.name, filesystem=remote(tmp_path), cache_dir=path)


def test_the_copies_of_knowledge_caches_keep_to_their_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(node := tmp_path / "node"))
    spy, options = Spy(tmp_path), {"filesystem": remote(tmp_path), "cache_bytes": 40_000}
    for name in ("first", "second"):
        for rows in np.arange(1, 11) * 300:
            feed = numbers(rows).shuffle().distill(spy.teacher(), name, **options)
            assert_aligned(epochs(feed.batch(3000)), range(rows))
            assert bytes_in(node) <= 40_000
        assert sorted(spy.rows.values()) == list(range(3000))
        spy.clear()
        copies = {path.name for path in node.rglob("*.segment")}
        assert copies & {path.name for path in (tmp_path / name).rglob("*.segment")}
        assert bytes_in(tmp_path / name) > 100_000

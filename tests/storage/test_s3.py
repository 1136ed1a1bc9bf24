import re
import uuid

import numpy as np
import pytest
from pyarrow import fs

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.cli.main import main
from raydata_feed.storage import changes, file, retries
from raydata_feed.storage.folder import Folder
from tests.files import contents, flip, write_tar
from tests.promises import epochs, numbers, read, write_parquet
from tests.storage.server import S3
from tests.storage.test_changes import CHANGED, READERS, save
from tests.teachers.echo import Spy, assert_aligned
from tests.writing.test_crashes import interrupted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    server = S3()
    yield server
    server.close()


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.01,) * 6)
    server.faults.clear()
    name = uuid.uuid4().hex
    server.filesystem(allow_bucket_creation=True).create_dir(name)
    return name


def keys(server, folder):
    return sorted(i.base_name for i in server.filesystem().get_file_info(fs.FileSelector(folder)))


def large():
    return rf.from_arrays({"n": np.arange(3000), "x": np.random.default_rng(0).random((3000, 600))})


def test_actors_write_and_read_through_a_url(server, bucket, tmp_path):
    url, feed = server.url(f"{bucket}/a set #1"), large().shuffle()
    written = feed.write_recordio(url, num_workers=2, rows_per_shard=2500)
    local = feed.write_recordio(tmp_path, num_workers=0, rows_per_shard=2500)
    assert [list(recordio.read_records(shard)) for shard in written.shards] == [
        list(recordio.read_records(shard)) for shard in local.shards
    ]
    remote, stored = (rf.read_recordio(p, "n").shuffle().batch(500) for p in (url, tmp_path))
    assert epochs(remote, num_workers=2) == epochs(stored)
    server.requests.clear()
    assert read(rf.read_recordio(url, "n").subset([1500]))["n"] == [
        read(feed.select("n"))["n"][1500]
    ]
    (asked,) = [span for request, span in server.requests if re.match("GET.*part-", request)]
    first, last = map(int, re.findall(r"\d+", asked))
    assert first > 2**22 and last - first < 1.1 * 2**20 < len(contents(local)[0]) / 10


def test_a_data_set_is_resumed_shuffled_and_replaced(server, bucket, small_shards):
    folder, storage = f"{bucket}/set", {"filesystem": server.filesystem()}
    interrupted(numbers(6000), folder, **storage)
    with pytest.raises(rf.DataError, match="has not finished"):
        rf.read_recordio(folder, **storage)
    assert numbers(6000).write_recordio(folder, num_workers=0, **storage).kept_shards == 3
    with pytest.raises(FileExistsError):
        numbers(1).write_recordio(folder, num_workers=0, **storage)
    feed = rf.read_recordio(folder, **storage).shuffle(window_bytes=40_000, full=True)
    written = feed.write_recordio(folder, num_workers=0, overwrite=True, **storage)
    assert keys(server, folder) == [
        "manifest.json",
        *(s.rpartition("/")[2] for s in written.shards),
    ]
    assert sorted(read(rf.read_recordio(folder, **storage))["n"]) == list(range(6000))


@pytest.mark.parametrize("how", [500, 503, "reset", "cut"])
def test_passing_failures_are_tried_again(how, server, bucket):
    folder, storage = f"{bucket}/set", {"filesystem": server.filesystem()}
    for request in ("PUT.*part-", "PUT.*manifest", f"GET /{bucket}$") if how != "cut" else ():
        server.fail(request, how, 3)
    numbers(100).write_recordio(folder, num_workers=0, rows_per_shard=60, **storage)
    for request in ("GET.*manifest", "GET.*part-", *["HEAD.*part-"] * (how != "cut")):
        server.fail(request, how, 3)
    assert read(rf.read_recordio(folder, **storage)) == read(numbers(100))
    assert not server.faults


@pytest.mark.parametrize(("how", "tries"), [(403, 1), (503, 7)])
def test_a_lasting_failure_names_the_file(how, tries, server, bucket):
    folder, storage = f"{bucket}/set", {"filesystem": server.filesystem()}
    numbers(10).write_recordio(folder, num_workers=0, **storage)
    server.fail("GET.*part-", how, 20)
    with pytest.raises(rf.StorageError, match=r"set/part-00000.* cannot be read"):
        read(rf.read_recordio(folder, **storage))
    assert len(server.faults) == 20 - tries
    server.faults.clear()
    server.fail("PUT.*part-00001", how, 20)
    with pytest.raises(rf.StorageError, match=r"set/part-00001.* cannot be written"):
        numbers(20).write_recordio(
            folder, num_workers=0, rows_per_shard=10, overwrite=True, **storage
        )
    assert read(rf.read_recordio(folder, **storage)) == read(numbers(10))


def test_every_kind_of_file_is_read_despite_failures(server, bucket, tmp_path):
    filesystem = server.filesystem()
    uploads = {
        "a.parquet": write_parquet(tmp_path / "p", {"n": [1, 2]}, 1).read_bytes(),
        "a.csv": b"n\n1\n2\n",
        "a.jsonl": b'{"n": 1}\n{"n": 2}\n',
        "a.tar": write_tar(tmp_path / "t", [("a.cls", b"1"), ("b.cls", b"2")]).read_bytes(),
    }
    for name, data in uploads.items():
        with filesystem.open_output_stream(f"{bucket}/in/{name}") as stream:
            stream.write(data)
    readers = [rf.read_parquet, rf.read_csv, rf.read_jsonl, rf.read_webdataset]
    for name, reader in zip(uploads, readers, strict=True):
        server.fail(f"GET.*{name}", "cut", 2)
        assert [*read(reader(f"{bucket}/in/{name}", filesystem=filesystem)).values()][-1] == [1, 2]
    rows = read(rf.read_files(server.url(f"{bucket}/in/a.*")))
    assert dict(zip(rows["path"], rows["data"], strict=True)) == uploads
    assert not server.faults


def test_a_record_writer_that_fails_leaves_no_object(server, bucket):
    with recordio.Writer(server.url(f"{bucket}/a/good")) as writer:
        writer.write(b"x")
    with pytest.raises(KeyError), recordio.Writer(server.url(f"{bucket}/a/bad"), "none", 1) as bad:
        bad.write(b"x")
        raise KeyError
    assert keys(server, f"{bucket}/a") == ["good"]
    assert rf.index_recordio(server.url(f"{bucket}/a"), names="x").num_rows == 1


def test_the_command_converts_there_and_back_and_shows_no_secret(server, bucket, tmp_path, capsys):
    source = write_parquet(tmp_path / "a.parquet", {"n": [1, 2]})
    shards, back = server.url(f"{bucket}/set"), server.url(f"{bucket}/back.parquet")
    assert main(["convert", str(source), shards]) == main(["convert", shards, back]) == 0
    assert main(["verify", shards]) == main(["inspect", back]) == 0
    assert read(rf.read_parquet(back)) == {"n": [1, 2]}
    for wrong in (server.url(f"{bucket}/none"), f"{shards}&unknown=1"):
        assert main(["inspect", wrong]) == 2
    assert main(["convert", shards, server.url("no-bucket/set")]) == 2
    assert "hidden" not in "".join(capsys.readouterr())


def test_an_interrupt_while_the_manifest_is_written_keeps_the_old_one(server, bucket, monkeypatch):
    folder, options = f"{bucket}/set", {"filesystem": server.filesystem(), "num_workers": 0}
    numbers(3).write_recordio(folder, **options)
    write = Folder._write

    def interrupt(stream):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        Folder,
        "_write",
        lambda self, opened, name, data: write(
            self, opened, name, interrupt if name == "manifest.json" else data
        ),
    )
    with pytest.raises(KeyboardInterrupt):
        numbers(5).write_recordio(folder, overwrite=True, **options)
    assert read(rf.read_recordio(server.url(folder))) == read(numbers(3))


def test_a_knowledge_cache_is_copied_once_to_each_node(server, bucket, tmp_path, monkeypatch):
    spy, cache = Spy(tmp_path), server.url(f"{bucket}/cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first node"))
    for rows in range(40, 440, 40):
        read(numbers(rows).distill(spy.teacher(), cache))
    assert sorted(spy.rows.values()) == list(range(400))
    spy.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second node"))
    server.requests.clear()
    server.fail(r"GET .*\.segment", 503, 2)
    for seed in range(2):
        feed = (
            numbers(400)
            .shuffle(seed)
            .distill(spy.teacher(), f"{bucket}/cache", filesystem=server.filesystem())
        )
        assert_aligned(epochs(feed.batch(64)), range(400))
    copies = [sorted(p.name for p in node.rglob("*.segment")) for node in tmp_path.glob("* node")]
    assert spy.loads.values() == [] and copies[0] == copies[1] and len(copies[0]) < 8
    assert (
        sum(bool(re.match(r"GET .*\.segment", r)) for r, _ in server.requests) == len(copies[0]) + 2
    )
    for number, copy in enumerate((tmp_path / "second node").rglob("*.segment")):
        flip(copy, -(number % 2))
    assert_aligned(epochs(feed.batch(64)), range(400))
    assert spy.loads.values() == []


def upload(server, key, data):
    with server.filesystem().open_output_stream(key, compression=None) as stream:
        stream.write(data)


@pytest.mark.parametrize("form", READERS)
def test_an_object_may_be_uploaded_again_but_not_replaced(form, server, bucket, tmp_path):
    key, storage = f"{bucket}/data.{form}", server.filesystem()
    data = save(form, tmp_path, range(100, 120)).read_bytes()
    upload(server, key, data)
    feed = READERS[form](key, filesystem=storage)
    rows = read(feed)
    upload(server, f"{bucket}/copy", data)
    storage.copy_file(f"{bucket}/copy", key)  # A copy has an ETag of another form.
    assert read(feed) == rows
    upload(server, key, save(form, tmp_path, range(200, 220)).read_bytes())
    with pytest.raises(rf.DataError, match=CHANGED):
        read(feed)


@pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")
@pytest.mark.parametrize("form", ["csv", "csv.gz"])
def test_the_etag_shows_one_changed_value_in_mid_epoch(form, server, bucket, tmp_path):
    key, values = f"{bucket}/data.{form}", list(range(10**17, 10**17 + 300_000))
    upload(server, key, data := save(form, tmp_path, values).read_bytes())
    feed = rf.read_csv(key, filesystem=server.filesystem()).shuffle(window_bytes=2**19)
    with feed.batch(1000).loader(0, prefetch_bytes=2**18) as loader:
        next(batches := iter(loader))
        upload(server, key, data.replace(b"%d" % values[250_000], b"%d" % values[0]))
        with pytest.raises(rf.DataError, match=CHANGED):
            list(batches)


def test_watching_costs_few_requests(server, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "MOST_REMOTE_FILES", 3)
    storage = server.filesystem()
    for number in range(12):
        upload(server, f"{bucket}/files/{number}", b"x")
    server.requests.clear()
    feed = rf.read_files(f"{bucket}/files", filesystem=storage)
    assert sum("/files/" in request[:-1] for request, _ in server.requests) == 2 * 3
    loader = feed.batch(100).loader(0)  # It samples the content, for saved state.
    server.requests.clear()
    assert sum(batch.num_rows for batch in loader) == 12 == len(server.requests) / 2
    upload(server, f"{bucket}/a", save("parquet", tmp_path, range(3000)).read_bytes())
    monkeypatch.setattr(file, "_REQUESTS_AT_ONCE", 1)  # Each further one at once opens a handle.
    read(feed := rf.read_parquet(f"{bucket}/a", filesystem=storage))  # This caches the footer.
    loader = feed.batch(3000).loader(0)
    server.requests.clear()
    assert sum(batch.num_rows for batch in loader) == 3000
    # Each of the three row groups needs its bytes, and then a check that they were the original's.
    assert sorted(request.split()[0] for request, _ in server.requests) == 3 * ["GET"] + 3 * [
        "HEAD"
    ]

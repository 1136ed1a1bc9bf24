"""Plain Azure Blob storage, which has no rename, on Azurite."""

import traceback
import uuid

import pytest

import raydata_feed as rf
from raydata_feed.storage import retries
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import like_given
from tests.promises import epochs, numbers, read
from tests.storage.servers import Azure
from tests.teachers.echo import Spy, assert_aligned
from tests.writing.test_crashes import interrupted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Azure(tmp_path_factory.mktemp("azurite"))
    yield server
    server.close()


@pytest.fixture
def container(server, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.01,) * 6)
    server.faults.clear()
    server.after_each = lambda: None
    server.filesystem().create_dir(name := uuid.uuid4().hex)
    return name


@pytest.mark.parametrize(
    "start", ["c@a.dfs.core.windows.net", "a.blob.core.windows.net/c", "a@c", "a@localhost:1/c"]
)
def test_a_written_file_is_named_in_the_form_of_the_url(start):
    url = f"abfs://{start}/set?sig=x"
    assert like_given(url, None, "c/set/a") == f"abfs://{start}/set/a?sig=x"


def test_a_data_set_is_resumed_and_replaced(server, container):
    folder, options = f"{container}/a set", {"filesystem": server.filesystem()}
    interrupted(numbers(30), folder, files=1, rows_per_shard=20, **options)
    with pytest.raises(rf.DataError, match="has not finished"):
        rf.read_recordio(folder, **options)
    written = numbers(30).write_recordio(folder, num_workers=0, rows_per_shard=20, **options)
    assert written.kept_shards == 1
    assert read(rf.read_recordio(server.url(folder))) == read(numbers(30))
    with pytest.raises(FileExistsError):
        numbers(1).write_recordio(folder, num_workers=0, **options)
    (shard,) = numbers(7).write_recordio(server.url(folder), num_workers=0, overwrite=True).shards
    assert read(rf.read_recordio(shard)) == read(numbers(7))
    assert len(Folder.of(folder, **options).files()) == 2


def test_a_file_is_absent_or_whole_after_every_request(server, container):
    folder, seen = Folder(server.filesystem(server.direct), container), []

    def look():
        file = folder.find("a.parquet")
        if not seen or seen[-1] != (file and file.read()):
            seen.append(file and file.read())

    server.after_each = look
    for rows in (3, 5):
        numbers(rows).write_parquet(server.url(folder / "a.parquet"), num_workers=0, overwrite=True)
    assert [data and data[-4:] for data in seen] == [None, b"PAR1", b"PAR1"]
    assert list(folder.files()) == ["a.parquet"]


def test_a_busy_server_is_asked_again(server, container):
    url = server.url(f"{container}/set")
    # Azure's client tries four times by itself.
    for request in ("GET.*comp=list", "PUT.*part-.*comp=block&", "PUT.*/manifest.json", "DELETE"):
        server.fail(request, 503, 5)
    numbers(9).write_recordio(url, num_workers=0)
    for request in ("HEAD.*part-", "GET.*part-"):
        server.fail(request, 503, 5)
    assert read(rf.read_recordio(url)) == read(numbers(9))
    assert not server.faults


def test_errors_show_no_signature(server, container):
    numbers(3).write_parquet(url := server.url(f"{container}/a.parquet"), num_workers=0)
    feed, signature = rf.read_parquet(url), url.rpartition("sig=")[2][:12]
    server.fail("GET|HEAD", 403, 100)
    for action in (lambda: read(feed), lambda: rf.read_parquet(url)):
        with pytest.raises(rf.StorageError, match="403") as caught:
            action()
        assert signature not in "".join(traceback.format_exception(caught.value))


def test_a_knowledge_cache_is_written_and_read(server, container, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spy = Spy(tmp_path)
    for _ in range(2):
        feed = numbers(20).distill(spy.teacher(), server.url(f"{container}/cache"))
        assert_aligned(epochs(feed.batch(20)), range(20))
    assert sorted(spy.rows.values()) == list(range(20))

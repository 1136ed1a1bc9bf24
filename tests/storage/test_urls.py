"""The URLs that fsspec opens, the Hugging Face Hub's among them, and servers that are down."""

import json
import traceback
import uuid
from datetime import timedelta

import fsspec
import pytest
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.storage import filesystems, retries
from tests.promises import check_promises, numbers, read
from tests.storage.servers import Hub, dead_address

ROOT = "hf://datasets/team/data"
FILES = {
    "my set/a-08.csv": b"n\n0\n",
    "my set/a-09.csv": b"n\n1\n",
    "my set/a-10.csv": b"n\n2\n",
    "my set/k=a%20b/#1.csv": b"n\n3\n",
}
PATTERNS = {
    "my set": [0, 1, 2, 3],
    "my set/*.csv": [0, 1, 2],
    "my%20set/a-09.csv": [1],
    "**/*.csv": [0, 1, 2, 3],
    "*/a-{09..10}.csv": [1, 2],
    "my set/a-0?.csv": [0, 1],
    "my set/a-0[9].csv": [1],
    "my set/k=a%20b/#1.csv": [3],
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.001,) * 6)


@pytest.fixture
def hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    hub = Hub()
    hub.push(FILES)
    # The library has read the variable by now, if another test has imported it.
    monkeypatch.setenv("HF_ENDPOINT", endpoint := f"http://{hub.address}")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    yield hub
    hub.close()


def test_patterns_and_spaces_work_in_fsspec_urls(tmp_path):
    for root in (f"memory://{uuid.uuid4().hex}", f"file://{tmp_path}"):
        for name, data in FILES.items():
            with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True) as file:
                file.write(data)
        for pattern, rows in PATTERNS.items():
            assert read(rf.read_csv(f"fsspec+{root}/{pattern}"))["n"] == rows, pattern
        (shard,) = numbers(3).write_recordio(f"fsspec+{root}/an out/", num_workers=0).shards
        assert shard.startswith(f"fsspec+{root}/an out/part-")
        assert read(rf.read_recordio(shard)) == read(numbers(3))
    with pytest.raises(rf.StorageError, match="nonesuch"):
        rf.read_csv("fsspec+nonesuch://a")


def test_patterns_and_spaces_work_on_the_hub(hub):
    for pattern, rows in PATTERNS.items():
        assert read(rf.read_csv(f"{ROOT}/{pattern}"))["n"] == rows, pattern
    check_promises(rf.read_csv(f"{ROOT}/**/*.csv").shuffle().batch(3), readers=(), rows=4)
    for url, problem in {
        f"{ROOT}/*.txt": "no data file",
        f"{ROOT}@none/*.csv": "revision not found",
        "hf://datasets/team/other/*.csv": "If the repo is private",
    }.items():
        with pytest.raises(rf.StorageError, match=problem):
            rf.read_csv(url)


@pytest.mark.parametrize(
    "revision", ["~parquet", "refs%2Fconvert%2Fparquet", "refs/convert/parquet"]
)
def test_a_revision_is_read(revision, hub, tmp_path):
    numbers(5).write_parquet(path := tmp_path / "a.parquet", num_workers=0)
    hub.push({"default/train/0000.parquet": path.read_bytes()}, "refs/convert/parquet")
    for below in ("", "/*/train/*.parquet"):
        assert read(rf.read_parquet(f"{ROOT}@{revision}{below}")) == read(numbers(5))


def test_a_feed_keeps_its_commit_and_a_new_one_sees_a_push(hub, tmp_path):
    hub.fail("/tree/", 503, 2)
    old = rf.read_csv(url := f"{ROOT}/my set/a-08.csv", cache_dir=tmp_path)
    uncached = rf.read_csv(url)
    hub.push(FILES | {"my set/a-08.csv": b"n\n7\n"})
    assert read(rf.read_csv(url, cache_dir=tmp_path)) == {"n": [7]}
    assert read(uncached) == read(old) == {"n": [0]}
    hub.requests.clear()
    assert read(rf.read_csv(url, cache_dir=tmp_path)) == {"n": [7]}
    assert not [request for request in hub.requests if "/resolve/" in request]


def test_a_web_address_keeps_its_credentials_to_itself(hub):
    pytest.importorskip("aiohttp")
    hub.push({"a.csv": b"n\n1\n", "b.csv": b"n\n1,2\n"})
    url = "fsspec+http://me:{0}@" + hub.address + "/datasets/team/data/resolve/main/{1}?sig={0}"
    states = []
    for secret in ("hidden1", "hidden2"):
        with rf.read_csv(url.format(secret, "a.csv")).batch(1).loader(0) as loader:
            assert [batch["n"].tolist() for batch in loader] == [[1]]
            states.append(json.dumps(loader.state_dict()))
        assert hub.requests[-1].endswith(f"a.csv?sig={secret}")
    assert states[0] == states[1]
    for address in (url.format(secret, "b.csv"), url.format(secret, "c.csv")):
        with pytest.raises(rf.FeedError, match=r"[bc]\.csv") as caught:
            read(rf.read_csv(address))
        assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_the_client_of_gcs_gets_a_limit_on_its_own_retries(monkeypatch):
    monkeypatch.setattr(filesystems, "_GCS_RETRY_TIME", timedelta(milliseconds=1))
    monkeypatch.setattr(retries, "PAUSES", ())
    address = dead_address()
    given = fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=address)
    for path, filesystem in [
        (f"gs://anonymous@bucket/a?scheme=http&endpoint_override={address}", None),
        ("a", fs.SubTreeFileSystem("bucket", given)),
    ]:
        with pytest.raises(rf.StorageError, match="a cannot be listed") as caught:
            rf.read_csv(path, filesystem=filesystem)
        assert retries.may_pass(caught.value.__cause__)


def test_a_client_that_is_slow_to_fail_gets_fewer_tries(monkeypatch):
    tries = []

    def fail():
        tries.append(None)
        raise TimeoutError

    monkeypatch.setattr(retries.time, "monotonic", lambda: 20.0 * len(tries))
    for is_long, count in ((False, 3), (True, 7)):
        tries.clear()
        with pytest.raises(TimeoutError):
            retries.retrying(fail, is_long=is_long)
        assert len(tries) == count

"""Servers that accept connections and never answer."""

import socket
import threading

import pytest
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.storage import silence


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(silence, "SECONDS", 0.1)


def test_a_silent_server_of_gcs_is_reported_without_a_retry():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        filesystem = fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=address)
        with pytest.raises(rf.StorageError, match=r"bucket/a cannot be listed: .* not answered"):
            rf.read_csv("bucket/a", filesystem=filesystem)


def test_a_long_call_goes_on_while_the_server_answers_probes():
    probes = threading.Semaphore(0)

    def call():
        return all(probes.acquire(timeout=30) for _ in range(3))

    assert silence.answered(call, probes.release)


def test_a_read_that_falls_silent_raises_and_keeps_its_file_open():
    class Handle:
        def read_at(self, size, offset):
            return ended.wait()

        def close(self):
            pytest.fail("the file was closed under the read")

    ended = threading.Event()
    with pytest.raises(silence.SilentServer), silence.WatchedHandle(Handle(), ended.wait) as file:
        file.read_at(1, 0)
    ended.set()

"""Propeller's protocol, from plain ZeroMQ sockets."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import zmq
from google.protobuf.message import DecodeError

import raydata_feed as rf
from raydata_feed.cli.main import main
from raydata_feed.formats.slots import decode_slots, encode_slots
from raydata_feed.formats.slots_pb2 import Slot, Slots
from raydata_feed.teachers.slotted import _slot_of
from raydata_feed.wire.server import Server
from tests.files import GOLDEN
from tests.processes import is_running, wait_until, write_script
from tests.promises import epochs
from tests.teachers.echo import sentences, teacher_of
from tests.writing.test_shards import sparse_and_graphs

MESSAGES = sorted((GOLDEN / "propeller").glob("*.bin"))


def exchange(address, *frames, kind=zmq.REQ):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(address)
        socket.send_multipart(frames)
        return socket.recv_multipart()[-1]


def message(**slot):
    return Slots(slots=[Slot(**slot)]).SerializeToString()


@pytest.mark.parametrize("path", MESSAGES, ids=lambda path: path.stem)
def test_the_originals_messages_byte_for_byte(path):
    stored = np.load(path.with_suffix(".npz"))
    arrays = [
        stored[f"s{n}"]
        for n in range(len(json.loads(path.with_suffix(".json").read_text())["slots"]))
    ]
    assert encode_slots(arrays) == path.read_bytes()
    for ours, theirs in zip(decode_slots(path.read_bytes()), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_unknown_size_another_byte_order_and_odd_booleans():
    assert decode_slots(message(type=1, dims=[-1, 2], data=bytes(8)))[0].shape == (2, 2)
    assert decode_slots(encode_slots([np.array([258], ">i4")]))[0].tolist() == [258]
    assert decode_slots(message(dims=[2], data=b"\0\7"))[0].tobytes() == b"\0\1"


@pytest.mark.parametrize("seed", range(3))
def test_damaged_messages_decode_or_are_refused(seed):
    rng, refused = np.random.default_rng(seed), 0
    whole = np.frombuffer((GOLDEN / "propeller" / "all_types.bin").read_bytes(), np.uint8)
    for _ in range(500):
        data = whole[: rng.choice([len(whole), rng.integers(1, len(whole))])].copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        try:
            assert sum(array.nbytes for array in decode_slots(data.tobytes())) < len(data)
        except rf.DataError:
            refused += 1
    assert 200 < refused < 500


def mirror(batch):
    if batch["slot0"].size and batch["slot0"].flat[0] == 666:
        raise ValueError("planted")
    return {f"out{n}": column for n, column in enumerate(batch.values())}


@pytest.fixture(scope="module")
def address():
    with teacher_of(mirror, None, batch_size=3).listen(0, max_request_bytes=2**20) as serving:
        yield serving.address


def test_all_ten_types_come_back_and_only_loopback_is_open(address):
    request = (GOLDEN / "propeller" / "all_types.bin").read_bytes()
    assert exchange(address, request) == exchange(address, request, kind=zmq.DEALER) == request
    assert exchange(address, empty := encode_slots([np.zeros((0, 3))])) == empty
    port = int(address.rpartition(":")[2])
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [at.ip for at in listening if at.port == port] == ["127.0.0.1"]
    with pytest.raises(rf.ResourceError, match=f"cannot listen on port {port}"):
        Server("127.0.0.1", port, list, 1)


BAD_REQUESTS = {
    "not a Slots message": [b"cos\nsystem\n(S'true'\ntR."],
    "has 0 slot": [b""],
    "one frame, not 2": [b"a", b"b"],
    "over this server's limit": [encode_slots([np.zeros(2**18)])],
    "over 1,024 slots": [b"\n\0" * 2**18],
    "unknown type 7": [message(type=7)],
    "are not float32 of dims": [message(type=5, dims=[3], data=bytes(8))],
    "impossible dims": [message(type=5, dims=[2**62, 0])],
    "at most 1,048,576 rows": [message(type=5, dims=[2**39, 0])],
    r"have dims \[\(\)\]": [encode_slots([np.zeros(())])],
    "need one first axis": [encode_slots([np.zeros(2), np.zeros(3)])],
    "ValueError: planted$": [encode_slots([np.array([666])])],
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_gets_an_error_and_the_server_lives_on(cause, address):
    reply = exchange(address, *BAD_REQUESTS[cause])
    assert re.search(f"^FAILED: .*{cause}", reply.decode())
    with pytest.raises(DecodeError):
        Slots.FromString(reply)
    assert exchange(address, good := encode_slots([np.arange(7)])) == good


def test_more_clients_than_handlers_get_their_own_replies(address):
    requests = [encode_slots([np.arange(n, 2 * n)]) for n in range(1, 41)]
    with ThreadPoolExecutor(40) as threads:
        assert list(threads.map(lambda request: exchange(address, request), requests)) == requests


def test_a_server_as_a_teacher(address):
    outputs = {"again": rf.sequence("int64"), "m": None}
    teacher = rf.Teacher.remote(address, ["ids", "n"], outputs, version=1, replicas=2)
    feed = sentences(200).shuffle().distill(teacher).batch(16)
    expected = epochs(feed)
    assert all((r["again"], r["m"]) == (r["ids"], r["n"]) for *_, rows in expected for r in rows)
    assert epochs(feed, num_workers=1) == expected
    with pytest.raises(rf.TeacherError, match=f"{address} replied: ValueError: planted"):
        rf.Teacher.remote(address, "n", "m", version=1)({"n": [666]})
    pair = rf.Teacher.remote(address, ["a", "b"], {"x": None, "y": rf.sequence("i8")}, version=1)
    with pytest.raises(rf.SchemaError, match="whose tokens they are cannot be told"):
        pair({"a": [[1, 1], [2]], "b": [[7], [8, 8]]})
    with pytest.raises(rf.SchemaError, match=r"replied with 1 slot.* names 2"):
        rf.Teacher.remote(address, "n", ["a", "b"], version=1)({"n": [1]})


@contextmanager
def served(handler, port=0):
    server = Server("127.0.0.1", port, handler, 2**20)
    try:
        yield server
    finally:
        server.close()


def test_a_server_that_hangs_goes_away_and_comes_back():
    free, reached = threading.Event(), threading.Event()
    with served(lambda slots: reached.set() or (free.wait(60) and slots)) as server:
        hasty = rf.Teacher.remote(server.address, "n", "m", version=1, timeout=0.3)
        with pytest.raises(TimeoutError, match=r"(?s)no reply within timeout=0.3 s.*teacher tcp"):
            hasty({"n": [1]})
        patient = rf.Teacher.remote(server.address, "n", "m", version=1)
        reached.clear()
        waiting = ThreadPoolExecutor(1).submit(patient, {"n": [2]})
        assert reached.wait(30)
    with pytest.raises(TimeoutError, match=f"no server at {server.address}"):
        hasty({"n": [1]})
    with served(list, int(server.address.rpartition(":")[2])):
        assert waiting.result(30)["m"] == [2]
        hasty.close()
        assert patient({"n": [3]})["m"] == [3]
    free.set()


def test_the_teach_command(tmp_path):
    write_script(
        tmp_path,
        """
        def load():
            return lambda b: {"unwanted": b["x"], "size": [len(t) for t in b["t"]], "y": b["x"] * 2}
        """,
        "my_model.py",
    )
    flags = "--port 0 --inputs t,x --text t --outputs y,size"
    command = [sys.executable, "-P", "-m", "raydata_feed", "teach", "my_model:load", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.fullmatch(
                r"listening on (tcp://127\.0\.0\.1:\d+)\n", server.stdout.readline()
            )[1]
            teacher = rf.Teacher.remote(address, ["t", "x"], ["y", "size"], version=1)
            made = teacher({"t": ["é\0b", "", "a"], "x": [1, 2, 3]})
            family = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    assert (made["y"].tolist(), made["size"].tolist()) == ([2, 4, 6], [3, 0, 1])
    wait_until(lambda: not any(is_running(process.pid) for process in family))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("json", "MODULE:FUNCTION"),
        ("absent:load", "No module named"),
        ("json:loads", "no argument"),
    ],
)
def test_teach_with_no_such_model(model, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["teach", model, "--port", "0"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["ids", "nested", "graph"])
def test_what_no_slot_can_hold_is_refused_before_it_is_sent(name):
    with pytest.raises(rf.SchemaError, match=f"'{name}' is sparse or a graph"):
        _slot_of(sparse_and_graphs().batch(3).batch_at(0)[name], name)

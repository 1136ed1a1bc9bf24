import asyncio
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from functools import partial

import numpy as np
import pytest
import zmq

import raydata_feed as rf
from raydata_feed.compat import propeller
from raydata_feed.compat.propeller import InferenceBaseClient, InferenceClient, InferenceServer
from raydata_feed.compat.propeller.interface_pb2 import Slot, Slots
from raydata_feed.wire.server import Server
from tests.files import GOLDEN
from tests.processes import is_running, missing, run_python, wait_until


@pytest.fixture(scope="module")
def address():
    def load(folder):
        def model(first, *others):
            if (first == -1).any():
                raise KeyError("no such word")
            if (first == -2).any():
                return np.array([os.getpid()])
            first += len(folder)
            return [first, *others[::-1]]

        return model

    with InferenceServer("dir", 1, load=load).start(0) as server:
        yield server.address


def plain_server(handler):
    return closing(Server("127.0.0.1", 0, handler, 2**20))


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("propeller/*.bin")), ids=lambda p: p.stem)
def test_golden_files_match_byte_for_byte(path):
    stored = np.load(path.with_suffix(".npz"))
    arrays, data = [stored[f"s{n}"] for n in range(len(stored))], path.read_bytes()
    assert propeller.nparray_list_serialize(arrays) == data
    assert Slots(slots=map(propeller.numpy_to_slot, arrays)).SerializeToString() == data
    one_by_one = map(propeller.slot_to_numpy, Slots.FromString(data).slots)
    for array, *ours in zip(
        arrays, propeller.nparray_list_deserialize(data), one_by_one, strict=True
    ):
        for own in ours:
            np.testing.assert_array_equal(own, array, strict=True)
            assert own.flags.writeable


def test_what_no_slot_holds_is_the_originals_kind_of_error():
    assert propeller.numpy_to_slot(np.zeros(1, "f4")).type == Slot.FP32
    with pytest.raises(RuntimeError, match="complex64"):
        propeller.numpy_to_slot(np.zeros(1, "c8"))
    with pytest.raises(ValueError, match="slot 1 must be a NumPy array, not a list"):
        InferenceBaseClient("tcp://127.0.0.1:1")(np.zeros(1), [1])


def test_paddles_own_tensors():
    if not importlib.util.find_spec("paddle"):
        missing("needs paddlepaddle")
    code = """if True:
        import sys
        import numpy as np
        from raydata_feed.compat import propeller as p
        assert "paddle" not in sys.modules
        for dtype in ("float32", "int32", "int64"):
            slot = p.numpy_to_slot(array := np.arange(6, dtype=dtype).reshape(3, 2).T)
            tensor = p.slot_to_paddlearray(slot)
            import paddle
            assert isinstance(tensor, paddle.base.core.PaddleTensor) and tensor.shape == [2, 3]
            np.testing.assert_array_equal(tensor.as_ndarray(), array, strict=True)
            for either in (tensor, paddle.to_tensor(array)):
                assert p.paddlearray_to_slot(either) == slot
        for array in (np.zeros(0, "f4"), np.zeros(1, "f8")):
            try:
                p.slot_to_paddlearray(p.numpy_to_slot(array))
            except RuntimeError:
                print("refused")
    """
    assert run_python("-c", code).stdout.split()[-2:] == ["refused", "refused"]


def test_the_originals_client_works_against_our_server(address, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path]
    if subprocess.run([*install, "paddle-propeller==0.5.1.dev1"], capture_output=True).returncode:
        missing("needs to download paddle-propeller")
    code = f"""if True:
        import numpy as np
        from propeller.service.client import InferenceBaseClient
        made = InferenceBaseClient({address!r})(np.array([[1, 2]]), np.array([0.5], "float32"))
        print([(array.dtype.name, array.tolist()) for array in made])
    """
    # Its generated messages are too old for the compiled protobuf.
    old = {"PYTHONPATH": str(tmp_path), "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    output = run_python("-c", code, env=os.environ | old).stdout
    assert "[('int64', [[4, 5]]), ('float32', [0.5])]" in output


def test_requests_keep_their_shapes_and_calls_are_cut_and_joined_in_order(address):
    assert address.startswith("tcp://127.0.0.1:")
    with InferenceBaseClient(address) as client:
        made = client(np.array(1), np.ones((2, 3), "f4"), np.zeros(5, "i4"))
    assert [(a.shape, a.dtype.name) for a in made] == [
        ((), "int64"),
        ((5,), "int32"),
        ((2, 3), "float32"),
    ]

    async def inside_a_loop(*arrays):
        return InferenceClient(address, batch_size=7, num_coroutine=4)(*arrays)

    first, second = asyncio.run(inside_a_loop(np.arange(100), np.eye(100, 2)))
    assert first.tolist() == list(range(3, 103)) and np.array_equal(second, np.eye(100, 2))
    assert InferenceClient(address)(np.zeros((0, 4), "f4"))[0].shape == (0, 4)
    with pytest.raises(ValueError, match=r"one first axis, but .*\(2,\), \(3,\)"):
        InferenceClient(address)(np.zeros(2), np.zeros(3))


def test_the_server_outlives_bad_requests_and_a_killed_worker(address):
    client = InferenceClient(address, batch_size=2, timeout=120)
    with pytest.raises(RuntimeError, match=r"rows 2 to 4 failed.*KeyError: 'no such word'"):
        client(np.array([0, 1, -1, 3]))
    with zmq.Context() as context, context.socket(zmq.REQ) as raw:
        raw.connect(address)
        raw.send(b"\xff junk")
        assert b"not a Slots message" in raw.recv()
    os.kill(int(client(np.array([-2]))[0][0]), signal.SIGKILL)
    assert client(np.arange(3))[0].tolist() == [3, 4, 5]


def test_a_model_that_does_not_load_opens_no_port():
    with pytest.raises(TypeError, match="pass load="):
        InferenceServer("some/dir", 1)
    server = InferenceServer(lambda: open("/no/such/model"))  # noqa: SIM115
    with pytest.raises(FileNotFoundError, match="/no/such/model"):
        server.listen(0)
    assert server.address is None


def test_listen_blocks_until_ctrl_c_ends_its_workers(monkeypatch, tmp_path, address):
    """Beside the module's server, in the same folder."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def load():
        (tmp_path / str(os.getpid())).touch()
        return lambda array: array

    def use_and_interrupt():
        wait_until(lambda: server.address, 200)
        answers.extend(InferenceBaseClient(server.address)(np.array([5])))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    server, answers = InferenceServer(load, n_devices=2), []
    threading.Thread(target=use_and_interrupt, daemon=True).start()
    # A job in a shell's background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    server.listen("0")
    signal.signal(signal.SIGINT, before)
    workers = list(map(int, os.listdir(tmp_path)))
    assert InferenceBaseClient(address)(np.array([5])) == [8]
    assert answers == [5] and len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))


def test_clients_give_up_in_time_and_can_be_used_again():
    def answers(client):
        with suppress(rf.FeedError):  # A busy machine may miss so short a timeout.
            return client(np.array([0.0]))[0].tolist() == [0.0]

    with plain_server(lambda arrays: time.sleep(float(arrays[0][0])) or arrays) as server:
        for client, error in [
            (InferenceBaseClient(server.address, timeout=0.2), TimeoutError),
            (InferenceClient(server.address, timeout=0.2), RuntimeError),
        ]:
            with pytest.raises(error, match=r"timeout=0\.2|reached in 0\.2"):
                client(np.array([5.0]))
            wait_until(partial(answers, client))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        client = InferenceClient(f"tcp://127.0.0.1:{silent.getsockname()[1]}", 1, timeout=0.2)
        with pytest.raises(rf.TeacherError, match="no server at"):
            client(np.zeros(20_000))


def test_num_coroutine_requests_are_under_way_at_once():
    three = threading.Barrier(3, timeout=60)
    with plain_server(lambda arrays: (three.wait(), arrays)[1]) as server:
        client = InferenceClient(server.address, 1, num_coroutine=3, timeout=60)
        assert client(np.arange(6))[0].tolist() == list(range(6))

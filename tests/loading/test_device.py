"""With `--quick` nothing here needs Ray, so this file runs wherever there is a GPU."""

import collections
import dataclasses
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import raydata_feed as rf
from raydata_feed.loading import staging
from tests.promises import ids_of, numbers, record
from tests.samples import random_graphs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = pytest.param("cuda", marks=needs_gpu)
FEED = rf.from_arrays(
    {"x": np.arange(20.0), "ids": [[n] * (n % 3) for n in range(20)], "text": list("abcd" * 5)}
).batch(9)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_batches_and_positions_are_the_same_on_a_device(device):
    on_host, moved = FEED.loader(0), FEED.loader(framework="torch", device=[device])
    for _ in range(2):
        for expected, (batch,) in zip(on_host, moved, strict=True):
            assert record(batch) == record(expected)
            assert moved.state_dict() == on_host.state_dict()
            assert batch["ids"].pad(7)[0].tolist() == expected["ids"].pad(7)[0].tolist()


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_every_tensor_reaches_the_device(device):
    batch = next(iter(FEED.loader(0, framework="torch", device=device)))
    ragged = batch["ids"]
    tensors = [
        batch["x"],
        ragged.values,
        *ragged.offsets,
        *ragged.pad(),
        batch.row_ids,
        batch.valid,
    ]
    assert {tensor.device.type for tensor in tensors} == {device}
    assert batch["text"][:2] == ["a", "b"]


@pytest.mark.parametrize("device", ["cpu", "meta", CUDA])
def test_graphs_and_sparse_rows_reach_the_device(device):
    columns = {
        "g": random_graphs(3, seed=1),
        "s": [[(1, 2)], [], [(0, 3)]],
        "ss": [[[1]], [], [[0]]],
    }
    feed = rf.from_arrays(
        columns, schema={"s": rf.sparse(2, "f4"), "ss": rf.sequence(rf.sparse(2))}
    )
    ((batch,),) = feed.batch(3).loader(0, framework="torch", device=[device])
    graphs = batch["g"].sorted_by_target()
    tensors = [graphs.edges, graphs.node_offsets, graphs.edge_offsets, graphs.node_graph]
    tensors += [graphs.node_feat["x"], graphs.edge_feat["edge_attr"], graphs.in_degree()]
    for rows in (batch["s"], batch["ss"].values):
        tensors += [rows.indptr, rows.indices, rows.to_dense()]
    assert {tensor.device.type for tensor in tensors} == {device}
    if device != "meta":
        assert record(batch) == record(feed.batch(3).batch_at(0))
        assert batch["s"].to_torch().to_dense().tolist() == [[0, 2], [0, 0], [3, 0]]


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_tensors_inside_a_collated_value_reach_the_device(device):
    Pair = collections.namedtuple("Pair", "x text")

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        x: object

    class Plain:
        def __init__(self, x):
            self.x = x

    def collate(batch):
        x = batch["x"]
        return [{"a": (x,)}, Pair(x, "kept"), Frozen(x), Plain(x), collections.UserDict(x=x)]

    loader = FEED.loader(0, framework="torch", device=device, collate=collate)
    nested, pair, frozen, other, mapping = next(iter(loader))
    tensors = [nested["a"][0], pair.x, frozen.x, other.x, mapping["x"], loader.last.row_ids]
    assert {tensor.device.type for tensor in tensors} == {device}
    assert pair.text == "kept"


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_what_is_not_for_the_device_stays_as_it_is_in_a_collated_value(device):
    def collate(batch):
        packed = pack_sequence([batch["x"][:1], batch["x"]], enforce_sorted=False)
        return Data(num_nodes=7, name="a", y=batch["x"], tags=["b", 1]), packed

    Data = pytest.importorskip("torch_geometric.data").Data
    data, packed = next(iter(FEED.loader(0, framework="torch", device=device, collate=collate)))
    assert (data.num_nodes, data.name, data.tags) == (7, "a", ["b", 1])
    moved = data.y, packed.data, packed.sorted_indices, packed.unsorted_indices
    assert {tensor.device.type for tensor in moved} == {device}
    assert packed.batch_sizes.tolist() == [2] + [1] * 8


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_images_of_varying_size_and_numpy_batches_reach_the_device(device):
    images = [np.zeros((2, 5, 3), "u1"), np.zeros((4, 1, 3), "u1")]
    columns = {"data": images, "ids": [[1], [2, 3]]}
    feed = rf.from_arrays(columns, schema={"data": rf.pixels()}).batch(2)
    for batch in (*feed.loader(0, framework="torch", device=device), feed.batch_at(0).to(device)):
        assert [image.shape for image in batch["data"]] == [image.shape for image in images]
        assert {each.device.type for each in (*batch["data"], batch["ids"].values)} == {device}


def test_cuda_means_the_gpu_that_is_current_when_the_first_loop_starts(monkeypatch):
    """A program may make its loader before it sets its rank's GPU. Torch's CUDA calls are fakes."""

    def pinning_for(device):
        used.add(device)
        return nullcontext()

    def empty(*size, pin_memory=False, **options):
        return plain_empty(*size, **options)

    def send(transfer, stream):
        raise LookupError(transfer._device, stream)

    current, used, plain_empty = 0, set(), torch.empty
    fakes = {"is_available": lambda: True, "device_count": lambda: 4, "device": pinning_for}
    fakes |= {"current_device": lambda: current, "Stream": lambda gpu: used.add(gpu) or gpu.index}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(staging.Transfer, "send", send)
    feed = rf.from_arrays({"x": np.zeros((8, 2**17))}).shuffle().batch(4)
    with feed.loader(framework="torch", device="cuda") as loader:
        current = 3
        with pytest.raises(LookupError) as sent:
            next(iter(loader))
    assert sent.value.args == (gpu := torch.device("cuda", 3), 3) and used == {gpu}


def test_another_kind_of_device_is_used_only_by_the_loops_thread(monkeypatch):
    def to(tensor, device):
        threads.add(threading.get_ident())
        return plain_to(tensor, device)

    threads, plain_to = set(), torch.Tensor.to
    monkeypatch.setattr("raydata_feed.loading.device._THREAD_SAFE", ())
    monkeypatch.setattr(torch.Tensor, "to", to)
    batches = list(FEED.loader(framework="torch", device="meta"))
    assert [batch["x"].is_meta and batch.num_rows for batch in batches] == [9, 9, 2]
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_list_of_devices_gets_a_batch_each_to_the_end(device):
    steps = list(FEED.loader(0, framework="torch", device=[device] * 3))
    assert [[batch.num_rows for batch in step] for step in steps] == [[3, 3, 3]] * 2 + [[1, 1, 1]]
    assert ids_of(batch for step in steps for batch in step) == [*range(20), -1]
    assert [batch.loss_scale for batch in steps[-1]] == [1.5, 1.5, 0]


def test_each_batch_goes_to_its_own_device_in_each_micro_batch():
    options = {"framework": "torch", "device": ["cpu", "meta"], "micro_batch_size": 2}
    step = next(iter(FEED.loader(0, **options)))
    assert [[batch["x"].device.type for batch in micro] for micro in step] == [["cpu", "meta"]] * 3
    assert [micro[0].row_ids.tolist() for micro in step] == [[0, 1], [4, 5], [8]]


def test_an_error_ahead_waits_for_its_turn():
    feed = numbers(200).map(lambda row: {"x": 1 // int(row["n"] < 100)}).batch(100)
    steps = iter(feed.loader(0, framework="torch", device="meta"))
    assert next(steps).step == 0
    with pytest.raises(ZeroDivisionError):
        next(steps)


def test_a_device_that_is_not_there_is_a_clear_error():
    missing = f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"
    with pytest.raises(rf.ResourceError, match="needs a CUDA GPU"):
        FEED.loader(0, framework="torch", device=missing)
    with pytest.raises(rf.ArgumentError, match='framework="torch"'):
        FEED.loader(0, device="cuda")
    with pytest.raises(rf.ArgumentError, match="'gpu'"):
        FEED.loader(0, framework="torch", device="gpu")


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_kernel_sees_its_own_batch_while_later_ones_are_copied(own_stream):
    """Pitfall 28."""
    rows, width = 40, 2**18
    feed = rf.from_arrays({"x": np.arange(rows, dtype="f4").repeat(width).reshape(rows, width)})
    extremes = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in feed.batch(1).loader(0, framework="torch", device="cuda"):
            torch.cuda._sleep(50_000_000)
            extremes.append(torch.stack(batch["x"].aminmax()))
    torch.cuda.synchronize()
    assert torch.stack(extremes).tolist() == [[n, n] for n in range(rows)]


CHATS = {
    "chat": [[{"role": "user", "content": None, "calls": [{"n": 1.5}]}], None, {"a": [True]}],
    "text": ["a", None, ""],
    "data": [None, b"b", b""],
}


@pytest.mark.parametrize("collate", [None, dict])
def test_json_values_and_nulls_reach_the_loop_unchanged(collate):
    feed = rf.from_arrays({**CHATS, "x": [1, 2, 3]}).batch(3)
    loader = feed.loader(0, framework="torch", device="meta", collate=collate)
    (batch,) = loader
    assert batch.pop("x").is_meta and loader.last.row_ids.is_meta
    assert repr(dict(batch)) == repr(CHATS)
    assert loader.stats(show=False)["rows"] == 3


def test_the_lists_of_a_batch_are_not_looked_into(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "raydata_feed.loading.device.map_tensors", lambda v, move: seen.append(v) or v
    )
    feed = rf.from_arrays({**CHATS, "x": [1, 2, 3]}).batch(3)
    next(iter(feed.loader(0, framework="torch", device="meta")))
    assert {tuple(column.tolist()) for column in seen} == {(1, 2, 3)}


@pytest.fixture
def transfers(monkeypatch):
    """The thread and the size of each transfer, and the bytes that were copied to pack it."""
    seen, packed, memmove = [], staging.Transfer._packed, staging.ctypes.memmove
    copied = threading.local()

    def counted(target, source, nbytes):
        copied.nbytes += nbytes
        memmove(target, source, nbytes)

    def noted(transfer):
        copied.nbytes = 0
        for parcel in (parcels := packed(transfer)):
            seen.append((threading.get_ident(), parcel.stop - parcel.start, copied.nbytes))
            copied.nbytes = 0
        return parcels

    monkeypatch.setattr(staging.ctypes, "memmove", counted)
    monkeypatch.setattr(staging.Transfer, "_packed", noted)
    return seen


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("readers", [None, 1])
def test_all_fields_go_in_one_transfer_from_another_thread_and_rows_are_copied_once(
    device, readers, transfers
):
    x = np.random.default_rng(0).integers(0, 255, (64, 2**16), np.uint8)
    ids = [[n] * (n % 5) for n in range(64)]
    feed = rf.from_arrays({"x": x, "y": np.arange(64), "ids": ids}).shuffle().batch(16)
    with feed.loader(readers, framework="torch", device=[device]) as loader:
        kept = [batch for (batch,) in loader]
    for batch in kept:
        rows = batch.row_ids.tolist()
        assert np.array_equal(batch["x"].cpu(), x[rows]) and batch["y"].tolist() == rows
        assert batch["ids"].to_list() == [ids[row] for row in rows]
        assert batch["y"].untyped_storage().nbytes() == 16 * 8
    threads, sent, copied = zip(*transfers, strict=True)
    assert len(threads) <= len(kept) == 4 and threading.get_ident() not in threads
    assert x.nbytes < sum(sent) < 1.01 * x.nbytes
    # A thread has gathered the rows into the memory that is sent, but a reader cannot.
    assert round(sum(copied) / x.nbytes, 1) == (0 if readers is None else 1)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("devices", [1, 2])
def test_several_large_fields_are_sent_from_where_they_were_gathered(device, devices, transfers):
    a, b = np.random.default_rng(0).integers(0, 255, (2, 44, 2**16 + 1), np.uint8)
    feed = rf.from_arrays({"a": a, "b": b, "y": np.arange(44)}).shuffle().batch(22)
    with feed.loader(framework="torch", device=[device] * devices) as loader:
        for batch in [batch for step in loader for batch in step]:
            assert batch["y"].tolist() == (rows := batch.row_ids.tolist())
            assert np.array_equal(batch["a"].cpu(), a[rows])
            assert np.array_equal(batch["b"].cpu(), b[rows])
    _, sent, copied = zip(*transfers, strict=True)
    assert 2 * a.nbytes < sum(sent) < 2.01 * a.nbytes and sum(copied) == 44 * 16


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_tensors_of_any_type_and_layout_arrive_whole(device):
    def collate(batch):
        cube = torch.arange(48.0).reshape(2, 2, 3, 4) + batch.step
        tensors = [cube, cube[:1], cube[1:], cube[:, :, ::2], cube.sum(), cube[:0], cube > 9]
        tensors += [cube.contiguous(memory_format=torch.channels_last), cube.bfloat16()]
        return [*tensors, (cube * 1j).conj(), cube[0, 0, 0].expand(3, 4), cube.to_sparse()]

    options = {"framework": "torch", "collate": collate}
    pairs = zip(FEED.loader(0, **options), FEED.loader(0, device=device, **options), strict=True)
    for expected, moved in pairs:
        for right, tensor in zip(expected, moved, strict=True):
            assert (tensor.device.type, tensor.dtype) == (device, right.dtype)
            assert torch.equal(tensor.cpu().to_dense(), right.to_dense())
        assert moved[7].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_padding_and_attributes_do_not_wait_for_the_device(device, request):
    """A meta tensor has no values, so reading one raises, as torch's debug mode does for CUDA."""
    feed = rf.from_arrays({"a": [[1], [], [2, 3]], "b": [[[1], [2, 3]], [], [[4, 5, 6]]]}).batch(3)
    (batch,) = feed.loader(framework="torch", device=device)
    if device == "cuda":
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
        torch.cuda.set_sync_debug_mode("error")
    assert batch["a"].pad(-1, multiple=4, side="left")[0].shape == (3, 4)
    assert batch["b"].pad()[1].shape == (3, 2, 3) and batch["b"][0].pad()[0].shape == (2, 2)
    assert batch["a"][2].shape == (2,) and batch["a"].lengths.shape == batch.valid.shape == (3,)
    assert (batch.num_rows, batch.loss_scale) == (3, 1.0)
    with pytest.raises(rf.ArgumentError, match="does not fit int64"):
        batch["a"].pad(0.5)


@pytest.mark.parametrize("way", [{}, {"value": 3, "side": "left"}, {"length": 7, "multiple": 2}])
def test_padding_with_torch_gives_what_numpy_does(way):
    """Values that need a gradient take the way of those on a device."""
    rng = np.random.default_rng(0)
    for depth in (1, 2, 3) * 5:
        levels, count = [], int(rng.integers(0, 5))
        for _ in range(depth):
            levels.append(np.append(0, rng.integers(0, 4, count).cumsum()))
            count = levels[-1][-1]
        values = rng.random((count, 2))
        tensors = torch.tensor(values, requires_grad=True), list(map(torch.from_numpy, levels))
        pairs = rf.Ragged(*tensors).pad(**way), rf.Ragged(values, levels).pad(**way)
        for tensor, right in zip(*pairs, strict=True):
            assert np.array_equal(tensor.detach(), right)

"""Graphs, sparse rows and the losses never make the host wait for the device.

The device "meta" has no values, so whatever would wait for a GPU raises there.
"""

from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.losses import kl_loss, topk_kl_loss
from tests.teachers.test_losses import OF_STUDENT, PACKED, TEMPERATURE, TOKENS, teacher, whole
from tests.teachers.test_packed import documents

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@contextmanager
def no_wait(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def assert_same(on_device, on_host, device):
    assert (on_device.device.type, on_device.shape) == (device, on_host.shape)
    if device != "meta":
        torch.testing.assert_close(on_device.cpu().to_dense(), on_host.to_dense())


@pytest.mark.parametrize("device", ["meta", CUDA])
@pytest.mark.parametrize("feature", ["x", "pos"])
def test_graphs(device, feature):
    def uses(graphs):
        pyg = graphs.to_pyg(y=graphs.node_offsets[1:])
        assert (pyg.num_graphs, pyg.num_nodes) == (2, 5)
        ordered = graphs.sorted_by_target().edges
        return pyg.edge_index, pyg.batch, pyg.y, graphs.in_degree(), graphs.out_degree(), ordered

    pytest.importorskip("torch_geometric")
    each = [rf.Graph(n, [(0, 1), (1, 0)], {feature: np.ones((n, 3))}) for n in (2, 3)]
    graphs = rf.GraphBatch.from_graphs(each)
    moved = graphs.to(device)
    with no_wait(device):
        results = uses(moved)
    for result, wanted in zip(results, uses(graphs.to("cpu")), strict=True):
        assert_same(result, wanted, device)
    if device != "meta":
        assert [data.num_nodes for data in moved.to_pyg().to_data_list()] == [2, 3]


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_sparse_rows(device):
    rows = rf.Sparse([0, 3, 3, 4], [2, 0, 2, 1], np.arange(1.0, 5), dim=3)
    moved = rows.to(device)
    with no_wait(device):
        doubled = rf.Sparse(moved.indptr, moved.indices, 2 * moved.values, dim=3)
        results = doubled.to_dense(), doubled.to_torch()
        last = moved[1:][1:]
    for result in results:
        assert_same(result, torch.tensor(2 * rows.to_dense()), device)
    assert_same(last.values, torch.tensor(rows.values[3:]), device)
    assert_same(last.to_dense(), torch.tensor(rows.to_dense()[2:]), device)


def test_a_csr_tensor_of_known_size_is_valid_and_has_the_same_values():
    rng = np.random.default_rng(0)
    for rows, dim, most in product((0, 1, 4), (1, 3, 50), (1, 3, 9)):
        indptr = np.cumsum([0, *rng.integers(most, size=rows)])
        ids = rng.integers(dim, size=indptr[-1], dtype="int32")
        sparse = rf.Sparse(indptr, ids, 1 + rng.random(len(ids)), dim=dim)
        made = sparse.to("cpu")._csr_of_known_size()
        parts = made.crow_indices(), made.col_indices(), made.values()
        torch.sparse_csr_tensor(*parts, made.shape, check_invariants=True)
        np.testing.assert_allclose(made.to_dense(), sparse.to_dense())
        assert made.values().count_nonzero() == sparse.to_torch()._nnz()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each is a batch, the student's logits, and a mask or None."""
    batch = whole(documents().distill(teacher()))
    (right, _), (left, mask) = batch["ids"].pad(), batch["ids"].pad(side="left")
    flat = rf.Ragged(OF_STUDENT[TOKENS], batch["ids"].offsets)
    packed = [whole(PACKED[way](None)) for way in ("after pack", "with no marks")]
    return [
        (batch, flat, None),
        (batch, flat.values, None),
        (batch, OF_STUDENT[right], right % 2),
        (batch, OF_STUDENT[left], mask),
        *((each, OF_STUDENT[each["ids"]], each["loss_mask"]) for each in packed),
    ]


@pytest.mark.parametrize("device", ["meta", CUDA])
@pytest.mark.parametrize("is_batch_moved", [False, True])
def test_the_losses(cases, device, is_batch_moved):
    def losses(batch, student, mask):
        options = {"temperature": TEMPERATURE, "mask": mask}
        dense = kl_loss(student, batch, "dense", **options)
        return dense, topk_kl_loss(student, batch, "small", **options)

    for batch, student, mask in cases:
        moved = (batch.to(device), mask if mask is None else mask.to(device))
        own, own_mask = moved if is_batch_moved else (batch, mask)
        own_student = student.to(device)
        with no_wait(device):
            results = losses(own, own_student, own_mask)
        for result, wanted in zip(results, losses(batch, student, mask), strict=True):
            assert_same(result, wanted, device)


def test_the_device_is_told_to_refuse_what_the_host_would(cases, monkeypatch):
    monkeypatch.setattr("raydata_feed.columns.device_checks._CHECKING_DEVICES", ("cpu",))
    (batch, flat, _), _, _, (_, left, mask), *_ = cases
    reordered = rf.Ragged(flat.values, np.cumsum([0, *batch["ids"].lengths.flip(0)]))
    assert topk_kl_loss(left, batch, "small", mask=mask, temperature=TEMPERATURE) > 0
    for message, use in {
        "has another vocabulary": lambda: topk_kl_loss(left[..., :3], batch, "small"),
        "not that of the TopK": lambda: topk_kl_loss(flat, batch, "small", temperature=1),
        "other lengths": lambda: kl_loss(reordered, batch, "dense"),
        "past the end": lambda: kl_loss(left, batch, "dense", mask=~mask),
        "not below its dim": rf.Sparse([0, 1, 1], [3], dim=3).to("cpu")._csr_of_known_size,
    }.items():
        with pytest.raises(RuntimeError, match=f"raydata_feed: .*{message}"):
            use()

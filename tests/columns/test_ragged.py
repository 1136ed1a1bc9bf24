import copy
import pickle

import numpy as np
import pytest
import torch

import raydata_feed as rf

ROWS = [[1, 2, 3], [], [4]]


@pytest.fixture(params=["numpy", "torch", "torch once looked at", "torch with gradients"])
def ragged(request):
    def make(rows):
        framework = request.param.split()[0]
        (batch,) = rf.from_arrays({"x": rows}).batch(9).loader(0, framework=framework)
        if "looked" in request.param:
            assert isinstance(batch["x"].offsets[0], torch.Tensor)
        if "gradients" in request.param:  # These take the path of tensors on a device.
            batch["x"].values = batch["x"].values.float().requires_grad_()
        return batch["x"]

    return make


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [0, 0, 0], [4, 0, 0]]),
        ({"value": -1, "side": "left"}, [[1, 2, 3], [-1, -1, -1], [-1, -1, 4]]),
        ({"multiple": 2}, [[1, 2, 3, 0], [0, 0, 0, 0], [4, 0, 0, 0]]),
        ({"length": 2000}, [row + [0] * (2000 - len(row)) for row in ROWS]),
    ],
)
def test_pad(ragged, options, expected):
    column = ragged(ROWS)
    padded, mask = column.pad(**options)
    assert padded.tolist() == expected
    assert mask.tolist() == (np.array(expected) > 0).tolist()
    assert (type(padded), padded.dtype) == (type(column.values), column.values.dtype)


def test_two_levels(ragged):
    rows = [[[1, 2], [3]], [], [[4]]]
    column = ragged(rows)
    assert [level.tolist() for level in column.offsets] == [[0, 2, 2, 3], [0, 2, 3, 4]]
    assert (column.lengths.tolist(), column.to_list(), len(column)) == ([2, 0, 1], rows, 3)
    assert [row.to_list() for row in column] == rows
    padded, mask = column.pad()
    assert padded.tolist() == [[[1, 2], [3, 0]], [[0, 0], [0, 0]], [[4, 0], [0, 0]]]
    assert mask.tolist() == (padded > 0).tolist()


def test_vectors_pad_by_step(ragged):
    padded, mask = ragged([np.ones((2, 3)), np.ones((1, 3))]).pad()
    assert (tuple(padded.shape), mask.tolist()) == ((2, 2, 3), [[True, True], [True, False]])
    assert padded.sum() == 9


def test_pad_loses_nothing(ragged):
    with pytest.raises(rf.ArgumentError, match=r"length=2.*3 items"):
        ragged(ROWS).pad(length=2)


def test_a_padding_value_must_fit():
    with pytest.raises(rf.ArgumentError, match=r"-1.*uint8"):
        rf.Ragged(np.ones(1, "u1"), [0, 0, 1]).pad(-1)


@pytest.mark.parametrize("offsets", [[0, 2], [1, 3], [0, 3, 2, 3], [], [[0, 2], [0, 3]]])
def test_offsets_must_agree_with_the_values(offsets):
    with pytest.raises(rf.ArgumentError, match="offsets"):
        rf.Ragged([1, 2, 3], offsets)


def test_a_batch_is_a_dict_that_keeps_its_attributes():
    feed = rf.from_arrays({"x": ROWS, "y": [1, 2, 3]}).batch(2)
    _, batch = feed.loader(0, framework="torch")
    assert (lambda x, y: y)(**batch).tolist() == [3]
    for other in (batch.copy(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        del other["y"]
        assert (other.step, other.row_ids.tolist(), other["x"].to_list()) == (1, [2], [[4]])
    assert (list(batch), batch.valid.dtype) == (["x", "y"], torch.bool)

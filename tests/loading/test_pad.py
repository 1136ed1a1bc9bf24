"""The loader's `pad=`."""

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.loading import loaded_steps


def sequences(rng, rows, most, *item, dtype="i4"):
    offsets = np.append(0, rng.integers(0, most, rows).cumsum())
    return rf.Ragged(rng.integers(1, 99, (offsets[-1], *item)).astype(dtype), offsets)


RNG = np.random.default_rng(0)
INNER = sequences(RNG, 600, 4)
COLUMNS = {
    "ids": sequences(RNG, 300, 3000),
    "tags": sequences(RNG, 300, 2, dtype="u2"),
    "frames": sequences(RNG, 300, 5, 2, 3, dtype="f4"),
    "words": rf.Ragged(INNER.values, [np.arange(301) * 2, *INNER.offsets]),
    "left": sequences(RNG, 300, 3),
}
PAD = {"ids": 0, "tags": 7, "frames": -0.5, "words": -1}
FEED = rf.from_arrays(COLUMNS).shuffle().batch(23)


def flat(steps):
    return [b for step in steps for b in (flat(step) if isinstance(step, list) else [step])]


def check(loader, **options):
    with loader, FEED.loader(0, **options) as plain:
        for batch, right in zip(flat(loader), flat(plain), strict=True):
            assert list(batch) == [*COLUMNS, *(f"{name}_mask" for name in PAD)]
            assert batch["left"].to_list() == right["left"].to_list()
            for name, value in PAD.items():
                arrays = batch[name], batch[f"{name}_mask"]
                for array, expected in zip(arrays, right[name].pad(value), strict=True):
                    assert (type(array), array.dtype) == (type(expected), expected.dtype)
                    assert np.array_equal(array, expected)
                    array[:] = 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"framework": "torch"},
        {"rank": 2, "world_size": 3, "micro_batch_size": 3},
        {"framework": "torch", "device": ["cpu", "cpu"]},
        {"prefetch_steps": 2},
    ],
)
@pytest.mark.parametrize("group_bytes", [2**23, 2**19])
def test_it_gives_what_each_batchs_own_pad_does(options, group_bytes, monkeypatch):
    monkeypatch.setattr(loaded_steps, "_PADDED_BYTES", group_bytes)
    check(FEED.loader(pad=PAD, **options), **options)


def test_collate_gets_padded_batches():
    check(FEED.loader(0, pad=PAD, collate=dict))


def test_the_ranks_of_a_service_each_pad_in_their_own_way():
    service = FEED.serve("padded", world_size=2, num_workers=1)
    try:
        check(rf.connect("padded", 0, pad=PAD), rank=0, world_size=2)
        check(rf.connect("padded", 1, pad=PAD, collate=dict), rank=1, world_size=2)
    finally:
        service.close()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_rows_of_one_length_have_a_full_mask(framework):
    feed = rf.from_arrays({"ids": np.ones((2, 3), int)}).batch(2)
    (batch,) = feed.loader(pad={"ids": 0}, framework=framework)
    assert batch["ids_mask"].tolist() == [[True] * 3] * 2 and batch["ids"].shape == (2, 3)


@pytest.mark.parametrize("options", [{}, {"framework": "torch"}, {"collate": dict}])
def test_the_mask_of_packed_rows_leaves_out_their_padding(options):
    packed = rf.from_arrays({"ids": [[1, 2], [3, 4, 5]]}).pack("ids", 4)
    for feed in (packed, packed.map(dict)):
        (batch,) = feed.batch(2).loader(0, pad={"ids": 0}, **options)
        assert batch["ids_mask"].tolist() == (batch["ids"] > 0).tolist()
        assert batch["ids_mask"].sum() == 5


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"pad": 0}, rf.ArgumentError, "dict of field name to number"),
        ({"pad": {"ids": "0"}}, rf.ArgumentError, "dict of field name to number"),
        ({"pad": {"ids": 0}, "framework": "arrow"}, rf.ArgumentError, "numpy"),
        ({"pad": {"ids": 0.5}}, rf.ArgumentError, "does not fit int64"),
        ({"pad": {"id": 0}}, rf.SchemaError, "did you mean 'ids'"),
        ({"pad": {"n": 0}}, rf.SchemaError, "sequences of numbers"),
        ({"pad": {"words": 0}}, rf.SchemaError, "sequences of numbers"),
        ({"pad": {"a": 0}}, rf.SchemaError, "would replace field 'a_mask'"),
    ],
)
def test_what_cannot_be_padded_is_refused(options, error, text):
    ids = [[1], [2, 3]]
    feed = rf.from_arrays({"ids": ids, "n": [1, 2], "words": [["a"], []], "a": ids, "a_mask": ids})
    for each in (feed, feed.map(dict)):
        with pytest.raises(error, match=text):
            list(each.batch(2).loader(0, **options))

"""A large array that a function returns is copied once, and is right whatever the function does."""

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.promises import numbers
from tests.worker.test_large_rows import ROW_BYTES, peak_rows

SHAPE, ROWS = (32, 64), 1100


def image(n):
    return np.arange(n, n + 32 * 64, dtype="float32").reshape(SHAPE)


def refilling(form):
    buffer = np.zeros(SHAPE, "float32")

    def refill(row):
        buffer[...] = image(row["n"])
        return {"x": form(buffer, row["n"]), "n": row["n"], "small": buffer[0, :2]}

    return refill


FORMS = {
    "array": lambda x, n: x,
    "tensor": lambda x, n: torch.from_numpy(x),
    "strided": lambda x, n: np.asfortranarray(x),
    "some of another dtype": lambda x, n: x.astype("int16") if n == 600 else x,
    "some as lists": lambda x, n: x.tolist() if n in (40, 1099) else x,
}


def check(feed, wanted):
    with feed.batch(ROWS).loader(0) as loader:
        (batch,) = loader
    assert batch["n"].tolist() == list(wanted)
    np.testing.assert_array_equal(batch["x"], np.stack([image(n) for n in wanted]))
    np.testing.assert_array_equal(batch["small"], batch["x"][:, 0, :2])


@pytest.mark.parametrize("form", FORMS)
def test_a_function_may_refill_one_buffer(form):
    check(numbers(ROWS).map(refilling(FORMS[form])), range(ROWS))


@pytest.mark.parametrize("one_in", [1, 2, 400])
def test_dropped_rows_leave_no_gap(one_in):
    def fails(x, n):
        return 1 / 0 if n == 400 else x

    made = numbers(ROWS).map(refilling(fails), on_error="skip")
    kept = [n for n in range(0, ROWS, one_in) if n != 400]
    check(made.filter(lambda row: row["n"] % one_in == 0), kept)


def test_rows_that_run_again_to_find_draws_take_no_other_rows_place():
    def seeds_late(x, n):
        if n > 520:
            np.random.seed(n)
        return x

    check(numbers(600).map(refilling(seeds_late)).cache(), range(600))


def test_a_function_of_groups_may_refill_one_buffer():
    buffer = np.zeros((7, *SHAPE), "float32")

    def refill(batch):
        x = buffer[: len(batch["n"])]
        x[...] = [image(n) for n in batch["n"]]
        return {"x": x, "n": batch["n"], "small": x[:, 0, :2]}

    check(numbers(100).map_batches(refill, rows=7), range(100))


def test_a_null_and_a_wrong_shape_are_found_as_in_small_rows():
    def made(odd):
        return numbers(100).map(refilling(lambda x, n: odd(x) if n == 70 else x))

    check(
        made(lambda x: None).cache().filter(lambda row: row["x"] is not None), {*range(100)} - {70}
    )
    with pytest.raises(rf.SchemaError, match=r"'x'.*row 70"):
        check(made(lambda x: x[0]), range(100))
    with pytest.raises(rf.SchemaError, match=r"'x'.*row 70"):
        check(made(lambda x: np.ma.masked_less(x, 75)), range(100))


@pytest.mark.parametrize("is_of_groups", [False, True])
def test_a_block_takes_the_memory_of_its_rows_once(is_of_groups):
    row = np.ones(ROW_BYTES, "uint8")
    if is_of_groups:
        feed = numbers(64).map_batches(lambda batch: {"x": row[None], "n": batch["n"]}, rows=1)
    else:
        feed = numbers(64).map(lambda sample: {"x": row, "n": sample["n"]})
    feed = feed.map_batches(lambda batch: {"n": batch["n"]}, rows=1).batch(64)
    assert 64 <= peak_rows(lambda: feed.batch_at(0)) < 80

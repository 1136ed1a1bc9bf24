import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydata_feed as rf
from raydata_feed.columns.block import Block
from raydata_feed.columns.build import build
from raydata_feed.columns.values import values_of
from tests.promises import epochs, plain, read

DTYPES = sorted({np.dtype(code).name for code in np.typecodes["AllInteger"] + "?efdgFDG"})


def every_dtype():
    values = np.arange(24).reshape(4, 3, 2) % 5
    columns = {name: values.astype(name) for name in DTYPES}
    ragged = {
        f"{name}s": rf.Ragged(values.ravel().astype(name), [0, 5, 5, 6, 24]) for name in DTYPES
    }
    return columns | ragged


@pytest.mark.parametrize("readers", [0, 1])
def test_every_number_type_keeps_its_type_and_values(readers):
    columns = every_dtype()
    with rf.from_arrays(columns).batch(4).loader(readers) as loader:
        (batch,) = loader
    for name in DTYPES:
        assert batch[name].dtype == batch[f"{name}s"].values.dtype == name
    assert {n: plain(c) for n, c in batch.items()} == {n: plain(c) for n, c in columns.items()}


def test_torch_gets_every_type_that_it_has():
    names = [name for name in DTYPES if np.dtype(name).char not in "gG"]
    feed = rf.from_arrays(every_dtype())
    (batch,) = feed.select(names).batch(4).loader(0, framework="torch")
    assert [batch[name].dtype for name in names] == [getattr(torch, name) for name in names]
    with pytest.raises(rf.SchemaError, match="torch lacks"):
        list(rf.from_arrays({"x": np.ones(2, "g")}).batch(2).loader(0, framework="torch"))


def test_the_arrow_form_reads_back():
    feed = rf.from_arrays(
        every_dtype()
        | {
            "text": ["a", "", "naïve 文", "z"],
            "bytes": [b"\0\xff", b"", b"x", b"y"],
            "words": [["a", "b"], [], ["c"], [""]],
            "nested": [[[1], [2, 3]], [], [[]], [[4]]],
            "nothing": np.zeros((4, 0)),
            "day": np.arange(4).astype("M8[D]"),
        }
    )
    for framework in ("numpy", "arrow"):
        (batch,) = feed.batch(4).loader(0, framework=framework)
        table = batch.to_arrow()
        table.validate(full=True)
        again = rf.from_arrays(table)
        assert again.schema == feed.schema
        assert read(again) == read(feed)
    assert batch["nested"].to_pylist() == [[[1], [2, 3]], [], [[]], [[4]]]
    assert batch["int8"].type == pa.list_(pa.list_(pa.int8(), 2), 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_rows_survive_take_cut_and_travel(seed):
    rng = np.random.default_rng(seed)
    kind = [rf.text(), rf.binary(), rf.dense("bool"), rf.dense("int16", 2)][seed % 4]
    for _ in range(seed % 3):
        kind = rf.sequence(kind)

    def draw(kind):
        if hasattr(kind, "item"):
            return [draw(kind.item) for _ in range(rng.integers(4))]
        if hasattr(kind, "dtype"):
            return rng.integers(0, 2, kind.shape).astype(kind.dtype).tolist()
        return "é文a"[: rng.integers(4)] if kind == rf.text() else rng.bytes(rng.integers(4))

    def listed(value):
        return list(map(listed, value)) if isinstance(value, list | np.ndarray) else value

    rows = [draw(kind) for _ in range(30)]
    index = rng.integers(0, 30, 25)
    block = Block({"x": build(rows, kind)}, np.arange(30)).take(index).cut(3, 20)
    arrived = pickle.loads(pickle.dumps(block, 5))
    assert listed(values_of(arrived.columns["x"])) == [rows[row] for row in index[3:20]]
    assert arrived.ids.tolist() == index[3:20].tolist()


def test_a_slice_travels_without_its_parent():
    rows = 100_000
    columns = {
        "x": np.zeros((rows, 8)),
        "ids": build([np.arange(9)] * rows, rf.sequence("int64")),
        "text": build(["some text"] * rows, rf.text()),
    }
    whole = Block(columns, np.arange(rows))
    part = whole.cut(500, 500 + rows // 100)
    assert len(pickle.dumps(part, 5)) < 0.011 * len(pickle.dumps(whole, 5))


@pytest.mark.parametrize("rows", [[[1, 2], [3, 4]], [[1, 2]], [[], []]])
def test_a_sequence_stays_ragged_whatever_its_lengths(rows):
    feed = rf.from_items([{"ids": row} for row in rows], schema={"ids": rf.sequence("int32")})
    (batch,) = feed.batch(2).loader(0)
    assert isinstance(batch["ids"], rf.Ragged)
    assert (batch["ids"].to_list(), batch["ids"].values.dtype) == (rows, np.int32)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 2], rf.dense("int64")),
        ([1, 2.5], rf.dense("float64")),
        ([True, False], rf.dense("bool")),
        ([np.float32(1)] * 2, rf.dense("float32")),
        ([[1, 2], [3, 4]], rf.sequence("int64")),
        ([[]] * 100 + [[0.5]], rf.sequence("float64")),
        ([np.zeros((2, 3), "u1")] * 2, rf.dense("uint8", (2, 3))),
        ([np.zeros((2, 3), "f4"), np.zeros((1, 3), "f4")], rf.sequence(rf.dense("float32", 3))),
        ([np.array([]), np.array([1], "i4")], rf.sequence("int32")),
        ([torch.zeros(3)] * 2, rf.dense("float32", 3)),
        ([[["a"]], []], rf.sequence(rf.sequence(rf.text()))),
        ([b"a", b""], rf.binary()),
    ],
)
def test_types_come_from_the_first_rows(values, kind):
    for feed in (rf.from_items([{"x": v} for v in values]), rf.from_arrays({"x": values})):
        assert feed.schema == {"x": kind}
        assert read(feed)["x"] == [v.tolist() if hasattr(v, "tolist") else v for v in values]


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (np.zeros(7, "i8"), np.zeros(9, "i8"), r"shape \(9,\).*rf.sequence\(\"int64\"\)"),
        (1, 1.5, r'1\.5.*schema=\{"x": rf.dense\("float64"\)\}'),
        (np.int8(1), 300, r'300.*rf.dense\("int64"\)'),
        (np.uint64(1), -1, "-1"),
        (0.5, 2**53 + 1, "9007199254740993"),
        (np.float16(1), 1e9, "1000000000"),
        (1, "one", "'one'"),
        ("a", 1, "int value 1"),
        ("a", "\ud800", "UTF-8"),
        ([1], 1, "int value 1"),
        ([1], "12", "'12'"),
        ([1], [1, 0.5], r'rf.sequence\("float64"\)'),
        (1, None, r'null.*fill_null=\{"x": 0\}'),
        ([1], [None], "null"),
        (1, {"a": 1}, "dict"),
    ],
)
def test_a_row_that_does_not_fit_is_named(good, bad, message):
    values = [good] * 412 + [bad] + [good] * 5
    items = [{"x": value} for value in values]
    for make in (lambda: rf.from_items(items), lambda: rf.from_arrays({"x": values})):
        for size in (1, 100):
            with pytest.raises(rf.SchemaError, match=message) as caught:
                epochs(make().batch(size))
            assert "'x'" in str(caught.value)
            assert "row 412" in str(caught.value)


def test_floats_round_and_exact_casts_pass():
    schema = {"a": "float32", "b": "uint8", "c": rf.dense("int64"), "d": rf.dense("int8", 2)}
    columns = {"a": [0.1, 1], "b": [255.0, True], "c": [2**60 + 1, 2.0], "d": [[1, 2], [3, 4]]}
    assert read(rf.from_arrays(columns, schema=schema)) == {
        "a": [float(np.float32(0.1)), 1.0],
        "b": [255, 1],
        "c": [2**60 + 1, 2],
        "d": [[1, 2], [3, 4]],
    }


@pytest.mark.parametrize(
    "declare", [lambda: rf.dense("str"), lambda: rf.dense("f4", -1), lambda: rf.sequence(None)]
)
def test_a_wrong_declaration_is_refused(declare):
    with pytest.raises(rf.ArgumentError):
        declare()

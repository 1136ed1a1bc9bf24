"""Every type's edge values keep their bits, on every path from a source to a batch."""

import importlib.util

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Compound, Nested, take
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import as_columns, fit_inferred
from raydata_feed.columns.null_times import with_nat
from raydata_feed.columns.values import values_of
from tests.promises import read

UNITS = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as", "15m"]
DTYPES = [
    *("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "g"),
    *(f"{kind}8[{unit}]" for kind in "Mm" for unit in UNITS),
]
NESTED = ["?", "u8", "i8", "f2", "f4", "f8", "c8", "M8[D]", "M8[s]", "M8[ns]", "m8[us]", "M8[Y]"]
STRINGS = ["", "\0", "a\0", "\0a", " ", "NA", "\ufeffé\r\n", "\U0010ffff", "twelve bytes", "x" * 13]
ROWS = 24
HAS_TORCH = importlib.util.find_spec("torch") is not None


def edges_of(dtype, is_portable):
    """Return edge values. With `is_portable`, times are those that Arrow and Parquet hold."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([least, least + 1, 0, 1, most - 1, most, min(2**53 + 1, most)], dtype)
    if dtype.kind in "mM":
        limits = {np.dtype("M8[D]"): 2**31 - 1, np.dtype("M8[s]"): 2**63 // 1000}
        most = limits.get(dtype, 2**63 - 1) if is_portable else 2**63 - 1
        return np.array([-(2**63), -most, -1, 0, 1, 2932896, most]).view(dtype)
    if dtype.kind == "c":
        parts = edges_of(dtype.char.lower(), is_portable)
        return np.stack([parts, parts[::-1]], axis=1).view(dtype).reshape(-1)
    info = np.finfo(dtype)
    values = [0.0, -0.0, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal, 1 + info.eps]
    values = np.array(values, dtype)
    if dtype.itemsize > 8:
        return values
    # A signalling NaN, and a negative quiet one with a payload.
    bits = values[2:5].view(f"u{dtype.itemsize}")
    return np.concatenate([values, np.stack([bits[0] + 1, bits[1] | bits[2] | 5]).view(dtype)])


def columns_of(seed, is_portable=False, dtypes=DTYPES):
    rng = np.random.default_rng(seed)

    def numbers(dtype, count=ROWS):
        edges = edges_of(dtype, is_portable)
        return edges[rng.permutation(count) % len(edges)]

    def lists(items, lengths=None):
        lengths = rng.permutation(ROWS) % 4 if lengths is None else lengths
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        return Nested("sequence", offsets, items(int(offsets[-1])))

    def strings(kind, count=ROWS):
        pool = STRINGS if kind == rf.text() else [b"\xff\0", *map(str.encode, STRINGS)]
        return build([pool[pick % len(pool)] for pick in rng.permutation(count)], kind)

    columns = {dtype: numbers(dtype) for dtype in dtypes}
    for kind in (rf.text(), rf.binary()):
        columns |= {str(kind): strings(kind), f"{kind}s": lists(lambda n, k=kind: strings(k, n))}
    for dtype in NESTED:

        def some(count, dtype=dtype):
            return numbers(dtype, count)

        counts = rng.permutation(ROWS) % 3
        ids = lists(lambda n: np.array([0, 2**60 - 1])[np.arange(n) % 2], counts)
        graph = {
            "num_nodes": counts,
            "edges": lists(lambda n: np.zeros((n, 2), np.int32), counts),
            "node_x": lists(some, counts),
            "edge_w": lists(some, counts),
        }
        columns |= {
            f"dense {dtype}": some(ROWS * 4).reshape(ROWS, 2, 2),
            f"lists {dtype}": lists(some),
            f"nested {dtype}": lists(lambda n, some=some: lists(some, np.arange(n) % 3)),
            f"sparse {dtype}": Compound(
                rf.sparse(2**60, dtype), {"indices": ids, "values": lists(some, counts)}
            ),
            f"graph {dtype}": Compound(rf.graph({"x": dtype}, {"w": dtype}), graph),
        }
    return columns


def bits_of(column):
    if isinstance(column, Compound):
        return [bits_of(part) for part in column.parts.values()]
    if isinstance(column, Nested):
        return column.offsets.tolist(), bits_of(column.items)
    # A long double has bytes that are no part of its value.
    return list(map(repr, column)) if column.dtype.char == "g" else column.tobytes().hex(" ", 8)


def check(feed, columns, readers=0, framework="numpy"):
    seen = []
    with feed.batch(ROWS // 2).loader(readers, framework=framework) as loader:
        for batch in loader:
            rows = np.asarray(batch.row_ids)
            seen += rows.tolist()
            given = {n: with_nat(c) for n, c in batch.items()} if framework == "arrow" else batch
            got = fit_inferred(as_columns(given, "the batch"), "the batch", str)
            wrong = [n for n, c in columns.items() if bits_of(got[n]) != bits_of(take(c, rows))]
            assert not wrong
    assert sorted(seen) == list(range(ROWS))
    assert feed.schema == schema_of(columns)


def schema_of(columns):
    return {name: type_of(column) for name, column in columns.items()}


def samples_of(columns):
    values = {name: values_of(column) for name, column in columns.items()}
    return [{name: values[name][row] for name in values} for row in range(ROWS)]


def paths_of(columns):
    arrays, samples, schema = rf.from_arrays(columns), samples_of(columns), schema_of(columns)
    plain = {name: kind for name, kind in schema.items() if " " in name or name.endswith(")s")}
    return {
        "arrays": arrays,
        "lists": rf.from_arrays({n: [row[n] for row in samples] for n in columns}, schema=plain),
        "items": rf.from_items(samples, schema=plain),
        "generator": rf.from_generator(lambda: iter(samples), schema=plain),
        "batches": rf.from_generator(lambda: [columns], batched=True),
        "map": arrays.map(dict, schema=plain),
        "two maps": arrays.map(dict).filter(len).cache().map(dict, schema=plain),
        "map_batches": arrays.map_batches(dict, 5, schema=plain),
    }


@pytest.mark.parametrize("path", paths_of(columns_of(0, dtypes=[])))
def test_through_sources_and_steps(path):
    columns = columns_of(len(path))
    check(paths_of(columns)[path].shuffle(), columns)


def test_through_readers():
    columns = columns_of(0)
    check(paths_of(columns)["items"].cache().shuffle(), columns, readers=1)


def test_through_shards(tmp_path):
    columns = columns_of(1)
    rf.from_arrays(columns).write_recordio(tmp_path, num_workers=1)
    check(rf.read_recordio(tmp_path).shuffle(), columns)


def test_through_parquet(tmp_path):
    columns = columns_of(2, is_portable=True)
    rf.from_arrays(columns).write_parquet(path := tmp_path / "a.parquet", num_workers=0)
    check(rf.read_parquet(path).shuffle(), columns)
    stored = pq.read_table(path, columns=["M8[D]", "M8[ns]", "m8[us]"])
    for name in stored.schema.names:
        assert stored[name].is_null().to_pylist() == np.isnat(columns[name]).tolist()


def test_through_arrow():
    columns = columns_of(3, is_portable=True)
    feed = rf.from_arrays(columns)
    check(feed.shuffle(), columns, framework="arrow")
    check(feed.map_batches(lambda batch: batch.to_arrow(), 5), columns)
    (batch,) = feed.batch(ROWS).loader(0, framework="arrow")
    batch.to_arrow().validate()
    check(rf.from_arrays(batch.to_arrow()), columns)


@pytest.mark.skipif(not HAS_TORCH, reason="torch is not installed")
def test_through_torch():
    columns = columns_of(4, dtypes=[dtype for dtype in DTYPES if dtype != "g"])
    check(rf.from_arrays(columns).shuffle(), columns, framework="torch")


@pytest.mark.parametrize(("unit", "count"), [("D", 2**31), ("D", -(2**40)), ("s", 2**62)])
def test_a_time_that_parquet_cannot_hold_is_refused(tmp_path, unit, count):
    feed = rf.from_arrays({"at": np.array([[0, count]], f"M8[{unit}]")})
    with pytest.raises(rf.SchemaError, match=r"'at'.*int64"):
        feed.write_parquet(tmp_path / "a", num_workers=0)
    assert not list(tmp_path.iterdir())


def test_a_null_time_of_another_writer_is_no_nat():
    table = pa.table({"at": pa.array([0, None], pa.date32())})
    with pytest.raises(rf.SchemaError, match="null in row 1"):
        read(rf.from_arrays(table))
    assert read(rf.from_arrays(table, fill_null={"at": np.datetime64("NaT")}))["at"][1] is None


LARGE = 2**53 + 1


@pytest.mark.parametrize("kind", ["masked", "arrow", "pandas"])
def test_a_missing_item_of_an_array_is_a_null(kind):
    values = np.ma.array([LARGE, 5], mask=[False, True])
    if kind == "arrow":
        values = pa.array([LARGE, None])
    elif kind == "pandas":
        values = pytest.importorskip("pandas").Series([LARGE, None], dtype="Int64")
    for feed, wanted in [
        (lambda **fill: rf.from_arrays({"x": values}, **fill), [LARGE, 0]),
        (lambda **fill: rf.from_items([{"x": values}], **fill), [[LARGE, 0]]),
        (lambda **fill: rf.from_generator(lambda: [{"x": values}], **fill), [[LARGE, 0]]),
    ]:
        with pytest.raises(rf.SchemaError, match="null"):
            read(feed())
        assert read(feed(fill_null={"x": 0})) == {"x": wanted}


FAR, FINE = np.datetime64("9999-12-31"), np.datetime64(1, "ns")


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ([0.5, LARGE], "float64"),
        ([0.5, np.int64(LARGE)], "float64"),
        ([np.array([0.5]), np.array([LARGE])], rf.dense("float64", 1)),
        ([[0.5, LARGE]], rf.dense("float64", 2)),
        ([[0.5, np.int64(LARGE)]], rf.sequence("float64")),
        ([[0.5, 2**24 + 1]], rf.dense("float32", 2)),
        ([[1.0, LARGE], [0, 0]], rf.dense("int64", 2)),
        ([[1.0, LARGE]], rf.dense("int64", 2)),
        ([[2**63 + 1, 1]], rf.dense("uint64", 2)),
        ([1j, LARGE], "complex128"),
        ([2**63 - 1], "float64"),
        ([2**64 - 1], "float64"),
        ([2.0**63], "int64"),
        ([2**64 - 1], "datetime64[s]"),
        ([FAR, FINE], "datetime64[ns]"),
        ([[FAR, FINE]], rf.dense("datetime64[ns]", 2)),
        ([[FAR, FINE]], rf.sequence("datetime64[ns]")),
        ([FAR, np.datetime64(0, "ns")], "datetime64[D]"),
        ([np.timedelta64(10**6, "D"), np.timedelta64(1, "ns")], "timedelta64[ns]"),
    ],
)
def test_values_of_several_types_stay_exact_or_are_refused(rows, kind):
    def flat(value):
        is_list = isinstance(value, list | np.ndarray)
        return [leaf for item in value for leaf in flat(item)] if is_list else [value]

    def exactly(value):
        if isinstance(value, np.datetime64 | np.timedelta64):
            nanos = {"D": 86_400 * 10**9, "s": 10**9, "ns": 1}[np.datetime_data(value.dtype)[0]]
            return int(value.view(np.int64)) * nanos
        return value.item() if isinstance(value, np.generic) else value

    try:
        column = rf.from_arrays({"x": rows}, schema={"x": kind}).batch(9).batch_at(0)["x"]
    except rf.SchemaError:
        assert "int64" not in str(kind) or rows == [2.0**63], "an integer type holds these values"
    else:
        got = column.values if isinstance(column, rf.Ragged) else column
        assert list(map(exactly, flat(got))) == list(map(exactly, flat(rows)))

"""Parquet files whose rows or values pyarrow, left to itself, would lose or change."""

import base64
import datetime
import math
import re
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.sources import parquet, parquet_decoding
from tests.promises import check_promises, epochs, ids_of, read, write_parquet

FLOATS = [0.0, -0.0, 1.0, 0.1, -2.5, math.nan, math.inf, None]
POOLS = {
    "x": (pa.float64(), FLOATS),
    "y": (pa.float32(), FLOATS),
    "n": (pa.int64(), [0, 1, 7, None]),
    "t": (pa.string(), ["", "a", "b", None]),
}


def advice(error):
    """The `schema=` that an error gives, as it would be pasted in."""
    return eval(re.search(r"schema=(\{.*\})", str(error.value))[1])


def random_table(rng):
    """Row groups of three rows, most of them of one or two values."""
    columns = {}
    for name, (kind, pool) in POOLS.items():
        picks = [rng.choice(rng.choice(len(pool), rng.integers(1, 3)), 3) for _ in range(30)]
        columns[name] = pa.array([pool[pick] for pick in np.concatenate(picks)], kind)
    columns["s"] = pa.StructArray.from_arrays([columns["x"][::-1]], ["z"])
    return pa.table({**columns, "id": range(90)})


def random_term(rng):
    name = str(rng.choice(["x", "x", "y", "y", "n", "t"]))
    pool = [value for value in POOLS[name][1] if value is not None] + [0, 1] * (name in "xy")
    operator = str(rng.choice(["==", "!=", "<", "<=", ">", ">=", "in", "in", "not in"]))
    values = [pool[pick] for pick in rng.choice(len(pool), rng.integers(1, 3))]
    return name, operator, values if "in" in operator else values[0]


def random_expression(rng, depth=2):
    kind = rng.integers(8 if depth else 3)
    if kind < 2:
        return pq.filters_to_expression([random_term(rng)])
    if kind == 2:
        field = pc.field(*[("x",), ("y",), ("s", "z")][rng.integers(3)])
        odd = [
            field.is_nan(),
            field.is_null(),
            field != 0,
            field.isin([0]),
            pc.atan2(field, -1) > 0,
        ]
        return odd[rng.integers(len(odd))]
    one, other = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    return [~one, one & other, one & ~other, one | other, one == other][kind - 3]


@pytest.mark.parametrize("seed", range(4))
def test_filters_give_the_rows_that_filtering_the_whole_table_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng)
    path = write_parquet(tmp_path / "a", table, 3)
    for _ in range(25):
        terms = [[random_term(rng) for _ in range(rng.integers(1, 3))] for _ in range(2)]
        filters = [terms[0], terms, random_expression(rng), random_expression(rng)][rng.integers(4)]
        wanted = table.filter(pq.filters_to_expression(filters))["id"].to_pylist()
        assert read(rf.read_parquet(path, ["id"], filters=filters))["id"] == wanted, filters


@pytest.mark.parametrize(
    "filters",
    [
        [("x", "in", [0, 1])],
        [("x", "<", 2)],
        [("x", "!=", 5), ("n", "<", 2)],
        pc.field("x").isin([0, 1]) & (pc.field("y") >= 0),
        [("y", "in", [0.0, 1.0])],
    ],
)
def test_floats_still_prune_without_a_read(tmp_path, monkeypatch, filters):
    n = np.arange(10).repeat(4)
    path = write_parquet(tmp_path / "a", {"n": n, "x": n * 1.0, "y": n.astype("f4")}, 4)
    groups, arrays = set(), parquet.Decoder.arrays
    monkeypatch.setattr(
        parquet.Decoder, "arrays", lambda *given: groups.add(given[1].group) or arrays(*given)
    )
    assert read(rf.read_parquet(path, filters=filters))["n"] == [0] * 4 + [1] * 4
    assert groups == {0, 1}


def test_state_is_refused_only_if_its_feed_lacked_rows(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a", {"x": [0.0, 0.0, 1.0, math.nan, 2.0, 3.0]}, 2)

    def feed(value):
        return rf.read_parquet(path, filters=[("x", "!=", value)]).shuffle().batch(1)

    with monkeypatch.context() as patch:
        patch.setattr(parquet.Pruning, "doubtful", lambda *_: set())
        states = [feed(value).loader(0).state_dict() for value in (0, 1)]
    feed(0).loader(0).load_state_dict(states[0])
    with pytest.raises(rf.StateError):
        feed(1).loader(0).load_state_dict(states[1])
    assert sorted(ids_of(feed(1).loader(0))) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("kind", [pa.decimal128(20, 0), pa.decimal128(38, 9), pa.decimal256(60, 2)])
def test_decimals_declared_as_integers_keep_every_digit(tmp_path, kind):
    ids = [1234567890123456789, 1234567890123456788, -(2**63), 2**63 - 1]
    columns = {"id": pa.array(ids, kind), "hash": pa.array([2**64 - 1, 0, None, 5], kind)}
    path = write_parquet(tmp_path / "a", columns)
    feed = rf.read_parquet(path, schema={"id": "int64", "hash": "uint64"}, fill_null={"hash": 1})
    assert read(feed) == {"id": ids, "hash": [2**64 - 1, 0, 1, 5]}
    with pytest.raises(rf.SchemaError, match=r"'hash' has the value 18446744073709551615.* row 0"):
        read(rf.read_parquet(path, ["hash"], schema={"hash": "int64"}))


def test_a_decimal_that_is_nearly_whole_is_no_integer(tmp_path):
    path = write_parquet(tmp_path / "a", {"x": [Decimal(1), Decimal("1.00000000000000000001")]})
    with pytest.raises(rf.SchemaError, match=r"1\.00000000000000000001 in row 1"):
        read(rf.read_parquet(path, schema={"x": "int64"}))


@pytest.mark.parametrize("most", [10**9, 10**18])
def test_decimals_declared_as_floats_are_the_nearest(tmp_path, most):
    values = [Decimal(int(n)).scaleb(-4) for n in np.random.default_rng(0).integers(most, size=200)]
    path = write_parquet(tmp_path / "a", {"x": pa.array(values, pa.decimal128(18, 4))})
    assert read(rf.read_parquet(path, schema={"x": "float64"}))["x"] == list(map(float, values))


NEAR, FAR = datetime.datetime(2024, 1, 1, 1, 2, 3, 456789), datetime.datetime(9999, 12, 31)


def write_int96(path, columns, rows=None):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table(columns), path, row_group_size=rows, **options)
    return path


def test_int96_dates_of_any_year(tmp_path):
    times = [NEAR, NEAR, FAR, datetime.datetime(1, 1, 1), datetime.datetime(1969, 12, 31, 0, 0, 1)]
    nanos = np.array([1, -1, 2**62 + 1, 0, 5], "M8[ns]")
    columns = {
        "far": times,
        "lists": [[time] for time in times],
        "in": [{"n": 1, "at": time} for time in times],
        "near": [NEAR] * 5,
        "nanos": nanos,
    }
    path = write_int96(tmp_path / "a", columns, 2)
    feed = rf.read_parquet(path)
    rows = read(feed)
    assert (rows["far"], rows["lists"], rows["in.at"]) == (times, columns["lists"], times)
    assert rows["nanos"] == nanos.tolist()
    assert rows["near"] == np.array([NEAR] * 5, "M8[ns]").tolist()
    check_promises(feed.shuffle().batch(2), (1,), rows=5)
    assert read(rf.read_parquet(path, ["in.at"], filters=[("far", "==", FAR)])) == {"in.at": [FAR]}
    assert read(rf.read_parquet(path, filters=[("far", "<", NEAR)]))["far"] == times[3:]


def test_int96_times_before_1970_as_older_releases_of_arrow_wrote_them(tmp_path):
    times = [datetime.datetime(1969, 12, 31, 23), datetime.datetime(1, 1, 1, 23), FAR]
    path = tmp_path / "a"
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"at": times}), path, use_deprecated_int96_timestamps=True, **options)
    data, hour = path.read_bytes(), 3600 * 10**9
    for day in (2440587, 1721426):
        old = struct.pack("<qi", -hour, day + 1)
        data = data.replace(struct.pack("<qi", 23 * hour, day), old)
        assert old in data
    path.write_bytes(data)
    assert read(rf.read_parquet(path))["at"] == times


def test_a_far_int96_date_beyond_the_sample_names_the_type_that_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_decoding, "_INT96_GROUPS", 1)
    path = write_int96(tmp_path / "a", {"at": [NEAR, NEAR, FAR]}, 1)
    with pytest.raises(rf.SchemaError, match=r"9999.* row 2") as caught:
        read(rf.read_parquet(path))
    assert read(rf.read_parquet(path, schema=advice(caught)))["at"] == [NEAR, NEAR, FAR]


def test_far_int96_dates_beside_nanoseconds_are_asked_about(tmp_path):
    write_int96(tmp_path / "a", {"at": np.array([1001], "M8[ns]")})
    write_int96(tmp_path / "b", {"at": [FAR]})
    with pytest.raises(rf.SchemaError, match="drop the nanoseconds") as caught:
        read(rf.read_parquet(tmp_path))
    wanted = [datetime.datetime(1970, 1, 1, microsecond=1), FAR]
    assert read(rf.read_parquet(tmp_path, schema=advice(caught)))["at"] == wanted


@pytest.mark.parametrize(
    ("folders", "schema", "wanted"),
    [
        (["007", "7"], None, ["007", "7"]),
        (["00501", "10001"], None, ["00501", "10001"]),
        (["07", "7"], None, ["07", "7"]),
        (["-0", "0"], None, ["-0", "0"]),
        (["3", "٣"], None, ["3", "٣"]),
        (["%FE", "%FF"], None, [r"\xfe", r"\xff"]),
        (["01", "12"], None, [1, 12]),
        (["-3", "0"], None, [-3, 0]),
        (["007", "8.0"], "int16", [7, 8]),
        (["1234567890123456788", "1234567890123456789"], "int64", None),
        (["18446744073709551615"], "uint64", None),
        (["0.5", "1"], "float32", [0.5, 1]),
    ],
)
def test_partitions_keep_their_values(tmp_path, folders, schema, wanted):
    for name in folders:
        write_parquet(tmp_path / f"k={name}" / "a.parquet", {"n": [1]})
    feed = rf.read_parquet(tmp_path, schema=schema and {"k": schema})
    assert read(feed)["k"] == (wanted or list(map(int, folders)))


def test_an_encrypted_column_is_refused_and_the_others_are_read(tmp_path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    config = encryption.EncryptionConfiguration(
        footer_key="f", column_keys={"c": ["pay"]}, plaintext_footer=True, double_wrapping=False
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), config)
    table, path = pa.table({"age": [30.0, 40.0], "pay": [1.0, 2.0]}), tmp_path / "a.parquet"
    with pq.ParquetWriter(path, table.schema, encryption_properties=properties) as writer:
        writer.write_table(table, 1)
    for options in ({}, {"columns": ["age"], "filters": [("pay", ">", 1)]}):
        with pytest.raises(rf.DataError, match=r"'pay' of .*a\.parquet is encrypted.*columns="):
            epochs(rf.read_parquet(path, **options).batch(2))
    assert read(rf.read_parquet(path, ["age"], filters=[("age", "!=", 30)])) == {"age": [40]}

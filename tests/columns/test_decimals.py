import random
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from tests.promises import check_promises, read, write_parquet
from tests.seen import samples_of


@pytest.mark.parametrize(("precision", "scale"), [(5, 2), (38, 0), (38, 38), (76, 30)])
def test_no_digit_is_lost_on_any_path(precision, scale, tmp_path):
    draw, most = random.Random(0), 10**precision - 1
    digits = [most, -most, 0, *(draw.randint(-most, most) for _ in range(20))]
    values = [*(Decimal(f"{number}e{-scale}") for number in digits), None]
    expected = {"x": values, "lists": [values[at:] for at in range(len(values))]}
    kind = (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    arrays = {"x": pa.array(values, kind), "lists": pa.array(expected["lists"], pa.list_(kind))}
    feed = rf.read_parquet(write_parquet(tmp_path / "a", arrays, 7)).map(lambda row: row)
    feed.write_recordio(tmp_path / "shards", num_workers=0)
    shards, own = rf.read_recordio(tmp_path / "shards"), rf.decimal(precision, scale)
    assert shards.schema == {"x": own, "lists": rf.sequence(own)}
    assert samples_of(shards) == expected
    shards.write_parquet(tmp_path / "b", num_workers=0)
    written = pq.read_table(tmp_path / "b")
    assert (written["x"].type, written.to_pydict()) == (kind, expected)


def test_decimals_keep_the_promises():
    prices = [Decimal(n) / 8 for n in range(40)]
    feed = rf.from_arrays({"x": prices, "lists": [prices[: n % 3] for n in range(40)]})
    assert feed.batch(2).batch_at(0)["x"] == [Decimal(0), Decimal("0.125")]
    check_promises(feed.shuffle().map(lambda row: {**row, "y": row["x"] * 2}).batch(16), ())


def test_the_type_is_inferred_from_all_values_of_a_list():
    values = [1, *[Decimal("1.5")] * 50, Decimal("1e12"), Decimal("0.001")]
    assert rf.from_arrays({"x": values}).schema == {"x": rf.decimal(38, 3)}


def test_a_later_value_with_more_digits_names_the_type_that_holds_it():
    def price(row):
        return {"x": Decimal("0.125" if row["n"] > 99 else "1.5")}

    feed = rf.from_arrays({"n": range(101)})
    with pytest.raises(rf.SchemaError, match=r"0\.125 in row 100") as caught:
        read(feed.map(price))
    schema = eval(re.search(r"schema=(\{.*\})", str(caught.value))[1])
    assert feed.map(price, schema=schema).batch(1).batch_at(100)["x"] == [Decimal("0.125")]


@pytest.mark.parametrize("value", [Decimal("1000"), Decimal("0.001"), Decimal("NaN"), "a", True])
def test_a_value_is_never_rounded(value):
    with pytest.raises(rf.SchemaError, match=r"'x'.*row 1"):
        rf.from_arrays({"x": [1, value]}, schema={"x": rf.decimal(5, 2)})


def test_a_null_is_an_error_in_a_batch_until_it_is_filled():
    table = pa.table({"x": [Decimal("1.5"), None]})
    with pytest.raises(rf.SchemaError, match=r'null in row 1.*fill_null=\{"x": 0\}'):
        read(rf.from_arrays(table))
    assert read(rf.from_arrays(table, fill_null={"x": 0})) == {"x": [1.5, 0]}
    assert read(rf.from_arrays(table, schema={"x": "f4"}, fill_null={"x": 0.25}))["x"][1] == 0.25


def test_decimals_can_be_declared_as_other_types_and_from_them(tmp_path):
    lists, prices = pa.array([[Decimal("0.10")]]), [Decimal("0.10"), Decimal("7.00")]
    assert read(rf.from_arrays({"x": lists}, schema={"x": rf.sequence("f8")})) == {"x": [[0.1]]}
    assert read(rf.from_arrays({"x": prices}, schema={"x": "f8"})) == {"x": [0.1, 7.0]}
    assert read(rf.from_arrays({"x": prices[1:]}, schema={"x": "i1"})) == {"x": [7]}
    (tmp_path / "a.csv").write_text("n;x\n1;0,10\n2;7\n3;\n")
    feed = rf.read_csv(tmp_path / "a.csv", decimal=",", schema={"x": rf.decimal(4, 2)})
    assert samples_of(feed)["x"] == [*prices, None]


@pytest.mark.parametrize("arguments", [(0, 0), (77, 0), (5, 77), (5.5, 0)])
def test_a_wrong_precision_or_scale_is_refused(arguments):
    with pytest.raises(rf.ArgumentError):
        rf.decimal(*arguments)

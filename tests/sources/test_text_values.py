"""Values and rows of CSV and JSON Lines that a parser, left to itself, would change or drop."""

import json
import re

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.sources import text
from tests.promises import check_promises, read

IDS = [1234567890123456789, 1234567890123456788, -(2**63), 2**63 - 1]


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return save


@pytest.fixture(params=[0, 60], ids=["early", "late"])
def before(request, monkeypatch):
    """How many plain rows come first. With 60, the others are not in the first chunk."""
    monkeypatch.setattr(text, "CHUNK_BYTES", 100 if request.param else 2**20)
    return request.param


def advice(error):
    """The last `schema=` that an error gives, as it would be pasted in."""
    return eval(re.findall(r"schema=(\{.*?\})", str(error.value))[-1])


def test_csv_integers_keep_every_digit_however_they_are_written(save, before):
    cells = [*(f"{n}.0" for n in IDS), *map(str, IDS), "1.5e3", "+7", " 8 ", "0x1F", "NA"]
    path = save("n,t\n" + "1,x\n" * before + "".join(f"{cell},x\n" for cell in cells))
    rows = read(rf.read_csv(path, schema={"n": "int64"}, fill_null={"n": -1}))
    assert rows["n"][before:] == [*IDS, *IDS, 1500, 7, 8, 31, -1]


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("0xFFFFFFFFFFFFFFFF", 2**64 - 1),
        ("0x8000000000000000", 2**63),
        ("9223372036854775808", 2**63),
        ("99999999999999999999", "99999999999999999999"),
        ("1.00000000000000000001", 1.0),
        ("0.5", 0.5),
    ],
)
def test_a_csv_value_that_is_no_int64_names_a_type_that_works(save, before, cell, wanted):
    path = save("n\n" + "1\n" * before + f"{cell}\n")
    with pytest.raises(rf.SchemaError, match=f"line {before + 2} .*{cell}") as caught:
        read(rf.read_csv(path, schema={"n": "int64"}))
    assert read(rf.read_csv(path, schema=advice(caught)))["n"][-1] == wanted


def test_a_csv_number_beyond_floats_does_not_become_infinite(save, before):
    with pytest.raises(rf.SchemaError, match=f"line {before + 3} .*12e345"):
        read(rf.read_csv(save("x\n" + "0.5\n" * before + "inf\n12e345\n")))


def test_points_part_thousands_beside_decimal_commas(save):
    path = save("n;x;v\n12.500;1.234,5;1.2\n950;0,25;1.234\n1.000.000;-7;x\n")
    wanted = {"n": [12500, 950, 10**6], "x": [1234.5, 0.25, -7], "v": ["1.2", "1.234", "x"]}
    feed = rf.read_csv(path, decimal=",")
    assert (read(feed), feed.schema["n"]) == (wanted, rf.dense("int64"))
    assert read(rf.read_csv(path, decimal=",", schema={"n": "int32", "x": "float32"})) == wanted


@pytest.mark.parametrize("mark", ";\t|")
def test_a_point_before_three_digits_is_ambiguous_where_commas_part_no_values(save, before, mark):
    path = save(f"n{mark}t\n" + f"950{mark}x\n" * before + f"12.500{mark}y\n950{mark}z\n")
    with pytest.raises(rf.SchemaError, match=rf"line {before + 2} .*12\.500.* ambiguous"):
        read(rf.read_csv(path, schema={"n": "float64"}))
    for decimal, wanted in [(",", 12500), (".", 12.5)]:
        feed = rf.read_csv(path, decimal=decimal, schema={"n": "float64"})
        assert read(feed)["n"][-2:] == [wanted, 950]


def test_three_decimals_are_clear_beside_other_decimals_or_commas(save):
    assert read(rf.read_csv(save("n;x\n12.500;0.5\n950;1\n")))["n"] == [12.5, 950]
    assert read(rf.read_csv(save("n,t\n12.500,x\n950,y\n")))["n"] == [12.5, 950]


def test_commas_between_thousands_are_not_taken_for_decimal_commas(save):
    with pytest.raises(rf.SchemaError, match=r"line 2 .*without commas"):
        rf.read_csv(save('x\n"1,234.5"\n2\n'))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", ",;\t")
def test_a_row_of_nulls_is_a_row_if_they_can_be_filled(save, before, mark, end):
    lines = ["a,b,t", *["1,2,x"] * before, "1,2,x", ",,", "", "3,4,y", " , ,", ",,"]
    path = save(end.join(lines).replace(",", mark))
    rows = read(rf.read_csv(path, fill_null={"a": 0, "b": -1}))
    assert [column[before:] for column in rows.values()] == [
        [1, 0, 3, 0, 0],
        [2, -1, 4, -1, -1],
        ["x", "", "y", "", ""],
    ]
    assert read(rf.read_csv(path, ["a"], fill_null={"a": 0}))["a"][before:] == [1, 0, 3, 0, 0]
    assert read(rf.read_csv(path))["a"][before:] == [1, 3]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_empty_line_is_the_null_of_a_single_column(save, before, end):
    body = ("1\n" * before + "\n1\n" + "\n" * 300 + "2\n").replace("\n", end)
    wanted = {"a": [1] * before + [0, 1] + [0] * 300 + [2]}
    assert read(rf.read_csv(save(f"a{end}{body}"), fill_null={"a": 0})) == wanted
    assert read(rf.read_csv(save(body), names=["a"], fill_null={"a": 0})) == wanted


def test_rows_of_nulls_keep_the_promises_and_their_lines(save):
    feed = rf.read_csv(save("a\tb\n1\t2\n\t\n3\t4\n\t\n"), fill_null={"a": 0, "b": 0})
    check_promises(feed.shuffle().batch(3), (), rows=4)
    with pytest.raises(rf.SchemaError, match="line 4"):
        read(
            rf.read_csv(save("a,b\n1,2\n,\n300,4\n"), ["a"], schema={"a": "i1"}, fill_null={"a": 0})
        )


def test_a_space_after_every_delimiter_is_no_part_of_the_values(save):
    body = '39, State-gov, NA\n50, "a, b", 2\n7,  two, 3\n'
    wanted = {"n": [39, 50, 7], "t": ["State-gov", "a, b", " two"], "k": [0, 2, 3]}
    assert read(rf.read_csv(save(f'n, "t", k\n{body}'), fill_null={"k": 0})) == wanted
    assert read(rf.read_csv(save(body), names=list(wanted), fill_null={"k": 0})) == wanted
    assert read(rf.read_csv(save("n,t\n1, a\n2, b\n")))["t"] == [" a", " b"]


def test_a_spreadsheets_total_is_no_row(save):
    with pytest.raises(rf.DataError, match=r"line 4 .*total") as caught:
        read(rf.read_csv(path := save("t,x\na,0.1\nb,0.2\nTotal,0.3\n")))
    assert read(rf.read_csv(path, schema=advice(caught)))["x"] == [0.1, 0.2, 0.3]
    assert read(rf.read_csv(save("t,x\na,1\nb,2\ntotal,4\n")))["x"] == [1, 2, 4]


SHAPES = {
    "plain": ('{{"n": {}}}', "n", rf.dense, lambda n: n),
    "list": ('{{"n": [{}]}}', "n", rf.sequence, lambda n: [n]),
    "member": ('{{"m": {{"n": {}, "x": 0.1, "t": "a"}}}}', "m.n", rf.dense, lambda n: n),
    "objects": ('{{"m": [{{"n": {}}}]}}', "m.n", rf.sequence, lambda n: [n]),
}


def lines_of(template, numbers):
    return "".join(template.format(number) + "\n" for number in numbers)


@pytest.mark.parametrize("shape", SHAPES)
def test_json_numbers_declared_as_integers_keep_every_digit(save, before, shape):
    template, name, kind, row = SHAPES[shape]
    numbers = [1] * before + ["2.0", "1e3", *IDS, *(f"{n}.0" for n in IDS)]
    feed = rf.read_jsonl(save(lines_of(template, numbers)), schema={name: kind("int64")})
    assert read(feed)[name][before:] == list(map(row, [2, 1000, *IDS, *IDS]))
    path = save(lines_of(template, [1] * before + ["2.0", 2**64 - 1]))
    assert read(rf.read_jsonl(path, schema={name: kind("uint64")}))[name][-1] == row(2**64 - 1)


@pytest.mark.parametrize("number", ["1.00000000000000000001", "4503599627370497.5", "1e19", "0.5"])
def test_a_json_number_that_is_no_int64_is_named(save, before, number):
    path = save(lines_of('{{"n": {}}}', [1] * before + [number]))
    with pytest.raises(rf.SchemaError, match=rf"line {before + 1} ") as caught:
        read(rf.read_jsonl(path, schema={"n": "int64"}))
    assert read(rf.read_jsonl(path, schema=advice(caught)))["n"][-1] == float(number)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("whole", [2**53 + 1, -(2**53) - 1, 2**64 - 1])
def test_a_whole_json_number_among_floats_is_not_rounded_unasked(save, before, shape, whole):
    template, name, _, row = SHAPES[shape]
    exact = [0.5] * (before + 1) + [2**60, 1e300]
    assert read(rf.read_jsonl(save(lines_of(template, exact))))[name] == list(map(row, exact))
    path = save(lines_of(template, [*exact, whole]))
    with pytest.raises(rf.SchemaError, match=rf"line {before + 4} .*{whole}.*round") as caught:
        read(rf.read_jsonl(path))
    assert read(rf.read_jsonl(path, schema=advice(caught)))[name][-1] == row(float(whole))


def test_a_whole_json_number_beyond_64_bits_is_named(save, before):
    path = save(lines_of('{{"n": {}}}', [0.5] * (before + 1) + [10**30 + 1]))
    with pytest.raises(rf.SchemaError, match=rf"line {before + 2} .*{10**30 + 1}.*round"):
        read(rf.read_jsonl(path))


def test_sparse_ids_in_json_are_not_rounded(save):
    path, schema = save(json.dumps({"s": [[2**53 + 1, 0.5]]})), {"s": rf.sparse(2**60, "float32")}
    with pytest.raises(rf.SchemaError, match=str(2**53 + 1)):
        read(rf.read_jsonl(path, schema=schema))


@pytest.mark.parametrize("at", range(0, 24, 3))
def test_a_json_line_of_null_is_named_wherever_a_chunk_starts(save, monkeypatch, at):
    monkeypatch.setattr(text, "CHUNK_BYTES", 27)
    path = save('{"n": 1}\n' * at + "null\n" * (1 + at % 2) + '{"n": null}\n')
    with pytest.raises(rf.DataError, match=f"line {at + 1} .*holds null"):
        read(rf.read_jsonl(path, fill_null={"n": 0}))


@pytest.mark.parametrize("reader", [rf.read_csv, rf.read_jsonl])
@pytest.mark.parametrize("schema", [None, {"t": "datetime64[ns]"}, {"t": "datetime64[us]"}])
def test_a_far_date_in_text_never_wraps_round(save, before, reader, schema):
    times = ["2024-01-01 00:00:00.5"] * (before + 1) + ["9999-12-31 23:59:59.5"]
    is_csv = reader is rf.read_csv
    path = save("t\n" * is_csv + lines_of("{}" if is_csv else '{{"t": "{}"}}', times))
    try:
        last = read(reader(path, schema=schema))["t"][-1]
    except rf.FeedError:
        assert schema != {"t": "datetime64[us]"}
    else:
        assert not isinstance(last, int)
        assert np.datetime64(last) == np.datetime64(times[-1])


@pytest.mark.parametrize("whole", [10**16, 17 * 10**17, 10**19])
def test_a_large_whole_number_that_a_float_holds_may_stand_beside_a_fraction(whole, save):
    nested = json.dumps({"v": [0.5, whole], "a": {"id": IDS[0], "w": [whole, 0.5]}})
    rows = read(rf.read_jsonl(save(nested, "a.jsonl")))
    assert rows == {"v": [[0.5, whole]], "a.id": [IDS[0]], "a.w": [[whole, 0.5]]}
    assert read(rf.read_jsonl(save(f'{{"v": {whole}}}\n{{"v": 0.5}}', "a.jsonl"))) == {
        "v": [whole, 0.5]
    }


@pytest.mark.parametrize("ending", ["", ".0", ".000"])
def test_a_list_that_would_round_a_whole_number_names_the_declaration(ending, save):
    path = save(f'{{"v": [0.5, {2**53 + 1}{ending}]}}', "a.jsonl")
    with pytest.raises(rf.SchemaError, match=re.escape('schema={"v": rf.sequence("float64")}')):
        read(rf.read_jsonl(path))
    assert read(rf.read_jsonl(path, schema={"v": rf.sequence("float64")})) == {"v": [[0.5, 2**53]]}


@pytest.mark.parametrize(
    ("number", "decimal"),
    [
        ("9007199254740993.0", "."),
        ("-9007199254740993.00", "."),
        ("9007199254740993.", "."),
        ("9007199254740993,0", ","),
        ("9.007.199.254.740.993", ","),
    ],
)
def test_a_whole_number_is_not_rounded_however_it_ends(number, decimal, before, save):
    path = save("n;v\n" + f"1;0{decimal}5\n" * (before + 1) + f"1;{number}\n")
    with pytest.raises(rf.SchemaError, match="would round"):
        read(rf.read_csv(path, decimal=decimal))
    floats = read(rf.read_csv(path, decimal=decimal, schema={"v": "float64"}))
    assert abs(floats["v"][-1]) == 2**53


def test_exact_whole_numbers_and_measures_stay_floats(save):
    texts = ["9007199254740992.0", "6.02e23", "1.2345678901234567e+16", "9007199254740993.5"]
    wanted = {"v": list(map(float, texts))}
    assert read(rf.read_csv(save("\n".join(["v", *texts])))) == wanted
    lines = "".join(f'{{"v": {text}}}\n' for text in texts)
    assert read(rf.read_jsonl(save(lines, "a.jsonl"))) == wanted

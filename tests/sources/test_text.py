import csv
import gzip
import io
import json
import math

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.sources import text
from tests.promises import check_promises, epochs, read

CLEAN = 'text,label,score\n"hello, you",1,0.5\nnaïve 文,0,2\n'
EXPECTED = {"text": ["hello, you", "naïve 文"], "label": [1, 0], "score": [0.5, 2.0]}


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 128)


def test_csv_keeps_the_promises(save):
    path = save("n,text\n" + "".join(f"{n},{'x' * 30_000}\n" for n in range(100)))
    check_promises(rf.read_csv(path).select("n").shuffle().batch(30), rows=100)


def test_jsonl_keeps_the_promises(save):
    lines = "".join(json.dumps({"n": n, "ids": [n] * (n % 3)}) + "\n" for n in range(50))
    save(lines, "a.jsonl")
    check_promises(rf.read_jsonl(save(lines, "b.jsonl").parent).batch(30), rows=100)


def test_compressed_files_keep_the_promises(save):
    save(gzip.compress(CLEAN.encode()), "a.csv.gz")
    feed = rf.read_csv(save(CLEAN, "b.csv").parent)
    assert read(feed) == {name: values * 2 for name, values in EXPECTED.items()}
    check_promises(feed.shuffle().batch(3), rows=4)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.rstrip(), {}),
        ("\n" + CLEAN.replace("\n", "\n\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("\nn", "\n  \nn") + ",,\n,,", {}),
        (CLEAN.replace(",l", ", l"), {}),
        ('text;label;score\n"hello, you";1;0,5\nnaïve 文;0;2\n', {"decimal": ","}),
        ("text\tlabel\tscore\nhello, you\t1\t0.5\nnaïve 文\t0\t2\n", {}),
        ('"text"\t"label"\t"score"\n"hello, you"\t1\t0.5\n"naïve 文"\t0\t2\n', {}),
        ("Export of 2024\n\n" + CLEAN, {"skip_rows": 1}),
        (CLEAN.partition("\n")[2], {"names": list(EXPECTED)}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_csv_as_people_save_it(save, content, options):
    assert read(rf.read_csv(save(content), **options)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Export of 2024\n" + CLEAN, "line 2 .*skip_rows="),
        ("Export,,\n" + CLEAN, "line 2 .*skip_rows="),
        ("a,b\nx,1\n,\nx,2\nx,#DIV/0!\nx,3\n", "line 5 .*#DIV/0!.*'b'"),
        ("a;b\nx;0,5\n", 'line 2 .*decimal=","'),
        ("a,b\nnaïve,1\n".encode("cp1252"), "line 2 .*encoding="),
        (CLEAN.encode("utf-16"), "encoding="),
        (CLEAN + "\ncut,1", "line 5 .*2 values"),
        (CLEAN + '"open,1,2\nnext,1,2\n', "line 4 .*quote"),
        (CLEAN + '"so" he said,1,2\n', "line 4 .*quote=None"),
        ('a\tb\n"word"\t1\n', "line 2 .*quote=None"),
        (CLEAN + "x,,1\n", "'label' has a null in .*line 4"),
        ("a,a\n1,2\n", "repeated"),
        ("Export\n\nby hand\na;b\nx;y\nz;w\n", "line 1 .*';'.*skip_rows=3"),
        ("Export\n\na\tb\nx\ty\n", "line 1 .*skip_rows=2"),
        ("Export\n\n" + CLEAN, "line 3 .*skip_rows=2"),
        ("sep=;\na;b\nx;y\n", "line 2 .*skip_rows=1"),
        ("Export, final\na,b\nx,1\n", "line 2 .*'b'.*skip_rows="),
        ("a,b\nname,kg\nx,1\n", "line 2 .*second header row"),
        ("good film,1\ndull,0\n", "line 1 .*no header pass names="),
        ("name;price, EUR;n\nx;1,5;3\ny;2,5;4\n", "line 1 .*delimiter=',' or delimiter=';'"),
        ('t\tn\n"a ""b"""\t1\n"open\t0\nx\t1\nend"\t0\n', "line 3 .*further rows.*quote=None"),
        ("a,b\nx,1.5\nx,9007199254740993\n", "line 3 .*would round"),
        ("5.1,3.5\n4.9,3.0\n", "line 1 .*no header pass names="),
        ("a;b\nx;1\u00a0234,5\n", 'line 2 .*decimal=","'),
    ],
)
def test_an_unclear_csv_names_the_line_and_the_option(save, content, message):
    with pytest.raises(rf.FeedError, match=message) as caught:
        read(rf.read_csv(save(content)))
    assert "a.csv" in str(caught.value)


def test_quotes_in_tsv_are_text_unless_the_writer_quoted(save):
    bare = save('text\tn\n" a quote\t1\n5" disk\t2\n"so" he said\t3\n', "a.tsv")
    assert read(rf.read_csv(bare))["text"] == ['" a quote', '5" disk', '"so" he said']
    quoted = save('text\tn\n"say ""hi"""\t1\n', "b.tsv")
    assert read(rf.read_csv(quoted))["text"] == ['say "hi"']


def test_values_keep_their_meaning(save):
    path = save("zip,id,word,x,gap\n007,99999999999999999999,NA,nan,\n123,1,null,1,3\n")
    columns = read(rf.read_csv(path, fill_null={"gap": -1}))
    assert math.isnan(columns.pop("x")[0])
    assert columns == {
        "zip": ["007", "123"],
        "id": ["99999999999999999999", "1"],
        "word": ["NA", "null"],
        "gap": [-1, 3],
    }


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("seed", range(24))
def test_any_csv_reads_the_same_across_chunk_edges(save, seed):
    rng = np.random.default_rng(seed)
    letters = list('ab é,"' + "\n" * (seed % 2))
    rows = [["x" + "".join(rng.choice(letters, rng.integers(60))), n] for n in range(60)]
    file = io.StringIO()
    csv.writer(file, lineterminator=["\n", "\r\n"][seed // 2 % 2]).writerows([["t", "n"], *rows])
    data = file.getvalue().encode()
    path = save(gzip.compress(data), "a.csv.gz") if seed % 3 == 0 else save(data)
    columns = read(rf.read_csv(path, multiline=bool(seed % 2), schema={"n": "int64"}))
    assert list(map(list, zip(*columns.values(), strict=True))) == rows


@pytest.mark.usefixtures("small_chunks")
def test_late_surprises_in_a_csv_are_errors(save):
    start = "t,n\n" + "x,1\n" * 100
    with pytest.raises(rf.SchemaError, match=r'line 102 .*1\.5.*"n": rf.dense\("float64"\)'):
        read(rf.read_csv(save(start + "x,1.5\n")))
    assert read(rf.read_csv(save(start + "x,1.5\n"), schema={"n": "float32"}))["n"][-1] == 1.5
    with pytest.raises(rf.DataError, match=r"line 102 .*repeats the header"):
        read(rf.read_csv(save(start + start)))
    with pytest.raises(rf.DataError, match="multiline=True"):
        read(rf.read_csv(save(start + '"' + "long\n" * 100 + '",1\n')))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("usual", "late"),
    [
        ("1", "007"),
        ("1", '"007"'),
        ("1", "0x1F"),
        ("0.5", "007"),
        ("true", "1"),
        ("1", "-007"),
        ("0.5", "+4412345"),
        ("0.5", "9007199254740993"),
        ("1", "a"),
    ],
)
def test_a_late_value_is_never_retyped(save, usual, late):
    path = save("n,t\n" + f"{usual},x\n" * 100 + f"{late},x\n")
    with pytest.raises(rf.SchemaError, match=r'line 102 .*schema=\{"n": rf.text\(\)\}'):
        read(rf.read_csv(path))
    assert read(rf.read_csv(path, schema={"n": rf.text()}))["n"][-2:] == [usual, late.strip('"')]


@pytest.mark.usefixtures("small_chunks")
def test_late_quotes_in_tsv_are_kept_or_asked_about(save):
    start = "t\tn\n" + "x\t1\n" * 100
    bare = save(start + '"so" he said\t2\n5" disk\t3\n" open\t4\nlast\t5\n', "a.tsv")
    assert read(rf.read_csv(bare))["t"][100:] == ['"so" he said', '5" disk', '" open', "last"]
    quoted = save(start + '"say ""hi"""\t2\n', "b.tsv")
    with pytest.raises(rf.DataError, match=r"line 102 .*quote='\"'.*quote=None"):
        read(rf.read_csv(quoted))
    assert read(rf.read_csv(quoted, quote='"'))["t"][-1] == 'say "hi"'


def test_headers_and_columns_that_only_look_odd(save):
    years = save("land,2023,2024\nx,1,2\n")
    assert read(rf.read_csv(years, header=True)) == {"land": ["x"], "2023": [1], "2024": [2]}
    assert read(rf.read_csv(save(",0,1\n0,5,6\n"))) == {"index": [0], "0": [5], "1": [6]}
    assert read(rf.read_csv(save("t\na;b\nc\nd\n"))) == {"t": ["a;b", "c", "d"]}
    assert read(rf.read_csv(save("t\na;b\nc;d\n"), delimiter=",")) == {"t": ["a;b", "c;d"]}
    assert read(rf.read_csv(save("a,b\n1,007\n"), schema={"a": "bool", "b": "int8"})) == {
        "a": [True],
        "b": [7],
    }
    assert read(rf.read_csv(save("tel\n+4412345\n"))) == {"tel": ["+4412345"]}
    assert read(rf.read_csv(save("a;b, c\nx;y\nz;w\n"))) == {"a": ["x", "z"], "b, c": ["y", "w"]}
    scripts = "نص;ラベル\r\nمرحبا;1\r\n\r\nПривет\u2028мир;0\r\n"
    assert read(rf.read_csv(save("\ufeff" + scripts))) == {
        "نص": ["مرحبا", "Привет\u2028мир"],
        "ラベル": [1, 0],
    }


def test_files_match_by_column_name(save):
    save("a,b\n1,2\n"), save("", "b.csv"), save("a,b\n", "c.csv")
    folder = save("b,a\n4,3\n", "d.csv").parent
    assert read(rf.read_csv(folder)) == {"a": [1, 3], "b": [2, 4]}
    save("a\n5\n", "e.csv")
    assert read(rf.read_csv(folder, fill_null={"b": 0})) == {"a": [1, 3, 5], "b": [2, 4, 0]}
    assert read(rf.read_csv(folder, columns=["a"])) == {"a": [1, 3, 5]}
    with pytest.raises(rf.SchemaError, match="'c'"):
        rf.read_csv(folder, columns=["c"])


@pytest.mark.parametrize(
    ("reader", "content"), [(rf.read_csv, ""), (rf.read_csv, "a,b"), (rf.read_jsonl, "\n")]
)
def test_no_records_give_an_empty_epoch(save, reader, content):
    assert epochs(reader(save(content)).shuffle().batch(2)) == []


def test_an_endless_line_is_refused(save, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_RECORD", 2**20)
    with pytest.raises(rf.DataError, match="record of over"):
        read(rf.read_csv(save("a\n" + "x" * 2**23)))


def test_jsonl_values(save):
    lines = [
        '\ufeff{"day": "2024-01-02", "x": 1, "m": {"a": [[1], []]}, "v": [1, 2], "odd": 1}',
        "",
        '{"x": 0.5, "day": "2024-01-03", "m": {"a": []}, "v": [3, 4], "odd": "one", "late": 7}',
    ]
    path = save("\r\n".join(lines), "a.jsonl")
    options = {"schema": {"v": rf.dense("uint8", 2)}, "fill_null": {"late": 0}}
    assert read(rf.read_jsonl(path, ["day", "x", "m", "v", "late"], **options)) == {
        "day": ["2024-01-02", "2024-01-03"],
        "x": [1, 0.5],
        "m.a": [[[1], []], []],
        "v": [[1, 2], [3, 4]],
        "late": [0, 7],
    }


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{}", "'n' has a null in .*line 51"),
        ('{"n": 1', "line 51 .*not JSON"),
        ('[{"n": 1},', "line 51 .*JSON array"),
        ("[1]", "line 51 .*list"),
        ('{"n": "\\ud83d"}', "line 51 .*surrogate"),
    ],
)
def test_a_bad_json_line_is_named(save, line, message):
    with pytest.raises(rf.FeedError, match=message):
        read(rf.read_jsonl(save('{"n": 1}\n' * 50 + line + "\n", "a.jsonl")))


@pytest.mark.parametrize(
    ("reader", "content"),
    [(rf.read_csv, "a,b,c\n" + "1,2,3\n" * 999), (rf.read_jsonl, f'{{"a":{[1] * 99}}}\n' * 99)],
    ids=["csv", "jsonl"],
)
def test_a_chunk_counts_at_its_decoded_size(save, reader, content):
    source = reader(save(content))._recipe.source
    assert source.chunks.nbytes[0] == pytest.approx(source.read(0).nbytes, rel=0.4)


def test_a_key_that_reads_like_a_nested_one_is_not_lost(save):
    with pytest.raises(rf.SchemaError, match=r"nested key 'a\.b'"):
        rf.read_jsonl(save('{"a": {"b": 1}, "a.b": 2}'))

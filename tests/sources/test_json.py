"""Irregular JSON: chats, keys that are data, late types, broken lines, and arrays."""

import gzip
import json
import random
import re
import sys

import pytest

import raydata_feed as rf
from raydata_feed.recipe.windows import ChunkPlan
from raydata_feed.sources import json_source, text
from tests.promises import check_promises, epochs, read
from tests.sources.json_feeds import STATES, feed_of, sampled

CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": 1.0}}}
CHATS = [
    [{"role": "user", "content": "Hé 😀"}, {"content": "Hi", "role": "assistant"}],
    [{"role": "assistant", "content": None, "tool_calls": [CALL]}],
    [{"role": "user", "content": [{"type": "text", "text": 'a "]}\\'}], "id": 10**30}],
    [],
    None,
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.json"):
        content = lines(content) if isinstance(content, list) else content
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return save


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 128)


def samples(feed):
    """The rows as a function sees them, as JSON text, which also shows key order and 1 from 1.0."""

    def dumped(row):
        return {"row": json.dumps(row, default=lambda array: array.tolist())}

    return [row["row"] for *_, rows in epochs(feed.map(dumped).batch(1000)) for row in rows]


def rows_in(feed):
    return list(map(json.loads, samples(feed)))


def pasted(error):
    """The first `schema=` and `columns=` that an error gives."""
    found = re.findall(r"(schema|columns)=(\{.*?\}|\[.*?\])", str(error.value))
    return {name: eval(value) for name, value in reversed(found)}


def test_a_chat_is_exactly_what_python_parses(save):
    rows = [{"n": n, "messages": chat} for n, chat in enumerate(CHATS)]
    feed = rf.read_jsonl(save(rows))
    assert feed.schema == {"n": rf.dense("int64"), "messages": rf.json()}
    assert samples(feed) == list(map(json.dumps, rows))
    check_promises(feed.shuffle().batch(2), (), rows=5)


@pytest.mark.parametrize(
    ("values", "schema"),
    [
        ([1, "a", [2], {"k": None}], {"v": rf.json()}),
        ([True, 1], {"v": rf.json()}),
        ([None, None], {"v": rf.json()}),
        ([[], [], [None]], {"v": rf.json()}),
        ([{}, None], {"v": rf.json()}),
        ([1, 10**30], {"v": rf.json()}),
        ([1, 2**64 - 1], {"v": rf.dense("uint64")}),
        ([0.5, None, float("inf"), float("-inf"), float("nan")], {"v": rf.dense("float64")}),
        ([[], ["a", None]], {"v": rf.sequence(rf.text())}),
        ([{f"word{n}": n} for n in range(20)], {"v": rf.json()}),
        ([json.loads("[" * 100 + "]" * 100)], {"v": rf.json()}),
    ],
)
def test_values_choose_their_type_and_stay_as_they_are(save, values, schema):
    feed = rf.read_jsonl(save(rows := [{"v": value} for value in values]))
    assert (feed.schema, samples(feed)) == (schema, list(map(json.dumps, rows)))


def test_objects_and_lists_of_numbers_are_flat(save):
    rows = [{"m": {"a": 1}, "box": [{"x": 1}, {"y": 0.5}]}, {"m": {"b": [{"t": "x"}]}, "box": []}]
    assert rows_in(rf.read_jsonl(save(rows))) == [
        {"m.a": 1, "m.b": None, "box.x": [1, None], "box.y": [None, 0.5]},
        {"m.a": None, "m.b": [{"t": "x"}], "box.x": [], "box.y": []},
    ]


def test_naming_a_member_gives_flat_fields(save):
    path = save([{"messages": chat} for chat in CHATS[:4]])
    roles = [["user", "assistant"], ["assistant"], ["user"], []]
    assert read(rf.read_jsonl(path, "messages.role")) == {"messages.role": roles}
    rows = rows_in(rf.read_jsonl(path, schema={"messages.role": rf.sequence(rf.text())}))
    assert [row["messages.content"] for row in rows[:2]] == [["Hé 😀", "Hi"], [None]]
    assert rows[1]["messages.tool_calls.function.name"] == [["add"]]


def test_keys_that_are_data_make_no_fields(save):
    path = save([{"id": n, "counts": {f"w{n}": 1}, f"k{n}": n} for n in range(300)])
    feed = rf.read_jsonl(path)
    assert list(feed.schema) == ["id", "counts", "other_keys"]
    assert rows_in(feed)[7] == {"id": 7, "counts": {"w7": 1}, "other_keys": {"k7": 7}}
    named = rows_in(rf.read_jsonl(path, ["counts.w1", "k0"]))
    assert named[:2] == [{"counts.w1": None, "k0": 0}, {"counts.w1": 1, "k0": None}]
    wide = {"m": {f"k{n}": n for n in range(300)}}
    assert len(rf.read_jsonl(save([wide] * 3)).schema) == 300


LATE = [
    ({"n": 1}, {"n": 1.5}, {"n": 1.5}),
    ({"n": 1}, {"n": "1"}, {"n": "1"}),
    ({"n": 1}, {"n": True}, {"n": True}),
    ({"n": 1}, {"n": 2**70}, {"n": 2**70}),
    ({"n": "a"}, {"n": {"k": 1}}, {"n": {"k": 1}}),
    ({"n": [1]}, {"n": ["a"]}, {"n": ["a"]}),
    ({"n": [1]}, {"n": 2}, {"n": 2}),
    ({"n": True}, {"n": 1}, {"n": 1}),
    ({"n": 1}, {"n": 1, "x": "a", "y.z": [2]}, {"n": 1, "x": "a", "y.z": [2]}),
    ({"m": {"a": 1}}, {"m": {"a": 1, "b": "x"}}, {"m.a": 1, "m.b": "x"}),
    ({"m": {"a": 1}}, {"m": "x"}, {"m": "x"}),
    ({"m": [{"a": 1}]}, {"m": [{"a": 2}, {"b": 3}]}, {"m.a": [2, None], "m.b": [None, 3]}),
]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
@pytest.mark.parametrize(("usual", "late", "wanted"), LATE)
def test_what_the_sample_has_needs_no_option(save, name, usual, late, wanted):
    assert samples(rf.read_jsonl(save([usual] * 50 + [late], name)))[-1] == json.dumps(wanted)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("is_picked", [False, True])
@pytest.mark.parametrize(("usual", "late", "wanted"), LATE)
def test_what_the_sample_misses_has_a_fix(save, monkeypatch, is_picked, usual, late, wanted):
    monkeypatch.setattr(json_source, "SAMPLED_CHUNKS", 2)
    path = save([usual] * 50 + [late] + [usual] * 50)
    columns = list(usual) if is_picked and late.keys() == usual.keys() else None
    with pytest.raises(rf.SchemaError, match="line 51 ") as caught:
        samples(rf.read_jsonl(path, columns))
    assert samples(rf.read_jsonl(path, columns, **pasted(caught)))[50] == json.dumps(wanted)


@pytest.mark.usefixtures("small_chunks")
def test_blank_fields_and_other_keys_take_what_the_sample_misses(save, monkeypatch):
    monkeypatch.setattr(json_source, "SAMPLED_CHUNKS", 2)
    usual, late = {"a": None, "b": [], "c": {}}, {"a": 1.5, "b": [{"t": "x"}], "c": {"k": [1]}}
    rows = [usual] * 20 + [late] + [usual] * 20
    assert rows_in(rf.read_jsonl(save(rows))) == rows
    rows[20] = usual | (more := {f"k{n}": n for n in range(20)})
    with pytest.raises(rf.SchemaError, match="line 21 ") as caught:
        samples(rf.read_jsonl(path := save(rows)))
    assert rows_in(rf.read_jsonl(path, **pasted(caught)))[20]["other_keys"] == more


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_types_come_from_many_files_and_from_the_last(save, monkeypatch, ending):
    monkeypatch.setattr(json_source, "SAMPLED_CHUNKS", 1)
    for n in range(80):
        path = save([{"n": n}] if n < 79 else [{"n": 0.5, "t": "x"}], f"{n:02}.jsonl{ending}")
    assert rows_in(rf.read_jsonl(path.parent))[78:] == [{"n": 78, "t": None}, {"n": 0.5, "t": "x"}]


def test_files_that_are_parsed_together_keep_their_ids(save):
    for name, content in enumerate(['{"n":0}\n\n{"n":1}', "", '\ufeff{"n":2}\r\n', '{"n":3}']):
        folder = save(content, f"{name}.jsonl").parent
    for wanted in [0, 1, 2, 3], [0, 1, 2, 3, 4, 5]:
        source = rf.read_jsonl(folder)._recipe.source
        chunks = range(len(source.chunks.nbytes))
        blocks = list(source.read_each(chunks))
        assert [b.ids.tolist() for b in blocks] == [source.read(c).ids.tolist() for c in chunks]
        assert [n for block in blocks for n in block.columns["n"]] == wanted
        save('{"n":4}{"n":5}', "4.jsonl")


def test_many_tiny_files_are_shared_among_tasks(save):
    for n in range(600):
        folder = save('{"n": 1}', f"{n}.jsonl").parent
    assert len(ChunkPlan(rf.read_jsonl(folder)._recipe).loads(0, 0, False)) == 2


def random_value(rng, depth=0):
    kind = rng.randrange(8 if depth < 3 else 6)
    if kind == 6:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 7:
        return {key: random_value(rng, depth + 1) for key in rng.sample("abc", rng.randrange(3))}
    word = "".join(rng.choices('a"\\[]{},\n é😀', k=rng.randrange(6)))
    return [None, None, rng.randrange(9), 0.5, True, word][kind]


def field_of(value, keys):
    if isinstance(value, list) and keys:
        return [field_of(item, keys) for item in value]
    return field_of(value.get(keys[0]), keys[1:]) if keys and value is not None else value


def leaves_of(value, name):
    if isinstance(value, dict):
        return {leaf for key, item in value.items() for leaf in leaves_of(item, f"{name}{key}.")}
    is_list = isinstance(value, list)
    return {leaf for item in value for leaf in leaves_of(item, name)} if is_list else {name}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("seed", range(40))
def test_any_records_keep_all_their_values_in_any_layout(save, seed):
    rng = random.Random(seed)
    pool = {key: [random_value(rng) for _ in range(rng.randint(1, 2))] for key in "uvwxyz"}
    rows = [{k: rng.choice(pool[k]) for k in rng.sample(list(pool), 4)} for _ in range(8)]
    options = {"indent": rng.choice([None, 0, 2]), "ensure_ascii": rng.random() < 0.5}
    objects = "\n".join(json.dumps(row, **options) for row in rows)
    content = json.dumps(rows, **options) if seed % 2 else objects
    feed = rf.read_json(save(content, "a.json" + ".gz" * (seed % 3 == 0)))
    assert rows_in(feed) == [{n: field_of(row, n.split(".")) for n in feed.schema} for row in rows]
    held = [f"{name}." for name in feed.schema]
    for leaf in leaves_of(rows, ""):
        assert any(leaf.startswith(name) or name.startswith(leaf) for name in held)


@pytest.mark.usefixtures("small_chunks")
def test_arrays_keep_the_promises(save):
    rows = [{"n": n, "messages": CHATS[n % 5]} for n in range(20)]
    save(json.dumps(rows[:10]), "a.json"), save(rows[10:12], "b.json"), save("[ ]", "c.json")
    feed = rf.read_json(save("\ufeff" + json.dumps(rows[12:], indent=1), "d.json").parent)
    assert rows_in(feed) == rows
    assert len(feed._recipe.source.chunks.nbytes) > 10
    check_promises(feed.shuffle().batch(8), rows=20)


def test_an_array_of_strings_is_the_field_text(save):
    assert read(rf.read_json(save('["a, b", "]"]'))) == {"text": ["a, b", "]"]}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("content", ['[{"n": 1}]', '[\n{"n": 1},\n{"n": 1}\n]', '{\n "n": 1\n}'])
def test_read_jsonl_names_read_json(save, content, on_error):
    with pytest.raises(rf.DataError, match=r"line 1 .*rf\.read_json$"):
        rf.read_jsonl(save(content), on_error=on_error)
    assert read(rf.read_json(save(content)))["n"][0] == 1


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_an_array_that_is_cut_anywhere_is_an_error(save, monkeypatch, name):
    monkeypatch.setattr(text, "CHUNK_BYTES", 16)
    whole = json.dumps([{"n": [n]} for n in range(4)])
    for content in [*(whole[:size] for size in range(1, len(whole))), f"{whole}\n{whole}"]:
        with pytest.raises(rf.DataError, match=name):
            samples(rf.read_json(save(content, name), on_error="skip"))


@pytest.mark.usefixtures("small_chunks")
def test_a_fault_in_an_array_names_its_own_line(save):
    content = json.dumps([{"n": n} for n in range(40)], indent=1)
    with pytest.raises(rf.DataError, match=r"line 92 .*not JSON"):
        read(rf.read_json(path := save(content.replace("30", "3x"))))
    assert len(read(rf.read_json(path, on_error="skip"))["n"]) == 39


BROKEN = [b"[INFO] go", b'{"n": 1', b"null", b'{"n": "\xff"}', b'{"n": "\\ud83d"}', b"[" * 999]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_broken_lines_are_skipped_and_counted(save, tmp_path, caplog, name):
    content = b"".join(b'%s\n{"n": %d}\n' % (BROKEN[n % 6], n) for n in range(12))
    with pytest.raises(rf.DataError, match=r'line 1 .*on_error="skip"'):
        rf.read_jsonl(path := save(content, name))
    feed = rf.read_jsonl(path, on_error="skip")
    with feed.batch(5).loader(0) as loader:
        assert [n for batch in loader for n in batch["n"]] == list(range(12))
        assert loader.stats()["skipped_rows"] == 12
    assert f"line 1 of {path} is not JSON" in caplog.text
    written = feed.shuffle().write_recordio(tmp_path / "out", num_workers=0)
    assert (written.num_rows, written.skipped_rows) == (12, 12)
    check_promises(feed.shuffle().batch(5), (), rows=12)


def test_skipping_refuses_a_file_with_no_json(save):
    with pytest.raises(rf.DataError, match="no line that was sampled is an object"):
        rf.read_jsonl(save("a,b\n1,2\n"), on_error="skip")


@pytest.mark.parametrize("reader", [rf.read_jsonl, rf.read_json])
@pytest.mark.parametrize(("opener", "closer"), [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("depth", [101, 300_000])
def test_deep_values_are_refused_whatever_the_recursion_limit(save, reader, opener, closer, depth):
    deep = f'{{"n": {opener * depth}1{closer * depth}}}'
    path = save(f'{{"n": 1}}\n{deep}' if reader is rf.read_jsonl else f'[{{"n": 1}},\n{deep}]')
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)
    try:
        with pytest.raises(rf.DataError, match=r"line 2 .*100 levels"):
            samples(reader(path))
    finally:
        sys.setrecursionlimit(limit)


def test_a_line_may_be_as_long_as_the_limit(save, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_RECORD", 3 * 2**20)
    rows = [{"t": "a"}, {"t": "x" * (3 * 2**20 - 9)}, {"t": "b"}]
    assert read(rf.read_jsonl(save(rows))) == {"t": [row["t"] for row in rows]}
    with pytest.raises(rf.DataError, match="record of over"):
        read(rf.read_jsonl(save([{"t": "a"}, {"t": "x" * 2**23}])))


def test_declared_types_hold_beside_irregular_values(save):
    rows = [{"at": "2024-01-02", "b": "é", "n": 2.0, "x": [1, 2], "v": v} for v in (1, "a")]
    schema = {"at": "datetime64[s]", "b": rf.binary(), "n": "int8", "x": rf.dense("float32", 2)}
    flat = read(rf.read_jsonl(save(rows), list(schema), schema=schema))
    assert read(rf.read_jsonl(save(rows), schema=schema)) == flat | {"v": [1, "a"]}


def test_a_key_that_reads_like_a_member_can_be_kept_apart_or_left_out(save):
    path = save([row := {"a": {"b": 1}, "a.b": 2, "n": 3}])
    with pytest.raises(rf.SchemaError, match="nested key") as caught:
        rf.read_jsonl(path)
    assert rows_in(rf.read_jsonl(path, **pasted(caught))) == [row]
    assert read(rf.read_jsonl(path, "n")) == {"n": [3]}


def assert_resumes(name, folder, **options):
    saved, loader = json.loads(STATES.read_text())[name], feed_of(name, folder, **options).loader(0)
    loader.load_state_dict(saved["state"])
    assert sampled(loader) == saved["next"]


@pytest.mark.filterwarnings("ignore:.*too few to mix")
@pytest.mark.parametrize(
    "name", ["chat", "chat, compressed", "chat, picked", "blank, compressed", "late, selected"]
)
def test_old_state_resumes_with_the_step_that_its_error_gives(name, tmp_path):
    with pytest.raises(rf.StateError, match="to resume, pass") as caught:
        assert_resumes(name, tmp_path)
    assert_resumes(name, tmp_path, **pasted(caught))


@pytest.mark.filterwarnings("ignore:.*too few to mix")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("blank, selected", {}),
        ("blank, compressed and selected", {}),
        ("chat", {"columns": ["n", "messages.content", "messages.role"]}),
        ("chat, picked", {"schema": {"messages.role": rf.sequence(rf.text())}}),
        ("chat, compressed", {"schema": {"messages.content": rf.sequence(rf.text())}}),
    ],
)
def test_old_state_resumes_on_the_same_fields(name, options, tmp_path):
    assert_resumes(name, tmp_path, **options)

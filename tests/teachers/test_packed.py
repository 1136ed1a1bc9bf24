"""A teacher after `pack` scores each segment as it does alone."""

import gzip
import json
import pickle

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.wire.server import Server
from tests.promises import check_promises, epochs, plain, read
from tests.teachers.echo import teacher_of

WIDTH = 8


def documents(rows=40, seed=0, longest=WIDTH):
    rng = np.random.default_rng(seed)
    ids = [rng.integers(1, 99, rng.integers(1, longest + 1)).tolist() for _ in range(rows)]
    return rf.from_arrays({"ids": ids, "n": np.arange(rows)})


def of_arrays(batch):
    """Each token's output depends on all that come before it."""
    return {"sums": batch["ids"].cumsum(1)}


def of_sequences(batch):
    ids, mask = batch["ids"].pad()
    return {"sums": rf.Ragged.from_padded(ids.cumsum(1), mask)}


def of_lists(batch):
    return {"sums": [batch["ids"][row].cumsum(0) for row in range(batch.num_rows)]}


def assert_alone(rows, field="ids"):
    assert len(rows["sums"]) > 1 and max(map(max, rows["segment_ids"])) > 1
    for ids, numbers, sums in zip(rows[field], rows["segment_ids"], rows["sums"], strict=True):
        expected = np.zeros(len(ids), int)
        for number in set(numbers) - {0}:
            expected[np.equal(numbers, number)] = np.cumsum(
                np.array(ids)[np.equal(numbers, number)]
            )
        assert sums == expected.tolist()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("inputs", ["ids", ["n", "ids", "loss_mask"], None])
@pytest.mark.parametrize("score", [of_arrays, of_sequences, of_lists])
def test_a_model_of_any_style_sees_each_segment_alone(score, inputs, framework):
    teacher = teacher_of(score, inputs, batch_size=5, framework=framework)
    packed = documents(longest=20).shuffle().pack("ids", WIDTH, pad=-1)
    assert packed.distill(teacher).schema["sums"] == rf.dense("int64", WIDTH)
    assert_alone(rows := read(packed.distill(teacher)))
    assert plain(teacher(packed.batch(1000).batch_at(0))["sums"]) == rows["sums"]


def everything(batch):
    ids = batch["ids"]
    return {
        "logits": rf.Ragged(np.sin(ids.values[:, None] * np.arange(5)), ids.offsets),
        "words": [[f"w{token}" for token in row] for row in ids.to_list()],
        "first": ids.pad()[0][:, :1] * [1, 2],
        "name": [f"row {n}" for n in batch["n"]],
    }


def test_the_knowledge_is_laid_out_as_if_it_had_been_packed():
    outputs = {"logits": rf.TopK(2), "words": None, "first": "int16", "name": None}
    teacher, rows = teacher_of(everything, ["ids", "n"], outputs=outputs), documents().shuffle()
    after, before = (
        read(rows.pack("ids", 8).distill(teacher)),
        read(rows.distill(teacher).pack("ids", 8)),
    )
    assert set(after.pop("logits_temperature")) == {1} and before.pop("logits_temperature")
    assert set(after.pop("logits_classes")) == {5} and before.pop("logits_classes")[0] == [5]
    assert after == before


@pytest.mark.parametrize("lengths", [[4] * 9, [4, 4, 2, 1, 3], [1] * 7])
def test_a_classifier_with_as_many_classes_as_tokens_gives_a_value_for_each_segment(lengths):
    rows = rf.from_arrays({"ids": [[n + 1] * size for n, size in enumerate(lengths)]})
    weights = np.arange(1, lengths[0] + 1)
    teacher = teacher_of(lambda b: {**of_arrays(b), "y": np.outer(b["ids"][:, 0], weights)}, "ids")
    made = read(rows.pack("ids", 4).distill(teacher))
    firsts = [
        [ids[numbers.index(n)] for n in range(1, max(numbers) + 1)]
        for ids, numbers in zip(made["ids"], made["segment_ids"], strict=True)
    ]
    assert made["y"] == [np.outer(row, weights).tolist() for row in firsts]
    assert {len(row) for row in made["sums"]} == {4}


@pytest.mark.parametrize("mark", ["segment_ids", "positions"])
def test_a_model_that_asks_for_the_marks_gets_whole_rows(mark):
    teacher = teacher_of(lambda b: {"y": b["ids"].sum(1), "marks": b[mark]}, ["ids", mark])
    rows = read(documents().pack("ids", WIDTH).distill(teacher))
    assert rows["y"] == list(map(sum, rows["ids"])) and rows["marks"] == rows[mark]


@pytest.mark.parametrize("inputs", ["ids", None])
def test_the_cache_serves_later_epochs_and_other_packings(inputs, cache):
    teacher, rows = teacher_of(of_arrays, inputs), documents(200)
    distinct = len({(n * (inputs is None), *ids) for n, ids in enumerate(read(rows)["ids"])})
    with rows.shuffle().pack("ids", WIDTH).distill(teacher, cache).batch(16).loader(0) as loader:
        first, second = ([batch["ids"].tolist() for batch in loader] for _ in range(2))
        assert first != second and loader.stats(show=False)["scored_rows"] == distinct
    wider = rows.shuffle(7).pack("ids", 21).distill(teacher, cache)
    with wider.batch(16).loader(0) as loader:
        assert list(loader) and loader.stats(show=False)["scored_rows"] == 0
    assert_alone(read(wider))


def test_the_promises_hold(cache):
    teacher = teacher_of(of_arrays, "ids", batch_size=3)
    feed = documents(longest=12).shuffle().pack("ids", WIDTH).distill(teacher, cache).batch(9)
    expected = check_promises(feed, readers=())
    feed = documents(longest=12).shuffle().pack("ids", WIDTH).distill(teacher).batch(9)
    assert epochs(feed, 2, num_workers=1) == expected


def stored(packed, folder):
    packed.write_recordio(folder, num_workers=0)
    return rf.read_recordio(folder).shuffle()


def in_parquet(packed, folder):
    packed.write_parquet(folder / "a.parquet", num_workers=0)
    return rf.read_parquet(folder / "a.parquet", columns=["ids", "segment_ids"])


def shifted(row):
    return {name: row[name][1:] for name in ("ids", "segment_ids")}


AFTER_PACK = {
    "mix": lambda packed, _: rf.mix([packed, documents(9, 1).pack("ids", WIDTH)], [1, 1], 40),
    "select": lambda packed, _: packed.select(["ids", "segment_ids"]),
    "map": lambda packed, _: packed.map(shifted),
    "map_batches": lambda packed, _: packed.map_batches(dict, 3).filter(lambda r: r["ids"][0] % 3),
    "shards": stored,
    "parquet": in_parquet,
    "lists": lambda packed, _: rf.from_arrays(read(packed)),
}


@pytest.mark.parametrize("way", AFTER_PACK)
def test_rows_stay_packed_rows_wherever_they_go(way, tmp_path):
    feed = AFTER_PACK[way](documents().pack("ids", WIDTH), tmp_path)
    assert_alone(read(feed.distill(teacher_of(of_sequences, "ids"))))


def test_rows_that_hold_only_padding(cache):
    columns = {"ids": np.full((40, 2), 3), "segment_ids": np.int32([[1, 2]] * 32 + [[0, 0]] * 8)}
    rows = rf.from_arrays(columns).distill(teacher_of(of_arrays, "ids", batch_size=1), cache)
    assert read(rows)["sums"] == [[3, 3]] * 32 + [[0, 0]] * 8


def test_berts_token_types_mark_no_segments():
    rows = rf.from_arrays(
        {"ids": np.ones((2, 4), int), "segment_ids": np.int32([[0, 0, 1, 1]] * 2)}
    )
    assert read(rows.distill(teacher_of(of_arrays, "ids")))["sums"] == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda packed: packed.select("ids"), "keep it through each select and map"),
        (lambda packed: rf.mix([packed.select("ids")], [1], 9), "keep it through"),
        (lambda packed: packed.map(lambda r: {**r, "ids": r["ids"][1:]}), "in the same way as"),
    ],
)
def test_rows_that_have_lost_their_boundaries_are_refused(step, message):
    with pytest.raises(rf.SchemaError, match=f"teacher T .* alone, .*{message}"):
        read(step(documents().pack("ids", WIDTH)).distill(teacher_of(of_arrays, "ids")))


def test_a_model_of_one_width_is_told_how_to_get_whole_rows():
    layer = torch.nn.Linear(WIDTH, 2)
    teacher = teacher_of(lambda b: {"y": layer(b["ids"].float())}, "ids", framework="torch")
    with pytest.raises(RuntimeError, match='To get whole packed rows, name "segment_ids"'):
        read(documents().pack("ids", WIDTH).distill(teacher))


@pytest.mark.parametrize("form", [None, rf.sequence("int64")])
def test_a_server_gets_segments_with_no_padding(form):
    server = Server("127.0.0.1", 0, lambda slots: [slots[0].cumsum(1) * slots[0].all()], 2**20)
    try:
        teacher = rf.Teacher.remote(server.address, "ids", {"sums": form}, version=1)
        assert_alone(read(documents().pack("ids", WIDTH).distill(teacher)))
    finally:
        server.close()


def in_json(packed, folder, name="a.jsonl", opener=open):
    rows = read(packed)
    with opener(folder / name, "wt") as file:
        for values in zip(*rows.values(), strict=True):
            print(json.dumps(dict(zip(rows, values, strict=True))), file=file)
    return lambda **options: rf.read_jsonl(folder / name, **options)


def reader_of(packed, folder, form):
    """Store the rows, and return the function that reads them."""
    if form == "shards":
        packed.write_recordio(folder, num_workers=0)
        return lambda **options: rf.read_recordio(folder, **options)
    if form == "parquet":
        packed.write_parquet(folder / "a.parquet", num_workers=0)
        return lambda **options: rf.read_parquet(folder / "a.parquet", **options)
    return in_json(packed, folder, form, gzip.open if form.endswith("gz") else open)


def recast(kind):
    def cast(row):
        numbers = row["segment_ids"]
        return {"ids": row["ids"], "segment_ids": numbers.astype(kind) if kind else list(numbers)}

    return documents().pack("ids", WIDTH).map(cast)


def sums_of(feed, **options):
    return read(feed.distill(teacher_of(of_arrays, "ids"), **options))["sums"]


def with_numbers(numbers, **more):
    return rf.from_arrays({"ids": np.ones_like(numbers), "segment_ids": np.int32(numbers), **more})


@pytest.mark.parametrize("form", ["shards", "parquet"])
@pytest.mark.parametrize("kind", ["int64", "int16", "uint8", "float32", None])
def test_stored_rows_are_packed_in_any_type(kind, form, tmp_path):
    feed, teacher = reader_of(recast(kind), tmp_path, form)(), teacher_of(of_arrays, "ids")
    assert_alone(rows := read(feed.distill(teacher)))
    assert plain(teacher(feed.batch(1000).batch_at(0))["sums"]) == rows["sums"]


@pytest.mark.parametrize("form", ["shards", "parquet", "a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("kept", [["segment_ids"], ["positions"], ["segment_ids", "positions"]])
def test_stored_rows_that_are_read_without_their_boundaries_are_refused(kept, form, tmp_path):
    reader = reader_of(documents().pack("ids", WIDTH).select(["ids", *kept]), tmp_path, form)
    feeds = [reader().select("ids"), reader(columns=["ids"]), reader(columns="ids").select("ids")]
    feeds += [reader().map(lambda row: {"ids": row["ids"]}), rf.mix([feeds[1]], [1], 9)]
    feeds += [reader(columns=["ids", "positions"])] if "positions" in kept else []
    for feed in feeds:
        with pytest.raises(rf.SchemaError, match=r"keep it through .* in columns=.* packed=False"):
            sums_of(feed)


@pytest.mark.parametrize("form", ["shards", "parquet"])
def test_packed_files_are_noticed_after_others(form, tmp_path):
    packed, paths = documents().pack("ids", WIDTH), [tmp_path / "a", tmp_path / "b"]
    for feed, path in zip([packed.select("ids"), packed], paths, strict=True):
        (feed.write_recordio if form == "shards" else feed.write_parquet)(path, num_workers=0)
    reader = rf.read_recordio if form == "shards" else rf.read_parquet
    with pytest.raises(rf.SchemaError, match="keep it through"):
        sums_of(reader(paths, columns=["ids"]))


def test_a_selection_of_arrays_remembers_its_packing_and_carries_no_other_column():
    feed = with_numbers([[1, 1, 2, 0]] * 1000, image=np.zeros((1000, 4096), "uint8")).select("ids")
    with pytest.raises(rf.SchemaError, match="keep it through"):
        sums_of(feed)
    assert sums_of(feed, packed=False) == [[1, 2, 3, 4]] * 1000
    assert len(pickle.dumps(feed._recipe)) < 100_000


LABELS = {
    "speakers": [[1, 1, 2, 2, 1, 1], [1, 1, 1, 2, 2, 0], [2, 2, 1, 1, 0, 0]],
    "bert": [[0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1], [0] * 6],
    "xlnet": [[4, 0, 0, 1, 1, 2], [0, 0, 1, 1, 1, 2]],
}


@pytest.mark.parametrize("more", [[], ["positions", "loss_mask"]])
@pytest.mark.parametrize("kind", LABELS)
def test_labels_that_are_named_segment_ids_leave_rows_whole(kind, more, tmp_path):
    numbers = LABELS[kind] * 30
    rows = with_numbers(numbers, **dict.fromkeys(more, np.tile(np.arange(6), (len(numbers), 1))))
    reader = reader_of(rows, tmp_path, "shards")
    for feed in (rows, rows.select("ids"), reader(), reader(columns=["ids"])):
        assert sums_of(feed) == [[1, 2, 3, 4, 5, 6]] * len(numbers)


def test_coordinates_that_are_named_positions_leave_rows_whole():
    positions = np.array([[4, 2, 7]] * 40 + [[5, 0, 1]])
    feed = rf.from_arrays({"ids": np.ones((41, 3), int), "positions": positions})
    assert sums_of(feed) == [[1, 2, 3]] * 41


@pytest.mark.parametrize(
    ("numbers", "more", "alone"),
    [
        ([0, 1, 1, 2], {}, [0, 1, 2, 1]),
        ([0, 2, 1, 1], {}, [0, 1, 1, 2]),
        ([0, 0, 1, 1], {"positions": [[0, 0, 0, 1]]}, [0, 0, 1, 2]),
        ([1, 1, 2, 2], {"positions": [[0, 1, 2, 3]]}, [1, 2, 1, 2]),
        ([1, 2, 1, 1], {"positions": [[0, 0, 0, 1]]}, [1, 1, 1, 2]),
    ],
)
def test_unclear_rows_are_refused_until_the_user_says_which_they_are(numbers, more, alone):
    feed, teacher = with_numbers([numbers], **more), teacher_of(of_arrays, "ids")
    batch = feed.batch(1).batch_at(0)
    for attempt in (lambda: sums_of(feed), lambda: teacher(batch)):
        with pytest.raises(rf.SchemaError, match=r"cannot tell .* packed=True .* packed=False"):
            attempt()
    for packed, expected in ((True, [alone]), (False, [[1, 2, 3, 4]])):
        assert sums_of(feed, packed=packed) == expected
        assert plain(teacher(batch, packed=packed)["sums"]) == expected
    with pytest.raises(TypeError, match="packed must be True, False or None"):
        feed.distill(teacher, packed="yes")


def test_stored_rows_of_several_lengths_are_refused():
    feed = rf.from_arrays({"ids": [[1, 1, 1], [1, 1]], "segment_ids": [[1, 2, 2], [1, 2]]})
    with pytest.raises(rf.SchemaError, match="pad it and 'ids' to one length"):
        sums_of(feed)


@pytest.mark.parametrize("readers", [0, 1])
@pytest.mark.parametrize(
    ("first", "later", "were"),
    [([1, 1, 2, 2], [1, 2, 1, 1], "were packed"), ([0, 0, 1, 1], [1, 1, 2, 0], "were not packed")],
)
def test_a_later_row_that_contradicts_the_first_is_an_error(first, later, were, readers):
    feed = with_numbers([first] * 300 + [later]).distill(teacher_of(of_arrays, "ids"))
    with pytest.raises(rf.SchemaError, match=f"{were}, but row 300 has 'segment_ids'"):
        epochs(feed.batch(64), num_workers=readers)


def test_a_mix_of_packed_rows_and_labels_is_an_error():
    packed = rf.from_arrays({"ids": [[1, 1]] * 80}).pack("ids", 4).select(["ids", "segment_ids"])
    for feeds in (
        [packed, with_numbers([[0, 0, 1, 1]] * 40)],
        [with_numbers([[0, 0, 1, 1]]), packed],
    ):
        with pytest.raises(rf.SchemaError, match="packed=False"):
            sums_of(rf.mix(feeds, [1, 1], 40))

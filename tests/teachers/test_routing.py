"""With `route=`, each row is scored by the teacher that a field names, and by no other."""

import json
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.promises import check_promises, epochs, read
from tests.teachers.echo import teacher_of

SIGNS = {"plus": 1, "minus": -1, "late": 100, "never": 0}


def signed(sign, seen, batch):
    seen += batch["n"].tolist()
    return {"y": batch["n"] * sign, "call": np.full(batch.num_rows, batch["n"].sum())}


def teachers_that_sign(**options):
    seen = {name: [] for name in SIGNS}
    return seen, {
        name: teacher_of(partial(signed, sign, seen[name]), version=name, name=name, **options)
        for name, sign in SIGNS.items()
    }


def name_of(n):
    """The first 32 rows, from which the types are inferred, do not name "late"."""
    return "late" if n > 50 and n % 4 == 0 else "plus" if n % 3 else "minus"


def named_rows(count):
    return rf.from_arrays({"n": np.arange(count), "by": list(map(name_of, range(count)))})


def rows_in(records):
    return [row for *_, rows in records for row in rows]


def test_the_promises_hold_and_each_teacher_sees_only_its_rows(cache):
    seen, teachers = teachers_that_sign()
    routed = named_rows(70).shuffle().distill(teachers, cache, route="by")
    with routed.batch(16).loader(0) as loader:
        list(loader)
        stats = loader.stats(show=False)
    assert (stats["scored_rows"], stats["cached_rows"]) == (70, 32)
    rows = rows_in(check_promises(routed.batch(16), readers=(), rows=70))
    assert all(row["y"] == row["n"] * SIGNS[row["by"]] for row in rows)
    for name in SIGNS:
        assert sorted(seen[name]) == [n for n in range(70) if name_of(n) == name]


def test_calls_are_the_same_on_readers_and_after_a_resume():
    teachers = teachers_that_sign(batch_size=2)[1]
    del teachers["never"]
    teachers["minus"] = teachers["plus"]
    feed = named_rows(300).shuffle().distill(teachers, route="by").batch(90)
    expected = epochs(feed, 2)
    with feed.loader(0) as first, feed.loader(1) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        calls = [batch["call"].tolist() for _ in range(2) for batch in second]
    assert calls == [[row["call"] for row in rows] for *_, rows in expected[1:]]


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        (None, np.array([1, 0, 1], np.uint8)),
        ((7, np.int64(-3)), [-3, 7, -3]),
        ((False, True), [True, False, True]),
        ((b"a", b"b"), [b"b", b"a", b"b"]),
    ],
)
def test_a_value_is_a_key_or_an_index(keys, values):
    plus, minus, *_ = teachers_that_sign()[1].values()
    teachers = dict(zip(keys, (plus, minus), strict=True)) if keys else [plus, minus]
    rows = rf.from_arrays({"n": [1, 2, 3], "by": values})
    assert read(rows.distill(teachers, route="by"))["y"] == [-1, 2, -3]


def test_teachers_may_have_other_inputs_that_are_null_in_the_rows_of_others():
    numbers, words = [*range(40), None, None], [*[None] * 40, "a", "abc"]
    rows = rf.from_arrays(pa.table({"n": numbers, "word": words, "by": [0] * 40 + [1, 1]}))
    teachers = [
        teacher_of(lambda batch: {"y": batch["n"], "z": batch["n"] / 2}),
        teacher_of(lambda b: {"z": [0.0] * b.num_rows, "y": list(map(len, b["word"]))}, "word"),
    ]
    assert read(rows.distill(teachers, route="by").select("y"))["y"] == [*range(40), 1, 3]


def test_bad_arguments_and_values_are_named():
    teachers = teachers_that_sign()[1]

    def scored(values):
        rows = rf.from_arrays(pa.table({"n": range(len(values)), "by": values}))
        return read(rows.distill(teachers, route="by"))

    choices = r"which names no teacher; the choices are \['plus', 'minus', 'late', 'never'\]"
    with pytest.raises(rf.SchemaError, match=rf"route='by' has 'Plus' in row 40\b.*{choices}"):
        scored(["plus"] * 40 + ["Plus"])
    with pytest.raises(rf.SchemaError, match=rf"has a null in row 1\b.*{choices}"):
        scored(["plus", None])
    with pytest.raises(rf.SchemaError, match=rf"has 0 in row 0\b.*{choices}"):
        scored([0])
    with pytest.raises(rf.SchemaError, match="list of values in each row"):
        scored([["plus"]])
    with pytest.raises(rf.SchemaError, match="needs a text or a number for each row"):
        read(rf.from_arrays({"n": [1], "by": np.ones((1, 2))}).distill(teachers, route="by"))
    with pytest.raises(rf.SchemaError, match="route= names 'bye', but the fields"):
        named_rows(3).distill(teachers, route="bye")
    with pytest.raises(rf.ArgumentError, match="route must be the name of a field"):
        named_rows(3).distill(teachers, route=len)
    with pytest.raises(rf.ArgumentError, match="keys must be text, bytes or numbers, not None"):
        named_rows(3).distill({None: teachers["plus"]}, route="by")
    with pytest.raises(rf.ArgumentError, match="nothing for merge= to combine"):
        named_rows(3).distill(teachers, merge={"y": "mean"}, route="by")


@pytest.mark.parametrize("first_row", [1, 40])
def test_teachers_whose_knowledge_differs_are_both_named(first_row):
    rows = rf.from_arrays({"n": np.arange(600), "by": np.arange(600) >= first_row})

    def routed(score, **options):
        one = teacher_of(lambda batch: {"y": batch["n"]}, name="A", **options)
        return rows.distill([one, teacher_of(score, name="B", **options)], route="by")

    with pytest.raises(rf.SchemaError, match=r"'y' is .*int64.* teacher A.*float64.* teacher B"):
        read(routed(lambda batch: {"y": batch["n"] * 1.0}))
    with pytest.raises(rf.SchemaError, match=r"teacher A.* \['y'\], but teacher B.* \['z'\]"):
        read(routed(lambda batch: {"z": batch["n"]}))
    alike = routed(lambda batch: {"y": batch["n"] * 1.0}, outputs={"y": "int32"})
    assert read(alike)["y"] == list(range(600))


@pytest.mark.parametrize("other", [rf.TopK(3), rf.TopK(2, dtype="float16"), rf.Sampled(2), None])
def test_forms_that_differ_are_refused_before_any_row_is_read(other):
    teachers = [
        teacher_of(None, name=name, outputs={"y": form})
        for name, form in (("A", rf.TopK(2)), ("B", other))
    ]
    with pytest.raises(rf.SchemaError, match=r"teacher A.*teacher B.*the same fields and types"):
        named_rows(3).distill(teachers, route="n")


def test_saved_state_knows_the_route():
    plus, minus, *_ = teachers_that_sign()[1].values()
    rows = rf.from_arrays({"n": [0, 1], "m": [1, 0]})
    with rows.distill([plus, minus], route="n").batch(1).loader(0) as loader:
        next(iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
    others = ([plus, minus], "m"), ([minus, plus], "n"), ({1: plus, 0: minus}, "n")
    for teachers, field in others:
        with pytest.raises(rf.StateError, match="distill"):
            rows.distill(teachers, route=field).batch(1).loader(0).load_state_dict(state)
    with rows.distill({0: plus, 1: minus}, route="n").batch(1).loader(0) as loader:
        loader.load_state_dict(state)
        assert [batch["y"].tolist() for batch in loader] == [[-1]]


def language_model(classes, temperature, dtype="float16"):
    """A token's logits depend on the tokens before it, so a wrong segment would show."""
    table = np.random.default_rng(classes).normal(size=(7, classes)).astype(np.float32)

    def score(batch):
        ids = batch["ids"]
        return {"logits": [table[np.cumsum(row) % 7] for row in ids]}

    forms = {
        "top": rf.TopK(3, temperature, dtype=dtype),
        "drawn": rf.Sampled(4, temperature),
        "next": rf.NextToken(),
    }
    return teacher_of(score, "ids", version=classes, outputs={"logits": forms})


TEMPERATURES, CLASSES = (1.0, 2.0), (9, 2**16 + 1)
PER_TOKEN = "top_ids", "top_logprobs", "top_tail", "drawn_ids", "drawn_counts", "next_logprob"


@pytest.mark.parametrize("way", ["unpacked", "by segment", "by packed row", "packed after", "mix"])
def test_reduced_forms_are_those_of_each_sequences_own_teacher(way, cache):
    teachers, rng = list(map(language_model, CLASSES, TEMPERATURES)), np.random.default_rng(0)
    texts = [rng.integers(1, 9, rng.integers(1, 5)).tolist() for _ in range(130)]
    chosen = [int(n > 115 and n % 2) for n in range(130)]
    rows, routed = rf.from_arrays({"ids": texts, "by": chosen}), {"cache": cache, "route": "by"}
    if way == "unpacked":
        feed = rows.distill(teachers, **routed)
    elif way == "by segment":
        feed = rows.pack("ids", 8).distill(teachers, **routed)
    elif way == "packed after":
        feed = rows.distill(teachers, **routed).pack("ids", 8)
    else:
        plain = rows.select("ids").take(30)
        plain = plain if way == "mix" else plain.pack("ids", 8)
        parts = [plain.map(lambda row, by=by: {**row, "by": by}) for by in (0, 1)]
        feed = rf.mix(parts, [3, 1], rows=24).distill(teachers, **routed)
    assert "int32" in repr(feed.schema["top_ids"]) and "int32" in repr(feed.schema["drawn_ids"])
    used, columns = set(), read(feed)
    for values in zip(*columns.values(), strict=True):
        row = dict(zip(columns, map(np.array, values), strict=True))
        numbers = row.get("segment_ids", np.ones_like(row["ids"]))
        for segment in range(numbers.max()):
            by, temperature, classes = (
                row[name][segment] if row[name].ndim else row[name]
                for name in ("by", "top_temperature", "drawn_classes")
            )
            assert (temperature, classes) == (TEMPERATURES[by], CLASSES[by])
            used.add(int(by))
            alone = teachers[by]({"ids": [row["ids"][numbers == segment + 1].tolist()]})
            for name in PER_TOKEN:
                assert np.allclose(row[name][numbers == segment + 1], alone[name][0]), name
    assert used == {0, 1}


def test_the_loss_takes_each_segments_own_temperature():
    import torch  # At the top, each reader and replica of the other tests would import it too.

    teachers = [language_model(9, temperature, "float32") for temperature in TEMPERATURES]
    rows = rf.from_arrays({"ids": [[1, 2], [3, 4, 5]], "by": [0, 1]})
    student = torch.nn.Embedding(9, 9)

    def loss_of(feed):
        (batch,) = feed.batch(2).loader(0, framework="torch")
        ids = batch["ids"] if "segment_ids" in batch else batch["ids"].pad()[0]
        return rf.losses.topk_kl_loss(student(ids), batch, "top", reduction="sum").item()

    apart = sum(loss_of(rows.subset([by]).distill(teachers[by])) for by in (0, 1))
    for feed in (rows, rows.pack("ids", 8)):
        assert loss_of(feed.distill(teachers, route="by")) == pytest.approx(apart)


def test_packed_rows_need_a_value_for_each_segment_and_teachers_of_segments():
    packed = rf.from_arrays({"ids": [[1, 2], [3]], "by": [0, 1]}).pack("ids", 4)
    teacher = teacher_of(lambda batch: {"y": batch["ids"]}, "ids", name="A")
    whole = teacher_of(lambda batch: {"y": batch["ids"]}, ["ids", "segment_ids"], name="B")
    shortened = packed.map(lambda row: {**row, "by": [0]})
    with pytest.raises(rf.SchemaError, match="has 1 values for the 2 segments of"):
        read(shortened.distill([teacher], route="by"))
    with pytest.raises(rf.SchemaError, match=r"teacher B.* whole packed rows, but teacher A"):
        read(packed.distill([teacher, whole], route="by"))


def test_without_a_route_only_the_log_probabilities_of_next_tokens_can_be_merged():
    rows = rf.from_arrays({"ids": [[1, 2, 3], [4]]})

    def teachers(form):
        def score(scale, batch):
            return {"x": [np.outer(row, np.arange(5) * scale) for row in batch["ids"]]}

        return [teacher_of(partial(score, n), "ids", outputs={"x": form}) for n in (0.1, 0.3)]

    scorers = teachers(rf.NextToken())
    total = sum(teacher({"ids": [[1, 2, 3]]})["x_logprob"][0] for teacher in scorers)
    for rule, count in (("sum", 1), ("mean", 2)):
        first, second = read(rows.distill(scorers, merge={"x_logprob": rule}))["x_logprob"]
        assert first == pytest.approx(total / count) and first[0] < 0 and second == [0]
    for form, field in ((rf.TopK(2), "x_logprobs"), (rf.Sampled(2), "x_counts")):
        for merge in (None, {field: "sum"}, {"x_ids": "mean", field: "sum"}):
            with pytest.raises(rf.SchemaError, match="cannot be merged"):
                rows.distill(teachers(form), merge=merge)

"""`Sampled`, `NextToken` and compact `TopK`, alone and together, and through caches and shards."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.files import flip
from tests.promises import check_promises, read
from tests.teachers.echo import teacher_of

FORMAT_V2 = Path(__file__).parent / "format_v2"
TABLE = (np.arange(1600, dtype="float32") * 37 % 101 / 16).reshape(40, 40)
LOGPROBS = torch.tensor(TABLE).log_softmax(-1).numpy()
ALL = {"y": {"top": rf.TopK(3, dtype="float16"), "y": [rf.Sampled(6, 2.0), rf.NextToken()]}}


def bigrams(batch):
    ids = batch["ids"]
    is_ragged = isinstance(ids, rf.Ragged)
    return {"y": rf.Ragged(TABLE[ids.values], ids.offsets) if is_ragged else TABLE[ids]}


def documents(rows=30):
    rng = np.random.default_rng(1)
    return rf.from_arrays({"ids": [rng.integers(40, size=n) for n in rng.integers(1, 9, rows)]})


def next_logprobs(ids):
    return [*LOGPROBS[ids[:-1], ids[1:]], 0] if len(ids) else []


def formed(logits, form, rows=None, **options):
    teacher = teacher_of(lambda b: {"y": logits}, outputs={"y": form}, batch_size=10**6, **options)
    return teacher({"n": np.arange(len(logits)) if rows is None else rows})


def tallied(made, classes):
    ids, counts = made["y_ids"], made["y_counts"]
    return np.bincount(ids.reshape(-1), counts.reshape(-1), classes)


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
@pytest.mark.parametrize(("classes", "n", "temperature"), [(1, 3, 1), (9, 300, 2), (130, 50, 0.7)])
def test_draws_follow_the_distribution(classes, n, temperature, wrap, monkeypatch):
    monkeypatch.setattr("raydata_feed.teachers.logits._LOGITS_AT_ONCE", 30_000)
    logits = np.random.default_rng(classes).normal(size=classes).astype("float32")
    logits[1::4] = -np.inf
    made = formed(wrap(np.tile(logits, (200, 5, 1))), rf.Sampled(n, temperature))
    ids, counts = made["y_ids"], made["y_counts"]
    assert ids.shape == counts.shape == (200, 5, n) and (counts.sum(-1) == n).all()
    assert (ids.dtype, counts.dtype) == ("uint16", "uint8" if n < 256 else "uint16")
    assert (np.diff(ids.astype(int)) > 0)[counts[..., 1:] > 0].all() and not ids[counts == 0].any()
    expected = torch.tensor(logits / temperature).softmax(0).numpy() * 1000 * n
    assert (np.abs(tallied(made, classes) - expected) <= 4.5 * np.sqrt(expected)).all()
    # Draws that were shared by rows, positions or one another would have another spread.
    likeliest = (counts * (ids == logits.argmax())).sum(-1)
    share = expected.max() / 1000 / n
    for axis in (0, 1):
        spread = likeliest.var(axis, ddof=1).mean()
        assert spread == pytest.approx(n * share * (1 - share), rel=0.2, abs=1e-6)


def test_unlikely_classes_of_a_large_vocabulary_are_drawn():
    logits = np.zeros((8, 150_000), "float32")
    logits[:, 0] = np.log(150_000 * 999)
    made = formed(logits, rf.Sampled(20_000))
    others = np.flatnonzero(tallied(made, 150_000))[1:]
    assert made["y_ids"].dtype == "int32" and 110 < len(others) < 210
    assert 60_000 < others.mean() < 90_000


def test_draws_follow_the_seed_and_the_content_alone():
    logits, form = np.tile(TABLE[0], (4, 1)), rf.Sampled(20)
    drawn = lambda made: np.hstack([made["y_ids"], made["y_counts"]]).tolist()  # noqa: E731
    first = drawn(formed(logits, form, [5, 6, 7, 5]))
    assert first[0] == first[3] != first[1]
    assert drawn(formed(torch.tensor(logits[:2]), form, [7, 6])) == [first[2], first[1]]
    assert drawn(formed(logits, rf.Sampled(20, seed=1), [5, 6, 7, 5]))[0] != first[0]


def test_the_last_digits_of_the_logits_change_few_draws():
    """They follow the other rows of a call. One cumulative sum would be far more sensitive."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(40, 50_000)).astype("float32")
    noisy = logits + np.linspace(0, 1e-4, 50_000, dtype="float32")
    one, other = (tallied(formed(each, rf.Sampled(50)), 50_000) for each in (logits, noisy))
    assert np.abs(one - other).sum() / 2 <= 10


@pytest.mark.parametrize(("classes", "ids"), [(65_536, "uint16"), (65_537, "int32")])
def test_compact_top_k_keeps_the_ids_and_rounds_only_the_logprobs(classes, ids):
    logits = torch.randn(2, classes, generator=torch.manual_seed(0))
    logits[:, -1] = 9
    wide, compact = (formed(logits, rf.TopK(5, dtype=each)) for each in ("float32", torch.float16))
    assert [c.dtype for c in compact.values()] == [ids, "float16", "float32"]
    assert np.array_equal(compact["y_ids"], wide["y_ids"]) and compact["y_ids"][0, 0] == classes - 1
    assert np.array_equal(compact["y_logprobs"], wide["y_logprobs"].astype("float16"))
    assert np.array_equal(compact["y_tail"], wide["y_tail"])
    assert compact.details["y_classes"].tolist() == [classes] * 2


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
def test_next_token_stops_at_each_end_of_a_row_a_segment_and_its_tokens(wrap):
    def score(batch):
        made = bigrams(batch)["y"]
        is_ragged = isinstance(made, rf.Ragged)
        return {"y": rf.Ragged(wrap(made.values), made.offsets) if is_ragged else wrap(made)}

    def scored(batch, **form):
        made = teacher_of(score, list(batch), outputs={"y": rf.NextToken(**form)})(batch)
        return getattr(made["y_logprob"], "values", made["y_logprob"]).reshape(-1)

    one, other = [3, 1, 4], [5, 9]
    both = pytest.approx(next_logprobs(one) + next_logprobs(other), abs=1e-6)
    assert scored({"ids": [one, [], other]}) == both
    ids = np.array([[0, *one, *other, 0]])
    assert scored({"ids": ids, "segment_ids": np.array([[0, 1, 1, 1, 2, 2, 0]])})[1:-1] == both
    assert scored({"ids": ids[:, 1:-1], "positions": np.array([[0, 1, 2, 0, 1]])}) == both
    padded = {"ids": np.array([[0, *one, 0]]), "attention_mask": np.array([[0, 1, 1, 1, 0]])}
    assert scored(padded) == pytest.approx([0, *next_logprobs(one), 0], abs=1e-6)
    two = {"labels": [one[::-1], other], "ids": [one, other]}
    assert scored(two, tokens="ids") == both
    with pytest.raises(rf.SchemaError, match=r"\['labels', 'ids'\] all are.*tokens="):
        scored(two)


def test_next_token_takes_the_tokens_that_a_model_has_made_of_text():
    def score(batch):
        ids = [np.frombuffer(text.encode(), np.uint8) % 40 for text in batch["text"]]
        return {"y": [TABLE[row] for row in ids], "token_ids": ids}

    made = teacher_of(score, "text", outputs={"y": rf.NextToken()})({"text": ["abc", "de"]})
    assert made["y_logprob"][0] == pytest.approx(next_logprobs([17, 18, 19]), abs=1e-6)


@pytest.mark.parametrize("wrap", [np.array, list])
def test_a_models_own_tokens_yield_to_a_named_input_and_to_the_mask(wrap):
    batch = {"ids": np.array([[3, 1, 4, 0]]), "attention_mask": np.array([[1, 1, 1, 0]])}
    made = {"y": wrap(TABLE[batch["ids"] + 1]), "token_ids": wrap(batch["ids"] + 1)}
    for tokens, following in ((None, [2, 5]), ("ids", [1, 4])):
        teacher = teacher_of(
            lambda _: made, list(batch), outputs={"y": rf.NextToken(tokens=tokens)}
        )
        wanted = [*LOGPROBS[[4, 2], following], 0, 0]
        assert teacher(batch)["y_logprob"][0] == pytest.approx(wanted, abs=1e-6)


def test_logits_of_no_class_are_refused():
    with pytest.raises(rf.SchemaError, match="needs numbers with an axis of classes"):
        formed(np.zeros((2, 0)), rf.Sampled(1))


@pytest.mark.parametrize("form", [rf.TopK(1), rf.Sampled(1), rf.NextToken()])
def test_logits_with_no_distribution_name_the_teacher_and_the_row(form, cache):
    def score(batch):
        made = bigrams(batch)
        made["y"].values[batch["ids"].values == 7, 3] = np.nan
        return made

    rows = rf.from_arrays({"ids": [[1], [2, 3, 4], [1, 7]]})
    with pytest.raises(rf.SchemaError, match=r"'y' of teacher T .* has NaN.* in row 2"):
        read(rows.distill(teacher_of(score, "ids", outputs={"y": form}), cache))
    assert not list(cache.glob("*/*.segment"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.Sampled(0), "n must be"),
        (lambda: rf.Sampled(2**16), "n must be"),
        (lambda: rf.Sampled(5, 0), "temperature must be above 0"),
        (lambda: rf.Sampled(5, seed=0.5), "seed must be"),
        (lambda: rf.TopK(5, dtype="bfloat16"), "dtype must be"),
        (lambda: formed(TABLE, [rf.TopK(2), rf.Sampled(2)]), "'y_ids' twice.* names of their own"),
        (lambda: formed(TABLE, rf.NextToken), "form of output 'y' must be"),
        (lambda: formed(TABLE, []), "form of output 'y' must be"),
        (lambda: formed(TABLE, {}), "form of output 'y' must be"),
        (lambda: formed(TABLE, rf.NextToken()), "a token id for each set of logits.* none is"),
        (lambda: formed(TABLE[None, :2], rf.NextToken(), [[1, 40]]), "row 0 has the token 40"),
    ],
)
def test_bad_forms(make, message):
    with pytest.raises((rf.ArgumentError, rf.SchemaError), match=message):
        make()


def test_several_forms_equal_each_alone_and_call_the_model_once():
    calls = []
    forms = {"top": rf.TopK(3), "y": [rf.Sampled(6), rf.NextToken(), "float16"], "all": None}
    teacher = teacher_of(lambda b: calls.append(1) or bigrams(b), "ids", outputs={"y": forms})
    rows = {"ids": [[3, 1, 4], [], [5, 9]]}
    together, alone = teacher(rows), {}
    for name, form in [("top", forms["top"]), *(("y", f) for f in forms["y"]), ("all", None)]:
        alone |= teacher_of(bigrams, "ids", outputs={"y": {name: form}})(rows)
    assert len(calls) == 1 and list(together) == list(alone)
    assert all(together[name].to_list() == alone[name].to_list() for name in alone)


def test_two_outputs_may_swap_their_names():
    outputs = {"a": {"b": None}, "b": {"a": None}}
    teacher = teacher_of(lambda b: {"a": b["n"], "b": -b["n"]}, outputs=outputs, batch_size=1)
    assert teacher({"n": np.arange(3)})["a"].tolist() == [0, -1, -2]


def test_the_forms_are_kept_through_the_cache_pack_and_shards(cache, tmp_path):
    teacher, rows = teacher_of(bigrams, "ids", outputs=ALL, batch_size=4), documents().shuffle()
    expected = read(rows.distill(teacher))
    for ids, logprobs in zip(expected["ids"], expected["y_logprob"], strict=True):
        assert logprobs == pytest.approx(next_logprobs(ids), abs=1e-6)
    assert set(expected["y_classes"]) == {40} and set(expected["y_temperature"]) == {2}
    assert read(rows.distill(teacher, cache)) == expected
    with rows.distill(teacher, cache).batch(7).loader(0) as loader:
        assert {batch.teachers["top"] for batch in loader} == {"teacher T (version 'v1')"}
        assert loader.stats()["scored_rows"] == 0
    names = ["top_ids", "top_logprobs", "top_tail", "y_ids", "y_counts", "y_logprob"]
    packed = rows.distill(teacher).pack("ids", 16)
    before, after = read(packed), read(rows.pack("ids", 16).distill(teacher, cache))
    assert all(before[name] == after[name] for name in names)
    rows.distill(teacher, cache).write_recordio(tmp_path / "shards", num_workers=0)
    assert read(rf.read_recordio(tmp_path / "shards")) == expected
    check_promises(packed.batch(4), readers=())


def test_a_damaged_compressed_entry_is_computed_again(cache):
    feed = documents().distill(teacher_of(bigrams, "ids", outputs=ALL), cache)
    expected = read(feed)
    flip(min(cache.glob("*/*.segment")), 20)
    with pytest.warns(rf.FeedWarning, match="damaged"):
        assert read(documents().distill(teacher_of(bigrams, "ids", outputs=ALL), cache)) == expected


def sample_feed(cache):
    rows = rf.from_arrays({"ids": [[3, 1, 4], [], [5, 9]]})
    teacher = teacher_of(bigrams, "ids", 2, outputs=ALL, same_as="<lambda>@b26dcf7c9efadd13")
    return rows.distill(teacher, cache)


def test_the_stored_sample_of_version_2_opens_and_its_draws_are_made_again(cache):
    shutil.copytree(FORMAT_V2, cache)
    expected = json.loads((cache / "expected.json").read_text())
    with sample_feed(cache).batch(3).loader(0) as loader:
        assert len(list(loader)) == 1 and loader.stats()["scored_rows"] == 0
    assert read(sample_feed(cache)) == expected
    fresh = read(sample_feed(None))
    assert (fresh["y_ids"], fresh["y_counts"]) == (expected["y_ids"], expected["y_counts"])


@pytest.mark.parametrize("form", [rf.TopK(3), rf.Sampled(300, 2.0), rf.NextToken()])
def test_a_piece_is_reduced_on_its_device_with_no_wait_for_it(form):
    """A meta tensor has no values, so any copy to the host would fail."""
    piece = torch.empty(4, 70, dtype=torch.bfloat16, device="meta")
    parts = form._of_piece(piece, np.arange(4, dtype=np.uint64 if hasattr(form, "n") else int))
    tensors = [part for part in parts if torch.is_tensor(part)]
    assert tensors and all(part.is_meta and len(part) == 4 for part in tensors)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_forms_of_logits_on_a_gpu_equal_those_on_the_host():
    def on_gpu(batch):
        made = bigrams(batch)["y"]
        return {"y": rf.Ragged(torch.tensor(made.values, device="cuda"), made.offsets)}

    rows = {"ids": [[3, 1, 4], [], [5, 9]]}
    ours, theirs = (teacher_of(score, "ids", outputs=ALL)(rows) for score in (on_gpu, bigrams))
    for name, column in theirs.items():
        np.testing.assert_allclose(ours[name].values, column.values, rtol=1e-3, atol=1e-5)

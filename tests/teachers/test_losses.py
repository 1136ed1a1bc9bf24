"""The losses on a batch and an output's name, against each document's loss computed alone."""

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.losses import js_loss, kl_loss, next_token_logprobs, sampled_kl_loss, topk_kl_loss
from tests.promises import read
from tests.teachers.echo import teacher_of
from tests.teachers.test_packed import documents, stored

CLASSES, TEMPERATURE = 6, 2.5
OF_TEACHER, OF_STUDENT = torch.randn(2, 100, CLASSES, generator=torch.manual_seed(0)) * 3


def score(batch):
    logits = rf.Ragged(OF_TEACHER[batch["ids"].values], batch["ids"].offsets)
    return {"dense": logits, "small": logits, "label": OF_TEACHER[batch["n"]]}


def teacher(temperature=TEMPERATURE):
    """With one class left out, the top-k loss equals the dense one."""
    top = rf.TopK(CLASSES - 1, temperature)
    outputs = {"dense": None, "small": top, "label": top}
    return teacher_of(score, ["ids", "n"], outputs=outputs, framework="torch")


def expected(ids, temperature=TEMPERATURE):
    ours, theirs = (
        (table[ids] / temperature).log_softmax(-1) for table in (OF_STUDENT, OF_TEACHER)
    )
    return (theirs.exp() * (theirs - ours)).sum(-1) * temperature**2


def whole(feed, **options):
    return next(iter(feed.batch(1000).loader(0, **{"framework": "torch", **options})))


def assert_both(student, batch, wanted, prefix="", **options):
    dense = kl_loss(student, batch, f"{prefix}dense", temperature=TEMPERATURE, **options)
    torch.testing.assert_close(dense, wanted)
    torch.testing.assert_close(topk_kl_loss(student, batch, f"{prefix}small", **options), wanted)


TOKENS = torch.tensor([token for ids in read(documents())["ids"] for token in ids])


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_sequences_with_a_student_in_any_layout(framework, cache):
    read(documents().distill(teacher(), cache))
    batch = whole(documents().distill({"big": teacher()}, cache), framework=framework)
    ids, wanted = batch.to("cpu")["ids"] if framework == "torch" else batch["ids"], expected(TOKENS)
    for each in (batch, dict(batch), *([batch.to("cpu")] if framework == "torch" else [])):
        flat = OF_STUDENT[ids.values]
        for student in (flat, rf.Ragged(flat, ids.offsets), OF_STUDENT[ids.pad(multiple=5)[0]]):
            assert_both(student, each, wanted.mean(), "big_")
    left, mask = ids.pad(side="left")
    assert_both(OF_STUDENT[left], batch, wanted.sum(), "big_", mask=mask, reduction="sum")
    right, mask = ids.pad()
    odd = wanted[TOKENS % 2 == 1].mean()
    for mask in (right % 2, rf.Ragged(ids.values % 2, ids.offsets)):
        assert_both(OF_STUDENT[right], batch, odd, "big_", mask=mask)
    torch.testing.assert_close(
        topk_kl_loss(OF_STUDENT[batch["n"]], batch, "big_label"), expected(batch["n"]).mean()
    )


@pytest.mark.parametrize("value", [0, 1])
def test_what_the_loader_has_padded_does_not_count(value):
    names = ["ids", "dense", "small_ids", "small_logprobs", "small_tail"]
    batch = whole(documents().distill(teacher()), pad=dict.fromkeys(names, value))
    assert_both(OF_STUDENT[batch["ids"]], batch, expected(TOKENS).mean())


PACKED = {
    "before pack": lambda _: documents().distill(teacher()).pack("ids", 9),
    "after pack": lambda _: documents().pack("ids", 9).distill(teacher()),
    "with other padding": lambda _: (
        documents().distill(teacher()).pack("ids", 9, pad={"dense": 7, "small_tail": -1})
    ),
    "from shards": lambda folder: stored(documents().distill(teacher()), folder).pack("ids", 9),
    "from packed shards": lambda folder: stored(PACKED["before pack"](folder), folder),
    "with no marks": lambda folder: PACKED["before pack"](folder).map(
        lambda row: {name: row[name] for name in row if name != "segment_ids"}
    ),
}


@pytest.mark.parametrize("way", PACKED)
def test_packed_rows_count_each_token_once(way, tmp_path):
    batch = whole(PACKED[way](tmp_path))
    student = OF_STUDENT[batch["ids"]].requires_grad_()
    assert_both(student, batch, expected(TOKENS).mean())
    (gradient,) = torch.autograd.grad(topk_kl_loss(student, batch, "small"), student)
    assert torch.equal(gradient.any(-1), batch["ids"] != 0)
    following = expected(batch["ids"][batch["loss_mask"]]).mean()
    assert_both(student, batch, following, mask=batch["loss_mask"])
    labels = topk_kl_loss(OF_STUDENT[batch["n"].values], batch, "label")
    torch.testing.assert_close(labels, expected(batch["n"].values).mean())


def test_the_temperature_comes_back_from_parquet(tmp_path):
    documents().distill(teacher()).write_parquet(tmp_path / "a.parquet", num_workers=0)
    batch = whole(rf.read_parquet(tmp_path / "a.parquet"))
    assert_both(OF_STUDENT[TOKENS], batch, expected(TOKENS).mean())


@pytest.mark.parametrize("packs", [False, True])
def test_the_result_of_calling_a_teacher(packs):
    batch = whole(documents().pack("ids", 9) if packs else documents())
    student = OF_STUDENT[batch["ids"] if packs else TOKENS]
    assert_both(student, teacher()(batch).to("cpu"), expected(TOKENS).mean())


@pytest.mark.parametrize("packs", [False, True])
def test_each_row_of_a_mix_has_its_own_temperature(packs):
    mixed = rf.mix([documents().distill(teacher(t)) for t in (1.0, 4.0)], [1, 1])
    batch = whole(mixed.pack("ids", 30) if packs else mixed)
    student = OF_STUDENT[batch["ids"] if packs else batch["ids"].values]
    wanted = (expected(TOKENS, 1.0).mean() + expected(TOKENS, 4.0).mean()) / 2
    torch.testing.assert_close(topk_kl_loss(student, batch, "small"), wanted)


@pytest.mark.parametrize("way", ["sequences", "before pack", "after pack", "called"])
def test_compact_forms_from_a_teacher_and_its_name_in_errors(way):
    forms = {"top": rf.TopK(CLASSES - 1, 2.0, dtype="float16"), "drawn": rf.Sampled(5000, 2.0)}
    own = teacher_of(score, ["ids", "n"], outputs={"dense": forms}, framework="torch")
    batch = {
        "sequences": lambda: whole(documents().distill(own)),
        "before pack": lambda: whole(documents().distill(own).pack("ids", 9)),
        "after pack": lambda: whole(documents().pack("ids", 9).distill(own)),
        "called": lambda: own(whole(documents())),
    }[way]()
    student = OF_STUDENT[batch["ids"] if "pack" in way else whole(documents())["ids"].pad()[0]]
    wanted = expected(TOKENS, 2.0).mean()
    torch.testing.assert_close(sampled_kl_loss(student, batch, "drawn"), wanted, rtol=0.02, atol=0)
    wanted = js_loss(OF_STUDENT[TOKENS], OF_TEACHER[TOKENS], temperature=2.0)
    torch.testing.assert_close(js_loss(student, batch, "top"), wanted, rtol=1e-3, atol=0)
    for loss, name in ((sampled_kl_loss, "drawn"), (topk_kl_loss, "top")):
        with pytest.raises(rf.SchemaError, match=r"12 classes, but teacher .* has 6 in row \d"):
            loss(torch.cat([student, student], -1), batch, name)


def test_the_students_next_tokens_lie_where_the_teachers_do():
    table = torch.randn(100, 100)

    def bigrams(batch):
        return {"x": rf.Ragged(table[batch["ids"].values], batch["ids"].offsets)}

    own = teacher_of(bigrams, ["ids"], outputs={"x": rf.NextToken()}, framework="torch")
    batch = whole(documents().distill(own))
    found = next_token_logprobs(table[TOKENS], batch, "ids")
    torch.testing.assert_close(found, batch["x_logprob"].values)
    batch = whole(documents().distill(own).pack("ids", 9))
    found = next_token_logprobs(table[batch["ids"]], batch, "ids")
    torch.testing.assert_close(found, batch["x_logprob"])


def test_a_padding_row_counts_for_nothing():
    feed = documents(1).distill(teacher())
    real, padding = (whole(feed, rank=rank, world_size=2) for rank in range(2))
    ids = real["ids"].values
    assert_both(OF_STUDENT[ids], real, expected(ids).mean())
    for batch in (padding, {**padding, "valid": padding.valid}):
        assert_both(OF_STUDENT[ids], batch, torch.tensor(0.0))
        assert_both(OF_STUDENT[ids[None]], batch, torch.tensor(0.0))
        assert topk_kl_loss(OF_STUDENT[:1], batch, "label") == 0
    with pytest.raises(AttributeError, match="make it a field with collate="):
        kl_loss(OF_STUDENT[ids], rf.Batch(padding), "dense")


def test_padded_arrays_with_an_attention_mask_and_berts_token_types():
    ids, mask = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    batch = {"y": OF_TEACHER[ids], "attention_mask": mask, "segment_ids": (ids > 6) & (ids != 8)}
    wanted = expected(torch.arange(5, 10), 1.0).mean()
    torch.testing.assert_close(kl_loss(OF_STUDENT[ids], batch, "y"), wanted)


def test_a_separator_that_no_teacher_has_scored_does_not_count():
    batch = whole(documents().distill(teacher()).pack("ids", 9, separator=99))
    assert_both(OF_STUDENT[batch["ids"]], batch, expected(TOKENS).mean())


@pytest.mark.parametrize("is_flat", [True, False])
def test_rows_that_were_padded_or_packed_and_then_stored_as_sequences(is_flat):
    ids = rf.Ragged(torch.tensor([0, 1, 2, 3, 4, 5, 0]), [0, 3, 3, 7])
    marks = rf.Ragged(torch.tensor([0, 1, 1, 1, 1, 2, 0]), ids.offsets)
    student = OF_STUDENT[ids.values if is_flat else ids.pad()[0]]
    batch = {"ids": ids, "y": rf.Ragged(OF_TEACHER[ids.values], ids.offsets)}
    logprobs, losses = OF_STUDENT.log_softmax(-1).diagonal(1), expected(ids.values, 1.0)
    for name, counted, followed in [
        ("attention_mask", slice(1, 6), logprobs[[1, 3, 4]]),
        ("segment_ids", slice(0, 6), logprobs[[1, 3]]),  # A row that starts at 0 has token types.
    ]:
        marked = batch | {name: marks}
        torch.testing.assert_close(kl_loss(student, marked, "y"), losses[counted].mean())
        found = next_token_logprobs(student, marked, "ids")
        torch.testing.assert_close(found[found != 0], followed)
    of_other_tokens = batch | {"attention_mask": rf.Ragged(marks.values, [0, 2, 4, 7])}
    torch.testing.assert_close(kl_loss(student, of_other_tokens, "y"), losses.mean())


def test_an_error_names_a_teacher_that_names_no_outputs():
    a, b = (teacher_of(score, ["ids", "n"], framework="torch", name=name) for name in "ab")
    batch = whole(documents().distill(a).distill({"big": b}))
    for output, name in (("label", "a"), ("big_label", "b")):
        with pytest.raises(rf.SchemaError, match=f"7 classes, but teacher {name} .* 6 in row 0"):
            kl_loss(torch.zeros(batch.num_rows, 7), batch, output)


def test_tensors_of_packed_rows_need_no_mask():
    batch = whole(documents().pack("ids", 9).distill(teacher()))
    parts = (batch[f"small_{part}"] for part in ("ids", "logprobs", "tail"))
    loss = topk_kl_loss(OF_STUDENT[batch["ids"]], *parts, temperature=TEMPERATURE)
    torch.testing.assert_close(loss, expected(TOKENS).mean())


def test_rows_with_no_token():
    rows = rf.from_arrays({"ids": [[], []], "n": [0, 1]}, schema={"ids": rf.sequence("int64")})
    for student in (torch.zeros(0, CLASSES), torch.zeros(2, 3, CLASSES)):
        assert_both(student, whole(rows.distill(teacher())), torch.tensor(0.0))


def test_what_cannot_be_right_is_refused():
    batch, student = whole(documents().distill(teacher())), OF_STUDENT[TOKENS]
    padded, mask = batch["ids"].pad(side="left")
    older = {name: batch[name] for name in batch if name != "small_temperature"}
    wanted = expected(TOKENS).mean()
    for each in (batch, older):
        torch.testing.assert_close(topk_kl_loss(student, each, "small", temperature=2.5), wanted)
    reordered = rf.Ragged(student, np.cumsum([0, *batch["ids"].lengths.flip(0)]))
    for message, loss in {
        "temperature=1 is not that of the TopK, which is 2.5": lambda: topk_kl_loss(
            student, batch, "small", temperature=1
        ),
        "no field 'small_temperature'.* pass": lambda: topk_kl_loss(student, older, "small"),
        "use topk_kl_loss": lambda: kl_loss(student, batch, "small"),
        "use kl_loss": lambda: topk_kl_loss(student, batch, "dense"),
        "did you mean 'dense'": lambda: kl_loss(student, batch, "dens"),
        "comes the name of an output": lambda: kl_loss(student, batch),
        "a name only after a batch": lambda: kl_loss(student, student, 2.0),
        "has rows of more": lambda: kl_loss(OF_STUDENT[padded[:, 1:]], batch, "dense"),
        "but 'dense' is for": lambda: kl_loss(student[1:], batch, "dense"),
        "other lengths": lambda: kl_loss(reordered, batch, "dense"),
        "past the end of a row": lambda: kl_loss(
            OF_STUDENT[padded], batch, "dense", mask=mask & (padded % 2 == 1)
        ),
    }.items():
        with pytest.raises(rf.FeedError, match=message):
            loss()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_student_on_a_gpu(device):
    batch = whole(documents().distill(teacher())).to(device)
    student = OF_STUDENT.cuda()[batch["ids"].pad()[0].cuda()]
    assert_both(student, batch, expected(TOKENS).mean().cuda())

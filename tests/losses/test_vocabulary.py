"""Output layers may differ in padding classes, and in nothing else."""

import pytest
import torch

import raydata_feed as rf
from tests.losses.textbook import CASES, assert_same, batch_of, ours, textbook


def padded(logits, classes, value=-60.0):
    return torch.nn.functional.pad(logits, (0, classes - logits.shape[-1]), value=value)


def with_classes(logits):
    sizes = torch.full([len(logits)], logits.shape[-1], dtype=torch.int32)
    return {**batch_of(logits), "top_classes": sizes, "drawn_classes": sizes.clone()}


@pytest.mark.parametrize("sizes", [(50_257, 50_304), (151_936, 152_064), (262_144, 262_208)])
def test_padding_classes_change_nothing_either_way_round(sizes):
    student, teacher = (3 * torch.randn(2, 1, sizes[0])).unbind()
    student.requires_grad_()
    batch = with_classes(teacher)
    wide = {**batch, "full": padded(teacher, sizes[1])}
    wide["top_classes"] = wide["drawn_classes"] = torch.tensor([sizes[1]])
    for case in CASES if sizes[0] < 100_000 else CASES[1::5]:
        wanted = textbook(case, student, batch).mean()
        for loss in (ours(case, student, wide), ours(case, padded(student, sizes[1]), batch)):
            assert_same(loss, wanted, student, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_students_padding_classes_are_trained_away_but_never_make_a_loss_infinite(case):
    student, batch = torch.randn(3, 64).requires_grad_(), with_classes(4 * torch.randn(3, 60))
    loss = ours(case, student, batch)
    if case == ("reverse_kl_loss", "full"):
        assert_same(loss, textbook(case, student[:, :60], batch).mean(), student)
    else:
        assert loss.isfinite() and torch.autograd.grad(loss, student)[0][:, 60:].sum() > 0


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_other_differences_name_the_teacher_the_row_and_both_sizes(case):
    logits = padded(torch.randn(3, 60), 64)
    logits[1, 62] = 30
    batch = rf.Batch(with_classes(logits))
    batch.row_ids, batch.teachers = torch.tensor([70, 71, 72]), {case[1]: "teacher big"}
    for classes, each, message in [
        (32, batch, "teacher big has 64 in row 70"),
        (65, batch, "teacher big has 64 in row 70"),
        (128, dict(batch), f"the teacher of '{case[1]}' has 64 in row 0 of the batch"),
        (60, batch, "teacher big has 64 and gives real probability to the others in row 71"),
    ]:
        with pytest.raises(rf.SchemaError, match=f"student has {classes} classes, but {message}"):
            ours(case, torch.zeros(3, classes), each)
    assert ours(case, torch.zeros(3, 60), batch, mask=torch.tensor([1, 0, 1])) > 0
    for classes, message in ((64, "student has only 64"), (70, "65 is more than they share")):
        with pytest.raises(rf.SchemaError, match=message):
            ours(case, torch.zeros(3, classes), batch, vocab_size=65)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_stated_size_leaves_out_the_later_classes_of_both(case):
    student, teacher = torch.randn(5, 45).requires_grad_(), torch.randn(5, 33)
    teacher[:, 32] = 5
    batch = with_classes(teacher)
    loss = ours(case, student, batch, vocab_size=32, reduction="none")
    if case[1] == "drawn":
        ids = batch["drawn_ids"].long()
        shared = ids * (ids < 32), batch["drawn_counts"] * (ids < 32)
        wanted = rf.losses.sampled_kl_loss(
            student[:, :32], *shared, temperature=2, reduction="none"
        )
    else:
        assert (batch["top_ids"][:, 0] == 32).all()
        shared = {"full": teacher[:, :32], "top_ids": batch["top_ids"][:, 1:]}
        wanted = textbook(case, student[:, :32], shared)
    assert_same(loss, wanted, student)


def test_each_segment_of_packed_rows_has_its_own_size_and_0_is_unknown():
    student, batch = torch.zeros(2, 3, 32), batch_of(torch.randn(2, 3, 32))
    for sizes in ([32, 0, 32], [0, 0, 0]):
        batch["top_classes"] = rf.Ragged(torch.tensor(sizes), [0, 2, 3])
        assert ours(CASES[3], student, batch) > 0
    with pytest.raises(rf.SchemaError, match=r"has 8 classes, .* names class .* or more, in row 0"):
        ours(CASES[3], student[..., :8], batch)
    batch["top_classes"].values[2] = 40
    with pytest.raises(rf.SchemaError, match="has 40 in row 1 of the batch"):
        ours(CASES[3], student, batch)

"""The forms of knowledge, and the losses that take them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import raydata_feed as rf
from raydata_feed.losses import kl_loss, topk_kl_loss
from tests.promises import read
from tests.teachers.echo import sentences, teacher_of

PER_TOKEN = {
    "ragged": lambda b: {"y": rf.Ragged(b["ids"].values[:, None], b["ids"].offsets)},
    "padded": lambda b: {
        "y": rf.Ragged.from_padded(b["ids"].pad()[0][..., None], b["ids"].pad()[1])
    },
    "list": lambda b: {"y": [b["ids"][row][:, None] for row in range(b.num_rows)]},
}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("style", PER_TOKEN)
def test_outputs_for_each_token(style, framework):
    options = {"batch_size": 3, "framework": framework, "outputs": {"y": "float16"}}
    feed = (
        sentences(200, longest=6).shuffle().distill(teacher_of(PER_TOKEN[style], "ids", **options))
    )
    assert feed.schema["y"] == rf.sequence(rf.dense("float16", 1))
    rows = read(feed)
    assert rows["y"] == [[[token] for token in ids] for ids in rows["ids"]]


def test_padding_never_passes_for_knowledge():
    teacher = teacher_of(
        lambda b: {"y": b["ids"].pad()[0]}, "ids", outputs={"y": rf.sequence("int64")}
    )
    with pytest.raises(rf.SchemaError, match="from_padded"):
        read(sentences(5).distill(teacher))


def test_nor_does_padding_in_a_list():
    teacher = teacher_of(lambda b: {"y": list(b["ids"].pad()[0])}, "ids")
    with pytest.raises(rf.SchemaError, match="34 items in every row, as the padded input has"):
        read(sentences(5).distill(teacher))


def shaped(logits, form, **options):
    teacher = teacher_of(
        lambda b: {"y": logits, "unwanted": None}, outputs={"y": form}, batch_size=999, **options
    )
    return teacher({"n": np.arange(len(logits))})


def test_bfloat16_arrives_as_float32_exactly():
    logits = torch.tensor([[3e38, 1.5, -1e-38]], dtype=torch.bfloat16)
    assert np.array_equal(shaped(logits, None)["y"], logits.float().numpy())


@pytest.mark.parametrize("form", ["float16", np.float16, torch.float16, rf.dense("float16", 2)])
def test_float16_keeps_infinities_and_catches_overflow(form):
    kept = shaped(np.float32([[1.5, -np.inf]]), form)["y"]
    assert (kept.dtype, kept.tolist()) == (np.float16, [[1.5, -np.inf]])
    with pytest.raises(rf.SchemaError, match=r"'y' of teacher T .* 70000.0 in row 1.*wider"):
        shaped(np.float32([[1, 2], [3, 70000]]), form)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("seed", range(6))
def test_top_k_is_the_head_and_the_tail_of_the_softmax(seed, wrap, monkeypatch):
    monkeypatch.setattr("raydata_feed.teachers.logits._LOGITS_AT_ONCE", 100)
    rng = np.random.default_rng(seed)
    k, temperature = [1, 5, 20][seed % 3], [1.0, 2.5][seed % 2]
    logits = (rng.normal(size=(7, 3, 20)) * [1, 30][seed // 3]).astype("float32")
    given = logits.copy()
    made = shaped(wrap(given), rf.TopK(k, temperature))
    assert [(n, str(c.dtype)) for n, c in made.items()] == [
        ("y_ids", "int32"),
        ("y_logprobs", "float32"),
        ("y_tail", "float32"),
    ]
    expected, order = (
        (torch.tensor(logits).double() / temperature).log_softmax(-1).sort(-1, descending=True)
    )
    assert np.array_equal(made["y_ids"], order[..., :k]) and np.array_equal(given, logits)
    np.testing.assert_allclose(made["y_logprobs"], expected[..., :k], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(
        made["y_tail"], expected[..., k:].logsumexp(-1), rtol=1e-5, atol=1e-5
    )


def test_top_k_for_each_token_with_ids_past_16_bits():
    def score(batch):
        ids = batch["ids"]
        hot = functional.one_hot(ids.values + 70_000, 70_100).bfloat16()
        return {"y": rf.Ragged(hot, ids.offsets)}

    teacher = teacher_of(score, "ids", outputs={"y": rf.TopK(1)}, framework="torch", batch_size=1)
    rows = read(sentences(20, longest=3).distill(teacher))
    assert rows["y_ids"] == [[[70_000 + token] for token in ids] for ids in rows["ids"]]
    assert list(map(len, rows["y_tail"])) == list(map(len, rows["ids"]))


@pytest.mark.parametrize("wrap", [np.float32, torch.tensor])
@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([[1.0]], "asks for 2 classes, but .* has only 1"),
        ([1.0, 2.0], "axis of classes"),
        ([[1.0, np.nan, 2, 3]], "has NaN"),
        ([[-np.inf] * 3], "no finite largest"),
    ],
)
def test_logits_with_no_top_k(logits, message, wrap):
    with pytest.raises(rf.SchemaError, match=message):
        shaped(wrap(logits), rf.TopK(2))


def logits_and_mask(seed):
    torch.manual_seed(seed)
    return (
        torch.randn(4, 5, 9, requires_grad=True),
        torch.randn(4, 5, 9) * 3,
        torch.rand(4, 5) > 0.4,
    )


def top(teacher, k, temperature):
    return shaped(teacher, rf.TopK(k, temperature), framework="torch").values()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_the_losses_and_their_gradients_against_the_dense_kl(seed, temperature):
    student, teacher, mask = logits_and_mask(seed)
    scaled = [(logits[mask] / temperature).log_softmax(-1) for logits in (student, teacher)]
    expected = functional.kl_div(*scaled, reduction="batchmean", log_target=True) * temperature**2
    options = {"temperature": temperature, "mask": mask}
    small = [topk_kl_loss(student, *top(teacher, k, temperature), **options) for k in range(1, 10)]
    (gradient,) = torch.autograd.grad(expected, student)
    for loss in (kl_loss(student, teacher, **options), *small[-2:]):
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, student)[0], gradient)
    assert small[0] > 0 and (torch.stack(small[:-1]).diff() > 0).all()
    each = kl_loss(student, teacher, **options, reduction="none")
    torch.testing.assert_close(each.sum(), kl_loss(student, teacher, **options, reduction="sum"))
    assert torch.equal(each > 0, mask)


def test_neither_padding_nor_a_class_ruled_out_makes_nan():
    student, teacher, mask = logits_and_mask(0)
    teacher[..., 3:] = -torch.inf
    ids, logprobs, tail = top(teacher, 5, 1.0)
    ids[~mask], logprobs[~mask], tail[~mask], teacher[~mask] = -100, torch.nan, torch.nan, torch.nan
    noisy = student.masked_fill(~mask[..., None], torch.nan).half()
    dense, small = (
        kl_loss(noisy, teacher, mask=mask),
        topk_kl_loss(noisy, ids, logprobs, tail, mask=mask),
    )
    torch.testing.assert_close(dense, small)
    assert torch.autograd.grad(dense + small, student)[0].isfinite().all()
    assert kl_loss(student, teacher, mask=mask & False) == 0


def test_a_student_with_another_vocabulary_is_told_both_sizes():
    """Pitfall 24."""
    student, teacher = torch.zeros(2, 320), torch.arange(502.0).repeat(2, 1)
    with pytest.raises(rf.SchemaError, match="320 classes, but the teacher has 502"):
        kl_loss(student, teacher)
    with pytest.raises(rf.SchemaError, match=r"320 classes, .* 502 or more"):
        topk_kl_loss(student, *top(teacher, 3, 1.0))
    with pytest.raises(rf.SchemaError, match=r"shape \(2,\), but mask is for \(2, 1\)"):
        kl_loss(student, student, mask=torch.ones(2, 1))
    with pytest.raises(rf.ArgumentError, match=r"Ragged, not a tensor; pass its \.pad"):
        kl_loss(student, rf.Ragged(student, [0, 2]))

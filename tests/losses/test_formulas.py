"""What each loss computes."""

import warnings

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.losses import (
    js_loss,
    kl_loss,
    next_token_logprobs,
    reverse_kl_loss,
    sampled_kl_loss,
    topk_kl_loss,
)
from tests.losses.textbook import CASES, assert_same, batch_of, draws, ours, textbook, top_k


def test_the_mean_gradient_over_draws_is_the_dense_one_and_that_of_top_k_is_not(monkeypatch):
    monkeypatch.undo()
    student, teacher, times = torch.randn(1, 32).requires_grad_(), 2 * torch.randn(1, 32), 8_000
    drawn = draws(teacher.expand(times, -1), 4, 2.0)
    sampled = sampled_kl_loss(student.expand(times, -1), *drawn, temperature=2.0)
    top = topk_kl_loss(student, *top_k(teacher, 4, 2.0), temperature=2.0)
    dense = kl_loss(student, teacher, temperature=2.0)
    of_draws, of_top, wanted = (torch.autograd.grad(x, student)[0] for x in (sampled, top, dense))
    mass = (teacher / 2).softmax(-1)
    error = 2 * (mass * (1 - mass) / (4 * times)).sqrt()
    assert ((of_draws - wanted).abs() < 4 * error).all()
    assert ((of_top - wanted).abs() > 20 * error).any()
    entropies = [torch.special.entr(each).sum(-1).mean() for each in (mass, drawn[1] / 4)]
    torch.testing.assert_close(
        sampled, dense + 4 * (entropies[0] - entropies[1]), rtol=0.01, atol=0
    )


def test_jensen_shannon_is_that_of_trl():
    with warnings.catch_warnings(action="ignore"):
        theirs = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    student, teacher = (3 * torch.randn(2, 2, 7, 32)).unbind()
    student.requires_grad_()
    labels = torch.where(torch.rand(2, 7) < 0.7, 1, -100)
    for beta in (0, 0.1, 0.5, 0.9, 1):
        for temperature in (1.0, 2.0):
            options = {"beta": beta, "temperature": temperature}
            wanted = theirs(student, teacher, labels, **options) * temperature**2
            assert_same(js_loss(student, teacher, mask=labels > 0, **options), wanted, student)


@pytest.mark.parametrize("case", CASES[3:6])
def test_a_top_k_in_16_bits(case):
    student, batch = torch.randn(9, 32), batch_of(4 * torch.randn(9, 32))
    small = {**batch, "top_ids": batch["top_ids"].to(torch.uint16)}
    small |= {name: batch[name].half() for name in ("top_logprobs", "top_tail")}
    wanted = textbook(case, student, batch).mean()
    for each in (small, {name: column.numpy() for name, column in small.items()}):
        torch.testing.assert_close(ours(case, student, each), wanted, rtol=1e-3, atol=0)
        rows = {name: rf.Ragged(each[name], [0, 5, 9]) for name in each if "temp" not in name}
        padded = rf.Ragged(student, [0, 5, 9]).pad()[0]
        torch.testing.assert_close(ours(case, padded, rows), wanted, rtol=1e-3, atol=0)


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo().min])
@pytest.mark.parametrize("loss", [kl_loss, reverse_kl_loss, js_loss])
def test_classes_that_are_ruled_out(loss, lowest):
    student, teacher = torch.randn(2, 5, 32).unbind()
    student.requires_grad_()
    short = [each[:, :30] for each in (student, teacher)]
    both = [torch.nn.functional.pad(each, (0, 2), value=lowest) for each in short]
    assert_same(loss(*both, temperature=0.5), loss(*short, temperature=0.5), student)
    only_teacher = loss(student, both[1])
    assert 0 < only_teacher < 20 and torch.autograd.grad(only_teacher, student)[0].isfinite().all()
    both[0].data[0, 0] = torch.nan
    assert loss(*both).isnan()


def test_the_next_tokens_in_every_layout():
    table = torch.randn(32, 32).requires_grad_()
    documents = [[3, 1, 4, 1, 5], [9], [2, 6, 5], [8, 9]]
    logprobs = table.log_softmax(-1)
    wanted = torch.cat([torch.cat([logprobs[d[:-1], d[1:]], torch.zeros(1)]) for d in documents])
    feed = rf.from_arrays({"ids": documents})
    batch = next(iter(feed.batch(4).loader(0, framework="torch")))
    ids = batch["ids"]
    flat = rf.Ragged(table[ids.values], ids.offsets)

    def check(result, is_token):
        assert_same(result[is_token], wanted, table)
        assert not result[~is_token].any()

    for given in ([ids], [ids.values], [batch, "ids"]):
        result = next_token_logprobs(flat, *given)
        assert_same(result.values, wanted, table)
        assert result.lengths.tolist() == [5, 1, 3, 2]
    assert_same(next_token_logprobs(flat.values, feed.batch(4).batch_at(0), "ids"), wanted, table)
    check(next_token_logprobs(table[ids.pad()[0]], ids), ids.pad()[1])
    is_odd = ids.values % 2
    assert_same(next_token_logprobs(flat, ids, mask=is_odd).values, wanted * is_odd, table)
    for side in ("right", "left"):
        padded, mask = ids.pad(side=side)
        logits = table[padded].masked_fill(~mask[..., None], torch.nan)
        for given in (ids, padded.masked_fill(~mask, -100)):
            check(next_token_logprobs(logits, given, mask=mask.long()), mask)
        check(next_token_logprobs(logits, {"x": padded, "attention_mask": mask}, "x"), mask)
    packed = torch.tensor([[3, 1, 4, 1, 5, 9, 0, 0], [2, 6, 5, 8, 9, 0, 0, 0], [0] * 8])
    numbers = torch.tensor([[1, 1, 1, 1, 1, 2, 0, 0], [1, 1, 1, 2, 2, 0, 0, 0], [0] * 8])
    check(next_token_logprobs(table[packed], packed, segment_ids=numbers), numbers > 0)
    batch = next(iter(feed.pack("ids", 7).batch(9).loader(0, framework="torch")))
    total = next_token_logprobs(table[batch["ids"]], batch, "ids")
    assert torch.equal(total != 0, batch["loss_mask"])
    for given, numbers in (([batch, "ids"], None), ([batch["ids"]], batch["segment_ids"])):
        options = {"mask": batch["loss_mask"], "segment_ids": numbers}
        assert torch.equal(next_token_logprobs(table[batch["ids"]], *given, **options), total)
    assert_same(total.sum(), wanted.sum(), table)


def test_what_cannot_be_right_is_refused():
    student, batch = torch.randn(3, 32), batch_of(torch.randn(3, 32))
    layer, ids = torch.nn.Linear(8, 32), torch.tensor([1, -100, 2])
    for message, loss in {
        "beta must be from 0 to 1": lambda: js_loss(student, student, beta=1.5),
        "use sampled_kl_loss": lambda: reverse_kl_loss(student, batch, "drawn"),
        "use topk_kl_loss": lambda: sampled_kl_loss(student, batch, "top"),
        "that of the Sampled": lambda: sampled_kl_loss(student, batch, "drawn", temperature=1),
        "counts is a NoneType": lambda: sampled_kl_loss(student, batch["drawn_ids"]),
        "but counts": lambda: sampled_kl_loss(student, batch["top_ids"], batch["drawn_counts"]),
        "width 8, but got 32": lambda: kl_loss(student, student, output_layer=layer),
        "is a Parameter; pass": lambda: kl_loss(student, student, output_layer=layer.weight),
        "has the token -100": lambda: next_token_logprobs(student, ids),
        "which are integers": lambda: next_token_logprobs(student, np.ones(3)),
        "the name of their field": lambda: next_token_logprobs(student, batch),
        "segment_ids is for": lambda: next_token_logprobs(student, ids, segment_ids=ids[1:]),
    }.items():
        with pytest.raises(rf.FeedError, match=message):
            loss()

"""In pieces, each loss has the value and the gradients of its formula on whole logits."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from raydata_feed.losses import _pieces, kl_loss, next_token_logprobs, topk_kl_loss
from tests.loading.test_no_device_wait import CUDA, no_wait
from tests.losses.textbook import (
    CASES,
    TEMPERATURE,
    assert_same,
    batch_of,
    kl,
    merged,
    ours,
    textbook,
    top_k,
)


def setting(dtype=torch.float32, places=(2, 7)):
    hidden = torch.randn(*places, 8, dtype=dtype).requires_grad_()
    teacher = 3 * torch.randn(*places, 32, dtype=torch.promote_types(dtype, torch.float32))
    return hidden, nn.Linear(8, 32, dtype=dtype), batch_of(teacher)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_every_kind_of_layer_and_reduction_with_nan_in_the_padding(case):
    hidden, layer, batch = setting(torch.float64)
    mask = torch.rand(2, 7) < 0.7
    each, leaves = textbook(case, layer(hidden), batch) * mask, [hidden, *layer.parameters()]
    for name in ("full", "top_logprobs", "top_tail"):
        batch[name][~mask] = torch.nan
    wanted = {"none": each, "sum": each.sum(), "mean": each.sum() / mask.sum()}
    for reduction in wanted:
        for own in (None, layer, lambda states: layer(states)):
            values = (hidden if own else layer(hidden)).masked_fill(~mask[..., None], torch.nan)
            options = {"mask": mask, "reduction": reduction, "output_layer": own}
            loss = ours(case, values, batch, **options)
            for _ in range(2):  # The second backward pass has to compute the logits again.
                assert_same(loss, wanted[reduction], leaves)
            with torch.no_grad():
                torch.testing.assert_close(ours(case, values, batch, **options), loss)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_tied_frozen_and_hooked_layers(reduction):
    embedding, case = nn.Embedding(32, 8), CASES[0]
    hidden, layer, batch = setting()

    def check(hidden, leaves):
        wanted = textbook(case, layer(hidden), batch)
        loss = ours(case, hidden, batch, output_layer=layer, reduction=reduction)
        assert_same(loss, wanted if reduction == "none" else wanted.sum(), leaves)

    check(hidden.detach(), [*layer.parameters()])
    layer.weight, layer.bias = embedding.weight, None
    check(embedding(torch.randint(32, (2, 7))) / 4, [embedding.weight])
    layer.requires_grad_(False)
    check(hidden, [hidden])
    layer.register_forward_hook(lambda _, __, logits: logits / 3)
    check(hidden, [hidden])


@pytest.mark.parametrize("case", CASES[:3], ids="-".join)
def test_a_teacher_given_as_hidden_states(case):
    (hidden, layer, _), theirs = setting(), nn.Linear(5, 32)
    with torch.inference_mode():
        states = torch.randn(2, 7, 5).half()
    wanted = textbook(case, layer(hidden), {"full": theirs(states.float()).detach()}).mean()
    for values, own in ((hidden, layer), (layer(hidden), None), (hidden, nn.Sequential(layer))):
        loss = ours(case, values, {"full": states}, output_layer=own, teacher_output_layer=theirs)
        assert_same(loss, wanted, [hidden, *layer.parameters()])
        loss.backward()
    assert theirs.weight.grad is None
    theirs.register_forward_hook(lambda *_: None)  # As that of a model with a `device_map` has.
    loss = ours(case, layer(hidden), {"full": states}, teacher_output_layer=theirs)
    torch.testing.assert_close(loss, wanted)


@pytest.mark.parametrize("places", [(1, 2), (2, 7)])
def test_a_learned_temperature_gets_its_gradient(places):
    hidden, layer, batch = setting(torch.float64, places)
    temperature = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    student, teacher = ((x / temperature).log_softmax(-1) for x in (layer(hidden), batch["full"]))
    top = ids, logprobs, tail = top_k(batch["full"], 4)
    chosen = torch.cat([logprobs, tail[..., None]], -1), merged(student, ids)
    for values, own in ((layer(hidden), None), (hidden, layer)):
        options = {"temperature": temperature, "output_layer": own}
        for loss, pair in [
            (kl_loss(values, batch["full"], **options), (teacher, student)),
            (topk_kl_loss(values, *top, **options), chosen),
        ]:
            assert_same(loss, kl(*pair).mean() * temperature**2, [hidden, temperature])


def test_torch_func_and_the_compiler_follow_a_loss():
    hidden, layer, batch = setting()
    wanted = textbook(CASES[0], layer(hidden), batch).mean()

    def whole(hidden):
        return kl_loss(layer(hidden), batch["full"], temperature=TEMPERATURE)

    def in_pieces(hidden):
        return kl_loss(hidden, batch["full"], temperature=TEMPERATURE, output_layer=layer)

    for loss in (whole, in_pieces):
        compiled = torch.compile(loss, backend="eager", fullgraph=loss is whole)
        assert_same(compiled(hidden), wanted, [hidden, layer.weight])
        (gradient,) = torch.autograd.grad(wanted, hidden, retain_graph=True)
        torch.testing.assert_close(torch.func.grad(loss)(hidden), gradient)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("way", ["bfloat16", "autocast", "autocast of a function"])
def test_the_pieces_of_16_bit_gradients_are_summed_in_32_bits(way, reduction):
    """In 8 bits of precision, a sum of 100 like terms would be off by several percent."""
    hidden, layer, batch = setting(torch.bfloat16 if way == "bfloat16" else torch.float32, [5])
    exact = copy.deepcopy(layer).float()
    wanted = textbook(CASES[0], exact(hidden.float()), batch).sum() * 100
    teacher, own = batch["full"].repeat(100, 1), nn.Sequential(layer) if "of" in way else layer
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", enabled=way != "bfloat16"):
        patch.setitem(_pieces.LOGITS_IN_PART, "cpu", 160)
        options = {"temperature": TEMPERATURE, "reduction": reduction, "output_layer": own}
        loss = kl_loss(hidden.repeat(100, 1), teacher, **options).sum()
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss, wanted, rtol=0.01, atol=0)
    found = torch.autograd.grad(loss, [hidden, *layer.parameters()])
    for own, theirs in zip(
        found, torch.autograd.grad(wanted, [hidden, *exact.parameters()]), strict=True
    ):
        assert (own - theirs).norm() < 0.01 * theirs.norm()


def test_a_scale_reaches_float16_gradients_before_they_underflow():
    hidden, layer, batch = setting()
    batch["full"] = layer(hidden).detach() + torch.randn(2, 7, 32)
    with torch.no_grad():
        layer.bias[0], batch["full"][..., 0] = -17, -30
    wanted = torch.autograd.grad(kl_loss(layer(hidden), batch, "full") * 2**16, layer.bias)[0]
    with torch.autocast("cpu", torch.float16):
        loss = kl_loss(hidden, batch, "full", output_layer=layer)
    (loss * 2**16).backward()
    torch.testing.assert_close(layer.bias.grad[0], wanted[0], rtol=0.05, atol=0)


def test_second_derivatives_and_a_checkpoint_around_the_loss():
    hidden, layer, batch = setting(torch.float64)
    leaves = [hidden, layer.weight]
    for case in CASES[2:4]:
        wanted = textbook(case, layer(hidden), batch).mean()
        loss = checkpoint(ours, case, hidden, batch, output_layer=layer, use_reentrant=False)
        assert_same(loss, wanted, leaves)
        both = ours(case, hidden, batch, output_layer=layer), wanted
        assert_same(*(torch.autograd.grad(x, hidden, create_graph=True)[0] for x in both), leaves)


def test_ddp_reduces_the_gradient_of_a_layer_that_only_the_loss_uses(tmp_path, monkeypatch):
    class Student(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 32)

        def forward(self, inputs):
            return self.body(inputs)

    def halved(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer() / 2)
        return future

    (inputs, _, batch), student = setting(), Student()
    loss = textbook(CASES[0], student.head(student(inputs)), batch).mean()
    wanted = torch.autograd.grad(loss / 2, [*student.parameters()])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(student)
        wrapped.register_comm_hook(None, halved)
        for layer in (student.head, nn.Sequential(student.head), student.head):
            student.zero_grad()
            ours(CASES[0], wrapped(inputs), batch, output_layer=layer).backward()
            torch.testing.assert_close([each.grad for each in student.parameters()], wanted)
    finally:
        torch.distributed.destroy_process_group()


def test_no_product_is_repeated_and_the_whole_logits_never_exist():
    hidden, layer, teacher = (
        torch.randn(60, 2).requires_grad_(),
        nn.Linear(2, 32),
        torch.randn(60, 32),
    )
    ids = torch.randint(32, [60])
    with profile(profile_memory=True) as seen:
        kl_loss(hidden, teacher, output_layer=layer).backward()
        next_token_logprobs(hidden, ids, output_layer=layer).sum().backward()
    sizes = [each.self_cpu_memory_usage for each in seen.events()]
    # Each of the three passes has one buffer for its pieces, and nothing else is as large.
    assert [size for size in sizes if size >= 5 * 32 * 4] == [5 * 32 * 4] * 3
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        kl_loss(hidden, teacher, output_layer=layer).backward()
    assert counter.get_total_flops() == 3 * 2 * 60 * 2 * 32


def test_a_loss_that_is_kept_after_its_backward_pass_does_not_keep_the_targets():
    hidden, layer, _ = setting()
    teacher = torch.randn(2, 7, 32)
    storage = weakref.ref(teacher.untyped_storage())
    loss = kl_loss(hidden, teacher, output_layer=layer)
    del teacher
    assert storage() is not None
    loss.backward()
    assert storage() is None


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_the_host_never_waits_for_the_device(device):
    hidden, layer, _ = setting(places=[6])
    batch = batch_of(torch.cat([torch.randn(6, 32), torch.full((6, 32), -30.0)], -1)[:, :40])
    batch["top_classes"] = batch["drawn_classes"] = torch.full([6], 32)
    batch = {name: column.to(device) for name, column in batch.items()}
    hidden, layer = hidden.detach().to(device).requires_grad_(), layer.to(device)
    with no_wait(device):
        for own in (layer, nn.Sequential(layer)):
            for case in CASES[2:]:
                size = 32 if case[1] == "full" else None
                ours(case, hidden, batch, output_layer=own, vocab_size=size).backward()
            ids = batch["top_ids"][:, 0]
            next_token_logprobs(hidden, ids, output_layer=own).sum().backward()
    assert hidden.grad.device.type == layer.weight.grad.device.type == device

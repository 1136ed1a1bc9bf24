"""Each loss as the library computes it, and by its textbook formula on whole logits."""

import torch

import raydata_feed as rf

TEMPERATURE = 2.0


def kl(first, second):
    return (first.exp() * (first - second)).sum(-1)


def js(student, teacher, beta):
    mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def merged(logprobs, ids):
    """Return the log probabilities of these classes, and that of all others as one."""
    rest = logprobs.scatter(-1, ids, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids), rest], -1)


def top_k(logits, k, temperature=1.0):
    logprobs = (logits / temperature).log_softmax(-1)
    ids = logprobs.topk(k).indices
    parts = merged(logprobs, ids)
    return ids, parts[..., :-1], parts[..., -1]


def draws(logits, n, temperature=1.0):
    """Return ids and counts of width n, with a count of 0 after the distinct ids."""
    drawn = torch.distributions.Multinomial(n, logits=logits / temperature).sample()
    counts, ids = drawn.topk(n)
    return ids * (counts > 0), counts.to(torch.uint8)


def batch_of(logits):
    """Return a teacher's logits as the outputs "full", "top" and "drawn"."""
    ids, logprobs, tail = top_k(logits, 4, TEMPERATURE)
    drawn, counts = draws(logits, 6, TEMPERATURE)
    temperature = torch.full([len(logits)], TEMPERATURE)
    return {
        "full": logits.clone(),
        "top_ids": ids,
        "top_logprobs": logprobs,
        "top_tail": tail,
        "drawn_ids": drawn.to(torch.uint16),
        "drawn_counts": counts,
        "top_temperature": temperature,
        "drawn_temperature": temperature,
    }


FORMULAS = {
    "kl_loss": lambda student, teacher: kl(teacher, student),
    "reverse_kl_loss": kl,
    "js_loss": lambda student, teacher: js(student, teacher, 0.5),
}
FORMULAS["topk_kl_loss"] = FORMULAS["kl_loss"]
CASES = [
    *((loss, "full") for loss in ("kl_loss", "reverse_kl_loss", "js_loss")),
    *((loss, "top") for loss in ("topk_kl_loss", "reverse_kl_loss", "js_loss")),
    ("sampled_kl_loss", "drawn"),
]


def ours(case, student, batch, **options):
    loss, output = case
    return getattr(rf.losses, loss)(student, batch, output, temperature=TEMPERATURE, **options)


def textbook(case, logits, batch):
    """Return the loss of each position."""
    loss, output = case
    logits = logits.to(batch["full"].dtype)
    student, teacher = ((each / TEMPERATURE).log_softmax(-1) for each in (logits, batch["full"]))
    if output == "top":
        student, teacher = (merged(each, batch["top_ids"]) for each in (student, teacher))
    if output == "drawn":
        shares = batch["drawn_counts"].to(logits.dtype) / 6
        chosen = student.gather(-1, batch["drawn_ids"].long())
        return (shares.xlogy(shares) - shares * chosen).sum(-1) * TEMPERATURE**2
    return FORMULAS[loss](student, teacher) * TEMPERATURE**2


def assert_same(loss, wanted, leaves, **tolerance):
    """Compare two results, and their gradients after a scale or a weight for each position."""
    torch.testing.assert_close(loss, wanted, **tolerance)
    weights = 0.5 + torch.rand_like(wanted)
    own, theirs = (
        torch.autograd.grad(each, leaves, weights, retain_graph=True) for each in (loss, wanted)
    )
    torch.testing.assert_close(own, theirs, **tolerance)

"""The losses' formulas, for a piece of positions. The classes are on the last axis."""

from __future__ import annotations

import math

import torch
from torch import Tensor

NOTHING = -1e20
"""This stands for the log of 0. With it, a class of no probability needs no case of its own."""
_LEAST = math.log(2.0**-149)
"""This is the log of the least probability that float32 holds."""


def log_softmax(logits: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
    """Return finite log probabilities, even of logits that are minus infinity."""
    scaled = logits / temperature
    scaled.detach().clamp_min_(NOTHING)
    return scaled.log_softmax(-1)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Return the generalised Jensen-Shannon divergence of two sets of finite log probabilities.

    Its ends are defined as in GKD: KL(teacher || student) at 0, and KL(student || teacher) at 1.
    """
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, torch.threshold(teacher, NOTHING / 2, _LEAST))
    # These are the two models' parts of the mixture, whose log must be finite too.
    own, theirs = student.exp() * (1 - beta), teacher.exp() * beta
    mixture = (own + theirs + math.sqrt(torch.finfo(own.dtype).tiny)).log()
    return (theirs * (teacher - mixture) + own * (student - mixture)).sum(-1)


def chosen_and_rest(logprobs: Tensor, ids: Tensor, is_chosen: Tensor) -> Tensor:
    """Return the log probabilities of the chosen ids, and then that of all other classes as one.

    The others are summed directly, since one minus the rest rounds to 0 for a confident model.
    """
    removals = is_chosen.to(logprobs.dtype) * NOTHING
    rest = logprobs.scatter_add(-1, ids, removals).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids).masked_fill(~is_chosen, NOTHING), rest], -1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)

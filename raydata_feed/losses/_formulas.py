"""The losses' formulas, for a piece of positions. The classes are on the last axis."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_NOTHING = -1e30
"""This stands for the log of 0 in a sum of probabilities, whose gradient would else be NaN."""
_LEAST = math.log(2.0**-149)
"""This is the log of the least probability that float32 holds."""


def log_softmax(logits: Tensor, temperature: float | Tensor) -> Tensor:
    is_one = not isinstance(temperature, Tensor) and temperature == 1
    return (logits if is_one else logits / temperature).log_softmax(-1)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Return the generalised Jensen-Shannon divergence of two sets of log probabilities.

    Its ends are defined as in GKD: KL(teacher || student) at 0, and KL(student || teacher) at 1.
    """
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, teacher.nan_to_num(nan=math.nan, neginf=_LEAST))
    teacher = teacher.clamp(min=_NOTHING)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def chosen_and_rest(logprobs: Tensor, ids: Tensor, is_chosen: Tensor) -> Tensor:
    """Return the log probabilities of the chosen ids, and then that of all other classes as one.

    The others are summed directly, since one minus the rest rounds to 0 for a confident model.
    """
    removals = is_chosen.to(logprobs.dtype) * _NOTHING
    rest = logprobs.scatter_add(-1, ids, removals).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids).masked_fill(~is_chosen, -math.inf), rest], -1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first || second), to which a class that has no mass in `first` adds nothing."""
    mass = first.exp()
    return (mass * (first - second).masked_fill_(mass == 0, 0)).sum(-1)

"""Torch losses for a teacher's knowledge.

Each is KL(teacher || student) at the temperature, times its square, which keeps the gradients at
the scale of a hard loss. It is computed in 32 bits or more, whatever the logits' type.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from raydata_feed.arguments import one_of
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["kl_loss", "topk_kl_loss"]


def kl_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Both have classes on the last axis.

    Args:
        mask: Of the shape before that axis. Only its true places count, whatever the others hold.
        reduction: "mean" over the places that count (0 if none does), "sum" or "none".
    """
    _require_tensors(student_logits=student_logits, teacher_logits=teacher_logits)
    if student_logits.shape[-1:] != teacher_logits.shape[-1:]:
        raise SchemaError(
            f"the student has {_classes(student_logits)} classes, but the teacher has "
            f"{_classes(teacher_logits)}; they need one vocabulary"
        )
    mask = _mask(mask, student_logits, teacher_logits=teacher_logits.shape[:-1])
    student = _log_softmax(student_logits, temperature, mask)
    teacher = _log_softmax(teacher_logits.detach(), temperature, mask)
    return _reduced(_terms(teacher, student).sum(-1) * temperature**2, mask, reduction)


def topk_kl_loss(
    student_logits: Tensor,
    ids: Tensor,
    logprobs: Tensor,
    tail: Tensor,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For the three fields of a `TopK`, whose temperature this must be.

    The other classes count as one. So it is never above `kl_loss`, and equals it when they are one
    or none.
    """
    import torch

    _require_tensors(student_logits=student_logits, ids=ids, logprobs=logprobs, tail=tail)
    if ids.shape != logprobs.shape:
        raise SchemaError(f"ids has shape {tuple(ids.shape)}, but logprobs {tuple(logprobs.shape)}")
    mask = _mask(mask, student_logits, ids=ids.shape[:-1], tail=tail.shape)
    student = _log_softmax(student_logits, temperature, mask)
    ids, logprobs = _masked(ids, mask).long(), _masked(logprobs, mask)
    tail = _masked(tail[..., None], mask)
    if ids.numel() and (largest := int(ids.max())) >= student.shape[-1]:
        raise SchemaError(
            f"the student has {student.shape[-1]} classes, but the teacher names class {largest}, "
            f"so has {largest + 1} or more; they need one vocabulary"
        )
    # A finite floor, since the gradient of a log-sum-exp over nothing is NaN.
    floor = torch.finfo(student.dtype).min
    rest = student.clamp(min=floor).scatter(-1, ids, floor).logsumexp(-1, keepdim=True)
    teacher = torch.cat([logprobs, tail], -1).to(student.dtype)
    terms = _terms(teacher, torch.cat([student.gather(-1, ids), rest], -1))
    return _reduced(terms.sum(-1) * temperature**2, mask, reduction)


def _classes(logits: Tensor) -> int:
    return logits.shape[-1] if logits.ndim else 0


def _require_tensors(**given: Any) -> None:
    for name, value in given.items():
        if not hasattr(value, "log_softmax"):
            fix = "its .pad() with the mask, or its .values" if hasattr(value, "pad") else "one"
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}, not a tensor; pass {fix}")


def _mask(mask: Tensor | None, student: Tensor, **places: Any) -> Tensor | None:
    if mask is not None:
        _require_tensors(mask=mask)
        places["mask"] = mask.shape
    for name, shape in places.items():
        if shape != student.shape[:-1]:
            raise SchemaError(
                f"the student has logits for places of shape {tuple(student.shape[:-1])}, but "
                f"{name} is for {tuple(shape)}"
            )
    return None if mask is None else mask.bool()


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Before any arithmetic, so that NaN in the padding reaches no gradient."""
    return values if mask is None else values.masked_fill(~mask[..., None], 0)


def _log_softmax(logits: Tensor, temperature: float, mask: Tensor | None) -> Tensor:
    if not 0 < temperature < math.inf:
        raise ArgumentError(f"temperature must be above 0, not {temperature!r}")
    wide = logits if logits.element_size() == 8 else logits.float()
    return (_masked(wide, mask) / temperature).log_softmax(-1)


def _terms(teacher: Tensor, student: Tensor) -> Tensor:
    """From log probabilities. A class that the teacher rules out adds 0."""
    mass = teacher.exp()
    return mass * (teacher - student).masked_fill(mass == 0, 0)


def _reduced(losses: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    losses = losses if mask is None else losses.masked_fill(~mask, 0)
    if one_of("reduction", reduction, ("mean", "sum", "none")) == "none":
        return losses
    count = max(losses.numel(), 1) if mask is None else mask.sum().clamp(min=1)
    return losses.sum() / count if reduction == "mean" else losses.sum()

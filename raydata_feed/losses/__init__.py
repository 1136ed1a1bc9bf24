"""Torch losses for a teacher's knowledge.

Each is KL(teacher || student) at the temperature, times its square, which keeps the gradients at
the scale of a hard loss. It is computed in 32 bits or more, whatever the logits' type.

Each takes a batch and the name of an output, as in `topk_kl_loss(student_logits, batch, "logits")`,
and then leaves out all padding by itself. For a sequence field, the student's logits are padded on
the right, or are a `Ragged` or its values. Each also takes the teacher's tensors in their place.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raydata_feed.columns.ragged import Ragged
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.losses._targets import Targets, require_output
from raydata_feed.primitives.arguments import one_of
from raydata_feed.teachers.topk import SUFFIXES, TEMPERATURE

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["kl_loss", "topk_kl_loss"]

_FORMS = {"kl_loss": "", "topk_kl_loss": SUFFIXES[1]}
"""For each loss, the suffix of a field by which its form of knowledge is known."""


def kl_loss(
    student_logits: Tensor | Ragged,
    teacher_logits: Mapping[str, Any] | Tensor,
    name: str | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | Ragged | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For a teacher's full logits, which have classes on the last axis as the student's do.

    Args:
        teacher_logits, name: A batch and the name of the output in it, or else just the tensor.
        mask: Of the shape before the classes. Only its true places count, whatever the others hold.
        reduction: "mean" over the places that count (0 if none does), "sum" or "none".
    """
    if isinstance(teacher_logits, Mapping):
        name = require_output(teacher_logits, name, "kl_loss", _FORMS)
        targets = Targets(student_logits, teacher_logits, name, mask)
        student_logits, teacher_logits = targets.student, targets.field(name)
        mask = targets.mask(teacher_logits)
    elif name is not None:
        raise ArgumentTypeError(
            "kl_loss takes a name only after a batch; pass temperature= by name"
        )
    logits, teacher = _tensors(student_logits=student_logits, teacher_logits=teacher_logits)
    if logits.shape[-1:] != teacher.shape[-1:]:
        raise SchemaError(
            f"the student has {_classes(logits)} classes, but the teacher has "
            f"{_classes(teacher)}; they need one vocabulary"
        )
    _require_temperature(temperature)
    counted = _mask(mask, logits, teacher_logits=teacher.shape[:-1])
    student = _log_softmax(logits, temperature, counted)
    teacher = _log_softmax(teacher.detach(), temperature, counted)
    return _reduced(_terms(teacher, student).sum(-1) * temperature**2, counted, reduction)


def topk_kl_loss(
    student_logits: Tensor | Ragged,
    ids: Mapping[str, Any] | Tensor,
    logprobs: str | Tensor | None = None,
    tail: Tensor | None = None,
    *,
    temperature: float | None = None,
    mask: Tensor | Ragged | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For an output in the form of a `TopK`. The other arguments are those of `kl_loss`.

    The other classes count as one. So it is never above `kl_loss`, and equals it when they are one
    or none.

    Args:
        ids, logprobs, tail: A batch and the name of the output in it, or else these three tensors.
        temperature: That of the `TopK`. A batch tells it, and for tensors it is 1 by default.
    """
    import torch

    scale: Any = 1.0 if temperature is None else temperature
    _require_temperature(scale)
    if isinstance(batch := ids, Mapping):
        name = require_output(batch, logprobs, "topk_kl_loss", _FORMS)
        targets = Targets(student_logits, batch, name + SUFFIXES[1], mask)
        ids, logprobs, tail = (targets.field(name + suffix) for suffix in SUFFIXES)
        student_logits, mask = targets.student, targets.mask()
        scale = targets.temperature(name + TEMPERATURE, temperature)
    logits, chosen, top, rest = _tensors(
        student_logits=student_logits, ids=ids, logprobs=logprobs, tail=tail
    )
    if chosen.shape != top.shape:
        raise SchemaError(f"ids has shape {tuple(chosen.shape)}, but logprobs {tuple(top.shape)}")
    given = _mask(mask, logits, ids=chosen.shape[:-1], tail=rest.shape)
    # Zeros are padding, since no distribution gives all its mass to both one class and the rest.
    counted = (top[..., 0] != 0) | (rest != 0)
    counted = counted if given is None else counted & given
    student = _log_softmax(logits, scale[..., None] if torch.is_tensor(scale) else scale, counted)
    chosen = _masked(chosen, counted).long()
    if chosen.numel() and (largest := int(chosen.max())) >= student.shape[-1]:
        raise SchemaError(
            f"the student has {student.shape[-1]} classes, but the teacher names class {largest}, "
            f"so has {largest + 1} or more; they need one vocabulary"
        )
    # A finite floor, since the gradient of a log-sum-exp over nothing is NaN.
    floor = torch.finfo(student.dtype).min
    others = student.clamp(min=floor).scatter(-1, chosen, floor).logsumexp(-1, keepdim=True)
    teacher = _masked(torch.cat([top, rest[..., None]], -1), counted).to(student.dtype)
    terms = _terms(teacher, torch.cat([student.gather(-1, chosen), others], -1))
    return _reduced(terms.sum(-1) * scale**2, counted, reduction)


def _classes(logits: Tensor) -> int:
    return logits.shape[-1] if logits.ndim else 0


def _tensors(**given: Any) -> list[Tensor]:
    for name, value in given.items():
        if not hasattr(value, "log_softmax"):
            fix = "its .pad() with the mask" if hasattr(value, "pad") else "one"
            fix += ", or else the batch and the output's name"
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}, not a tensor; pass {fix}")
    return list(given.values())


def _require_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ArgumentError(f"temperature must be above 0, not {temperature!r}")


def _mask(mask: Any, student: Tensor, **places: Any) -> Tensor | None:
    if mask is not None:
        _tensors(mask=mask)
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


def _log_softmax(logits: Tensor, temperature: float | Tensor, mask: Tensor | None) -> Tensor:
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

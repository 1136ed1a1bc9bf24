"""These torch losses train a student model on a teacher's outputs.

Each is KL(teacher || student) at a temperature, times the square of that temperature, which keeps
the gradients at the scale of a loss on hard labels. It is computed in 32 bits or more, whatever the
type of the logits.

Each takes a batch and the name of an output, as in `topk_kl_loss(student_logits, batch, "logits")`,
and then leaves out all padding by itself. Each also takes the teacher's tensors instead.

Neither makes the host wait for a GPU. So a CUDA device itself checks the values that lie on it, and
a fault in those is a device-side assertion in place of an error of this library.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from raydata_feed.columns.device_checks import is_found
from raydata_feed.columns.ragged import Ragged
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.losses._targets import Targets, require_output
from raydata_feed.primitives.arguments import one_of
from raydata_feed.teachers.reduction import TEMPERATURE
from raydata_feed.teachers.topk import TopK

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["kl_loss", "topk_kl_loss"]

_FORMS = {"kl_loss": "", "topk_kl_loss": TopK.suffixes[1]}
"""This maps each loss to the suffix of a field that shows an output to be in that loss's form."""


def kl_loss(
    student_logits: Tensor | Ragged,
    teacher_logits: Mapping[str, Any] | Tensor,
    name: str | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | Ragged | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Return the distillation loss of a student against a teacher's full logits.

    The loss is KL(teacher || student) at the temperature, times the square of the temperature. It
    is computed at each position, which is a row or a token that has one set of logits. If a batch
    is given, its padding rows and padding tokens do not count.

    Args:
        student_logits: The student's logits, with the classes on the last axis. For a sequence
            field they are padded on the right, or are a `Ragged` or its `values`. If they are
            padded on the left, pass their padding mask as `mask`.
        teacher_logits: A batch that holds the teacher's output, or else the teacher's logits as a
            tensor of the student's shape.
        name: The name of the output, if a batch is given.
        temperature: The number by which both models' logits are divided before the softmax.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: Logits are not a tensor, `name` is missing after a batch or given after a
            tensor, or `temperature` or `reduction` has a wrong value.
        SchemaError: The batch lacks the output or has it in top-k form, or the student, the teacher
            and the mask differ in their classes or positions.

    Example:
        >>> import torch
        >>> batch = {"logits": torch.tensor([[2.0, 0.0]])}
        >>> rf.losses.kl_loss(torch.zeros(1, 2), batch, "logits")
        tensor(0.3278)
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
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Return the distillation loss of a student against a teacher's output in `rf.TopK` form.

    The loss is KL(teacher || student) at the temperature, times the square of the temperature, with
    all classes outside the top k counted as one. So it is never above `kl_loss`, and equals it if
    at most one class is outside. It is computed at each position, which is a row or a token that
    has one set of logits. If a batch is given, its padding rows and padding tokens do not count.

    Args:
        student_logits: The student's logits, with the classes on the last axis. For a sequence
            field they are padded on the right, or are a `Ragged` or its `values`. If they are
            padded on the left, pass their padding mask as `mask`.
        ids: A batch that holds the teacher's output, or else the tensor of the k classes.
        logprobs: The name of the output if a batch is given, or else the tensor of the k classes'
            log probabilities.
        tail: The tensor of the log of the remaining probability, if tensors are given.
        temperature: The temperature of the `TopK`. A batch tells it, and for tensors it is 1 by
            default.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: A tensor or the output's name is missing, `temperature` is not that of the
            batch or not above 0, or `reduction` has a wrong value.
        SchemaError: The batch lacks the output in top-k form, or lacks its temperature when none is
            passed; the shapes disagree; or the teacher names a class that the student lacks.

    Example:
        >>> import torch
        >>> def load():
        ...     return lambda batch: {"logits": batch["x"]}
        >>> teacher = rf.Teacher(load, ["x"], version=1, outputs={"logits": rf.TopK(1)})
        >>> feed = rf.from_arrays({"x": np.array([[2.0, 0.0]])}).distill(teacher).batch(1)
        >>> for batch in feed.loader(num_workers=0, framework="torch"):
        ...     print(rf.losses.topk_kl_loss(torch.zeros(1, 2), batch, "logits"))
        tensor(0.3278)
    """
    import torch

    scale: Any = 1.0 if temperature is None else temperature
    _require_temperature(scale)
    if isinstance(batch := ids, Mapping):
        name = require_output(batch, logprobs, "topk_kl_loss", _FORMS)
        targets = Targets(student_logits, batch, name + TopK.suffixes[1], mask)
        ids, logprobs, tail = (targets.field(name + suffix) for suffix in TopK.suffixes)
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
    if is_found(chosen >= student.shape[-1], "the teacher names a class that the student lacks"):
        largest = int(chosen.max())
        raise SchemaError(
            f"the student has {student.shape[-1]} classes, but the teacher names class {largest}, "
            f"so has {largest + 1} or more; they need one vocabulary"
        )
    # The floor is finite, since the gradient of a log-sum-exp over nothing is NaN.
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
    """Zero the masked values before any arithmetic, so that NaN in padding reaches no gradient."""
    return values if mask is None else values.masked_fill(~mask[..., None], 0)


def _log_softmax(logits: Tensor, temperature: float | Tensor, mask: Tensor | None) -> Tensor:
    wide = logits if logits.element_size() == 8 else logits.float()
    return (_masked(wide, mask) / temperature).log_softmax(-1)


def _terms(teacher: Tensor, student: Tensor) -> Tensor:
    """Return each class's KL term from log probabilities, and 0 where the teacher's mass is 0."""
    mass = teacher.exp()
    return mass * (teacher - student).masked_fill(mass == 0, 0)


def _reduced(losses: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    losses = losses if mask is None else losses.masked_fill(~mask, 0)
    if one_of("reduction", reduction, ("mean", "sum", "none")) == "none":
        return losses
    count = max(losses.numel(), 1) if mask is None else mask.sum().clamp(min=1)
    return losses.sum() / count if reduction == "mean" else losses.sum()

"""`TopK` reduces logits to their k likeliest classes and the probability of the rest."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, SchemaError
from raydata_feed.primitives.arguments import whole_number

SUFFIXES = ("_ids", "_logprobs", "_tail")
TEMPERATURE = "_temperature"
"""The field with this suffix tells the losses the temperature. Caches do not store it."""
_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class TopK:
    """This form of a teacher's output keeps only the k likeliest classes of its logits.

    Pass it in a teacher's `outputs`, and train on it with `rf.losses.topk_kl_loss`. An output `x`,
    with the classes on its last axis, then becomes three fields. With p = softmax(x / temperature),
    `x_ids` has the k likeliest classes as int32, likeliest first; `x_logprobs` has log p of each;
    and `x_tail` is the log of the remaining probability. `Feed.distill` also adds `x_temperature`,
    which holds the temperature for the loss to read.

    Args:
        k: The number of classes to keep.
        temperature: The number by which the logits are divided before the softmax.

    Raises:
        ArgumentError: `k` is no whole number from 1 up, or `temperature` is not above 0.
        SchemaError: When the teacher runs, the output has no axis of classes, has fewer than `k`
            classes, or has NaN.

    Example:
        >>> def load():
        ...     return lambda batch: {"logits": batch["x"]}
        >>> teacher = rf.Teacher(load, ["x"], version=1, outputs={"logits": rf.TopK(2)})
        >>> scored = teacher({"x": np.log([[0.1, 0.6, 0.3]])})
        >>> print(scored["logits_ids"], np.exp(scored["logits_logprobs"]).round(2))
        [[1 2]] [[0.6 0.3]]
    """

    k: int
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < math.inf):
            raise ArgumentError(f"temperature must be above 0, not {self.temperature!r}")
        # Caches are keyed on the repr, so a temperature of 2 must print as one of 2.0 does.
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        object.__setattr__(self, "temperature", float(self.temperature))


def top_k(logits: Any, form: TopK, what: str) -> tuple[Array, Array, Array]:
    """Return the ids, the log probabilities and the tail of logits, as `TopK` describes them.

    A tensor is reduced on its own device, so that only the small result is copied from it.
    """
    is_tensor = hasattr(logits, "topk")
    if not is_tensor:
        logits = np.asarray(logits)
    if logits.ndim < 2 or not (is_tensor or logits.dtype.kind in "iuf"):
        raise SchemaError(f"{form} needs numbers with an axis of classes, which {what} lacks")
    *rows, classes = logits.shape
    if form.k > classes:
        raise SchemaError(f"{form} asks for {form.k} classes, but {what} has only {classes}")
    flat, step = logits.reshape(-1, classes), max(_LOGITS_AT_ONCE // classes, 1)
    reduce = _with_torch if is_tensor else _with_numpy
    parts = [reduce(flat[at : at + step], form) for at in range(0, max(len(flat), 1), step)]
    ids, top, rest = (np.concatenate(each) for each in zip(*parts, strict=True))
    with np.errstate(invalid="ignore"):
        top, rest = top.astype(np.float64), rest.astype(np.float64)
        total = np.logaddexp(np.logaddexp.reduce(top, axis=1), rest)
    if not np.isfinite(total).all():
        raise SchemaError(
            f"{what} has NaN, or logits with no finite largest, so {form} has no answer"
        )
    with np.errstate(over="ignore"):
        return (
            ids.astype(np.int32).reshape(*rows, form.k),
            (top - total[:, None]).astype(np.float32).reshape(*rows, form.k),
            (rest - total).astype(np.float32).reshape(rows),
        )


def _with_torch(logits: Any, form: TopK) -> tuple[Array, ...]:
    """Return the top classes' ids, their scaled logits, and the log-sum-exp of the other classes.

    The others are summed directly, since one minus the probability of the top classes rounds to 0
    for a confident teacher.
    """
    scaled = (logits if logits.element_size() == 8 else logits.float()) / form.temperature
    top, ids = scaled.topk(form.k, dim=1)
    rest = scaled.scatter_(1, ids, -math.inf).logsumexp(dim=1)
    return tuple(map(as_array, (ids, top, rest)))


def _with_numpy(logits: Array, form: TopK) -> tuple[Array, ...]:
    scaled = logits.astype(np.result_type(logits.dtype, np.float32)) / form.temperature
    ids = np.argpartition(scaled, -form.k, axis=1)[:, -form.k :]
    top = np.take_along_axis(scaled, ids, axis=1)
    order = np.argsort(-top, axis=1, kind="stable")
    np.put_along_axis(scaled, ids, -np.inf, axis=1)
    largest = scaled.max(axis=1, keepdims=True)
    largest[np.isinf(largest)] = 0
    with np.errstate(divide="ignore", over="ignore"):
        scaled -= largest
        rest = np.log(np.exp(scaled, out=scaled).sum(axis=1)) + largest[:, 0]
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(top, order, axis=1), rest

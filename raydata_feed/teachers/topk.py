"""`TopK`: logits as their k likeliest classes and the mass of the rest."""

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
"""The suffix of a field that tells the losses the temperature. Caches do not store it."""
_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class TopK:
    """As the form of output `x`, it gives three fields in place of the logits on its last axis.

    With p = softmax(x / temperature): `x_ids` are the k likeliest classes as int32, likeliest
    first; `x_logprobs` is log p of each; and `x_tail` is the log of the remaining mass. `distill`
    also adds `x_temperature`, with the temperature once for each row, which the loss reads.
    """

    k: int
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < math.inf):
            raise ArgumentError(f"temperature must be above 0, not {self.temperature!r}")
        # One spelling, since the cache is keyed on it.
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        object.__setattr__(self, "temperature", float(self.temperature))


def top_k(logits: Any, form: TopK, what: str) -> tuple[Array, Array, Array]:
    """A tensor is reduced on its own device, so that only the small form is copied from it."""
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
    """The ids, their scaled logits, and the log-sum-exp of the others.

    That is summed anew, since one minus the mass of the k rounds to 0 for a sure teacher.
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

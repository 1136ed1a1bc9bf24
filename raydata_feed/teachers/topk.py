"""`TopK` reduces logits to their k likeliest classes and the probability of the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import one_of, whole_number
from raydata_feed.teachers.logits import Logits, is_tensor, log_sum_exp, scaled
from raydata_feed.teachers.reduction import Distribution


@dataclass(frozen=True)
class TopK(Distribution):
    """This form of a teacher's output keeps only the k likeliest classes of its logits.

    Pass it in a teacher's `outputs`, and train on it with `rf.losses.topk_kl_loss`. An output `x`,
    with the classes on its last axis, then becomes three fields. With p = softmax(x / temperature),
    `x_ids` has the k likeliest classes, likeliest first; `x_logprobs` has log p of each; and
    `x_tail` is the log of the remaining probability. `Feed.distill` also adds `x_temperature` and
    `x_classes`, the teacher's number of classes, for the loss to read.

    Args:
        k: The number of classes to keep.
        temperature: The number by which the logits are divided before the softmax.
        dtype: The type of `x_logprobs`. With "float32" the ids are int32. With "float16" they are
            uint16 if there are at most 65,536 classes, and a cache compresses its entries.

    Raises:
        ArgumentError: `k` is no whole number from 1 up, `temperature` is not above 0, or `dtype` is
            neither of the two.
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
    dtype: Literal["float32", "float16"] = field(default="float32", kw_only=True)

    suffixes: ClassVar[tuple[str, ...]] = ("_ids", "_logprobs", "_tail")

    def __post_init__(self) -> None:
        super().__post_init__()
        name = str(getattr(self.dtype, "__name__", self.dtype)).removeprefix("torch.")
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        object.__setattr__(self, "dtype", one_of("TopK dtype", name, ("float32", "float16")))

    def __repr__(self) -> str:
        """Name the dtype only if it is not the default, since caches are keyed on this."""
        dtype = f", dtype={self.dtype!r}" * self._is_compact
        return f"TopK(k={self.k}, temperature={self.temperature}{dtype})"

    @property
    def _is_compact(self) -> bool:
        return self.dtype == "float16"

    def _context(self, logits: Logits, rows: Block, what: str) -> None:
        if self.k > logits.classes:
            raise SchemaError(
                f"{self} asks for {self.k} classes, but {what} has only {logits.classes}"
            )

    def _of_piece(self, logits: Any, context: None) -> Sequence[Any]:
        """Return the top classes' ids, their scaled logits, and the log-sum-exp of the others.

        The others are summed directly, since one minus the probability of the top classes rounds
        to 0 for a confident teacher.
        """
        logits = scaled(logits, self.temperature)
        if is_tensor(logits):
            top, ids = logits.topk(self.k, dim=1)
            logits.scatter_(1, ids, -math.inf)
        else:
            ids = np.argpartition(logits, -self.k, axis=1)[:, -self.k :]
            order = np.argsort(-np.take_along_axis(logits, ids, 1), axis=1, kind="stable")
            ids = np.take_along_axis(ids, order, 1)
            top = np.take_along_axis(logits, ids, 1)
            np.put_along_axis(logits, ids, -np.inf, 1)
        return ids, top, log_sum_exp(logits)

    def _fields(self, parts: Sequence[Array], classes: int) -> Sequence[Array]:
        ids, top, rest = parts[0], parts[1].astype(np.float64), parts[2].astype(np.float64)
        total = np.logaddexp(log_sum_exp(top.copy()), rest)
        with np.errstate(over="ignore"):
            return (
                ids.astype(self._id_type(classes)),
                (top - total[:, None]).astype(self.dtype),
                (rest - total).astype(np.float32),
            )

"""`NextToken` reduces a language model's logits to the log probability of the text itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Nested
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.teachers.logits import Layout, Logits, log_sum_exp, on_device_of, scaled
from raydata_feed.teachers.reduction import Reduction
from raydata_feed.teachers.tokens import ATTENTION_MASK

_NONE = -1


@dataclass(frozen=True)
class NextToken(Reduction):
    """This form of a language model's logits keeps the log probability of the token that follows.

    An output `x` becomes the float32 field `x_logprob`. Position t holds log p(token t + 1), as
    predicted at token t. The last token of a row or segment has 0, and so does padding, so the sum
    of a row is the log probability of all its tokens but the first.

    Args:
        tokens: The name of the teacher's input that holds the token ids. It is needed only if the
            model is your own, and several inputs could be the ids.

    Raises:
        ArgumentError: `tokens` is no name.
        SchemaError: When the teacher runs, the output has no logits for each token of an input, has
            NaN, or lacks the class of a token.

    Example:
        >>> def load():
        ...     logits = np.log([[0.9, 0.1], [0.5, 0.5]])
        ...     return lambda batch: {"logits": logits[batch["ids"]]}
        >>> teacher = rf.Teacher(load, ["ids"], version=1, outputs={"logits": rf.NextToken()})
        >>> print(np.exp(teacher({"ids": np.array([[0, 1, 1]])})["logits_logprob"]).round(2))
        [[0.1 0.5 1. ]]
    """

    tokens: str | None = field(default=None, kw_only=True)

    suffixes: ClassVar[tuple[str, ...]] = ("_logprob",)

    def __post_init__(self) -> None:
        if not isinstance(self.tokens, str | None):
            raise ArgumentTypeError(f"tokens must be the name of an input, not {self.tokens!r}")

    def __repr__(self) -> str:
        return "NextToken()" if self.tokens is None else f"NextToken(tokens={self.tokens!r})"

    def _context(self, logits: Logits, rows: Block, what: str) -> Array:
        """Return the token that follows each position, or `_NONE`."""
        layout, ids = logits.layout, logits.token_ids
        # A model that marks its padding has read the masks among its inputs itself.
        inputs = _per_position(rows, layout) if layout.is_position is None else {}
        if ids is None or self.tokens in inputs:
            ids = inputs[self._input_among(inputs, what)]
        following = np.roll(ids.astype(np.int64).reshape(-1), -1)
        is_followed = _is_followed(layout, inputs)
        if (wrong := is_followed & ((following < 0) | (following >= logits.classes))).any():
            raise SchemaError(
                f"row {rows.ids[layout.row_of(int(wrong.argmax()))]} has the token "
                f"{following[wrong][0]}, but {what} has {logits.classes} classes; they need one "
                "vocabulary"
            )
        return np.where(is_followed, following, _NONE)

    def _input_among(self, inputs: dict[str, Array], what: str) -> str:
        names = [name for name, values in inputs.items() if values.dtype.kind in "iu"]
        if self.tokens is None:
            others = (*PACK_FIELDS, "token_type_ids", "position_ids")
            names = [name for name in names if name not in others and not name.endswith("mask")]
        else:
            names = [name for name in names if name == self.tokens]
        if len(names) != 1:
            found = f"{names} all are" if names else "none is"
            raise SchemaError(
                f"{self} needs the one input that is a token id for each set of logits in {what}, "
                f'but {found}; return logits for each token, and name the ids as tokens="ids"'
            )
        return names[0]

    def _of_piece(self, logits: Any, context: Array) -> Sequence[Any]:
        logits, positions = scaled(logits, 1), np.arange(len(context))
        own = logits[on_device_of(logits, positions), on_device_of(logits, context.clip(min=0))]
        return own - log_sum_exp(logits), context

    def _fields(self, parts: Sequence[Array], classes: int) -> Sequence[Array]:
        logprobs, following = parts
        return [np.where(following == _NONE, 0, logprobs).astype(np.float32)]


def _per_position(rows: Block, layout: Layout) -> dict[str, Array]:
    """Return the inputs that have one number for each position, flattened."""
    found = {}
    for name, column in rows.columns.items():
        values: Any = column
        bounds = None
        if isinstance(column, Nested) and column.kind == "sequence":
            values, bounds = column.items, column.offsets
        elif isinstance(column, np.ndarray) and column.ndim == 2:
            values, bounds = column.reshape(-1), np.arange(len(column) + 1) * column.shape[1]
        if getattr(values, "ndim", 0) == 1 and np.array_equal(bounds, layout.bounds):  # type: ignore[arg-type]
            found[name] = values
    return found


def _is_followed(layout: Layout, inputs: dict[str, Array]) -> Array:
    """Return whether each position holds a token, and the next holds one of the same sequence."""
    bounds = layout.bounds
    is_followed = np.ones(bounds[-1], bool)
    is_followed[bounds[bounds > 0] - 1] = False
    for name, values in inputs.items():
        following = np.roll(values, -1)
        if ATTENTION_MASK.fullmatch(name):
            is_followed &= (values != 0) & (following != 0)
        elif name == "segment_ids":
            is_followed &= (values != 0) & (following == values)
        elif name in ("positions", "position_ids"):
            is_followed &= following == values + 1
    return is_followed

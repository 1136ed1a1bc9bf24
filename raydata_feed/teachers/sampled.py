"""`Sampled` reduces logits to a few classes that are drawn from their distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.formats import segments
from raydata_feed.formats.rows import encode_rows
from raydata_feed.plan.keys import KeyPurpose, key_of, keys_of
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.teachers.logits import Logits, is_tensor, largest, on_device_of, scaled
from raydata_feed.teachers.reduction import Distribution

_LEVELS = 3
_DRAWS_AT_ONCE = 256


@dataclass(frozen=True)
class Sampled(Distribution):
    """This form of a teacher's output keeps n classes that are drawn from its distribution.

    Pass it in a teacher's `outputs`, and train on it with `rf.losses.sampled_kl_loss`. Unlike that
    of a `TopK`, its gradient equals the full logits' on average (Anshumann et al., 2025, "Sparse
    Logit Sampling").

    The classes are drawn with replacement from softmax(x / temperature), where the output `x` has
    the classes on its last axis. They become two fields of width n. `x_ids` has the distinct
    classes in rising order, and `x_counts` has how often each was drawn. Both are filled up with
    zeros, and have the narrowest types that hold them. `Feed.distill` also adds `x_temperature` and
    `x_classes`, the teacher's number of classes, for the loss to read.

    The draws follow from the seed and the content of the row's inputs. So a row gets the same ones
    in every epoch, with or without a cache.

    Args:
        n: The number of draws for each set of logits, at most 65,535.
        temperature: The number by which the logits are divided before the softmax.
        seed: Another seed gives other draws.

    Raises:
        ArgumentError: `n` or `seed` is no whole number in its range, or `temperature` is not
            above 0.
        SchemaError: When the teacher runs, the output has no axis of classes, or has NaN.

    Example:
        >>> def load():
        ...     return lambda batch: {"logits": batch["x"]}
        >>> teacher = rf.Teacher(load, ["x"], version=1, outputs={"logits": rf.Sampled(4)})
        >>> scored = teacher({"x": np.array([[0.0, 0.0, 50.0]])})
        >>> print(scored["logits_ids"], scored["logits_counts"])
        [[2 0 0 0]] [[4 0 0 0]]
    """

    n: int
    temperature: float = 1.0
    seed: int = 0

    suffixes: ClassVar[tuple[str, ...]] = ("_ids", "_counts")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n", whole_number("n", self.n, 1, bits=16))
        object.__setattr__(self, "seed", whole_number("seed", self.seed))

    def _context(self, logits: Logits, rows: Block, what: str) -> Array:
        """Return a key for each position, from its row's content and its place in that row."""
        contents = segments.keys_of(encode_rows(rows.columns))[:, 0].view(np.int64)
        keys = keys_of(key_of(KeyPurpose.CLASSES, self.seed), contents)
        bounds = logits.layout.bounds
        lengths = np.diff(bounds)
        return keys_of(keys.repeat(lengths), np.arange(bounds[-1]) - bounds[:-1].repeat(lengths))

    def _of_piece(self, logits: Any, context: Array) -> Sequence[Any]:
        tree = _tree_of(scaled(logits, self.temperature))
        parts = (
            range(start, min(start + _DRAWS_AT_ONCE, self.n))
            for start in range(0, self.n, _DRAWS_AT_ONCE)
        )
        return [_drawn(tree, _uniform(context, draws)) for draws in parts]

    def _fields(self, parts: Sequence[Array], classes: int) -> Sequence[Array]:
        # On a GPU, rounding in a cumulative sum can pick a leaf that lies past the classes.
        drawn = np.sort(np.hstack(parts), axis=1).clip(max=classes - 1)
        is_first = np.diff(drawn, axis=1, prepend=-1) != 0
        is_kept = np.arange(self.n) < is_first.sum(axis=1, keepdims=True)
        ids: Array = np.zeros(drawn.shape, self._id_type(classes))
        counts = np.zeros(drawn.shape, np.min_scalar_type(self.n))
        ids[is_kept] = drawn[is_first]
        counts[is_kept] = np.diff(np.flatnonzero(is_first), append=drawn.size)
        return ids, counts


def _tree_of(logits: Any) -> list[Any]:
    """Return the levels of a tree whose leaves are the classes' weights, and whose nodes are sums.

    Each level has the shape (positions, parents, children), and the root's comes first. One
    cumulative sum over all classes would lose the unlikely ones to rounding. It would also let the
    last digits of the logits, which follow the other rows of a call, change many draws.
    """
    positions, classes = logits.shape
    children = next(width for width in count(1) if width**_LEVELS >= classes)
    logits -= largest(logits)[:, None]
    shape = (positions, children**_LEVELS)
    weights = logits.new_zeros(shape) if is_tensor(logits) else np.zeros(shape, logits.dtype)
    weights[:, :classes] = logits.exp_() if is_tensor(logits) else np.exp(logits, out=logits)
    levels: list[Any] = []
    for level in reversed(range(_LEVELS)):
        levels.insert(0, weights.reshape(positions, children**level, children))
        weights = levels[0].sum(-1)
    return levels


def _uniform(keys: Array, draws: range) -> Array:
    """Return numbers above 0 and up to 1, in the shape (levels, positions, draws, 1)."""
    numbers = np.array(draws) * _LEVELS + np.arange(_LEVELS)[:, None, None]
    bits = keys_of(keys[:, None], numbers) >> np.uint64(40)
    return (bits[..., None].astype(np.float32) + 1) / 2**24


def _drawn(tree: list[Any], uniform: Array) -> Any:
    """Walk from the root to a leaf for each draw, and return the leaves' numbers."""
    positions = on_device_of(tree[0], np.arange(len(tree[0]))[:, None])
    nodes = positions * 0
    for level, shares in zip(tree, on_device_of(tree[0], uniform), strict=True):
        totals = level[positions, nodes].cumsum(-1)
        nodes = nodes * level.shape[-1] + (totals < shares * totals[..., -1:]).sum(-1)
    return nodes

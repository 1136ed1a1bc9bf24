"""The core of all losses, which applies a formula to a few positions at a time.

A piece is as many positions as make an efficient product with an output layer. The formula gets a
smaller part of that, since it makes several float32 copies of the logits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raydata_feed.errors import SchemaError
from raydata_feed.losses._layers import Layer, uncompiled

LOGITS_IN_PIECE = 2**26
LOGITS_IN_PART = {"cpu": 2**20, "other": 2**23}
"""A CPU's part fits its cache, and a GPU's is large enough to hide the launch of each kernel."""

Gradients = list[Tensor | None]
"""These are for the student's values, and for the weight and the bias of its output layer."""


class Logits:
    """These are a model's logits, given as they are or as hidden states and an output layer."""

    def __init__(self, values: Tensor, layer: Layer, whose: str) -> None:
        if not values.ndim:
            raise SchemaError(f"{whose} logits are one number, but need an axis of classes")
        self.places, self.layer = values.shape[:-1], layer
        self.values = values.reshape(self.places.numel(), values.shape[-1])
        self.classes = width = values.shape[-1]
        wanted = getattr(layer.projection, "in_features", width)
        if wanted != width:
            raise SchemaError(
                f"{whose} output layer takes hidden states of width {wanted}, but got {width}; "
                "with an output layer, pass the last hidden states and not the logits"
            )
        if layer.linear is not None:
            self.classes = len(layer.linear.weight)
        elif layer.projection is not None:
            with torch.no_grad(), _autocast_of(values)():
                self.classes = layer.project(values.new_zeros(1, width)).shape[-1]


def in_pieces(
    formula: Callable[..., Tensor],
    models: Sequence[Logits],
    targets: Sequence[Tensor],
    counted: Tensor,
    *,
    is_summed: bool,
) -> Tensor:
    """Return `formula(*logits of the models, *targets)` for each position, or the sum of those.

    The student is the first model, and no other gets a gradient. All tensors have the positions on
    their first axis. A position that is not counted gives 0, and the formula never sees what the
    models have there.
    """
    student, widest = models[0], max(1, *(each.classes for each in models))
    part = max(LOGITS_IN_PART["cpu" if counted.is_cpu else "other"] // widest, 1)
    has_layer = any(each.layer.projection is not None for each in models)
    piece = _rounded(max(LOGITS_IN_PIECE // widest, 1)) if has_layer else part
    autocast = _autocast_of(counted) if has_layer else nullcontext
    plan = _Plan(formula, [each.layer for each in models], piece, part, is_summed, autocast)
    others = [counted, *(each.values.detach() for each in models[1:]), *targets]
    # The compiler fuses a formula on whole logits, and `torch.func` can follow only autograd.
    is_fused = torch.compiler.is_compiling() and not has_layer
    if is_fused or len(counted) <= part or torch._C._are_functorch_transforms_active():
        return plan.result(plan.whole(others, student.values))
    return uncompiled(_piece_by_piece, plan, others, student.values)


def _piece_by_piece(plan: _Plan, others: list[Tensor], values: Tensor) -> Tensor:
    linear = plan.layers[0].linear
    is_opaque = linear is None and plan.layers[0].projection is not None
    if is_opaque or any(each.requires_grad for each in others):
        # Only autograd can derive an unknown layer or a learned temperature, so each piece is
        # computed twice. The formula then gets whole pieces, so they are smaller.
        piece = -(-plan.piece // 2)
        pieces = zip(_slices(len(values), piece), torch.split(values, piece), strict=True)
        losses = [
            checkpoint(partial(plan.whole, _cut(others, rows)), each, use_reentrant=False)
            for rows, each in pieces
        ]
        return plan.result(torch.cat(losses))
    own = values, *((None, None) if linear is None else (linear.weight, linear.bias))
    if torch.is_grad_enabled():
        return _InPieces.apply(plan, others, *own)  # type: ignore[no-any-return,no-untyped-call]
    return plan.result(plan.run(others, own, (False, False, False))[0])


@dataclass(frozen=True)
class _Plan:
    """In its methods, `others` are the mask, the teacher's values if any, and then the targets."""

    formula: Callable[..., Tensor]
    layers: list[Layer]
    piece: int
    part: int
    is_summed: bool
    autocast: Callable[[], AbstractContextManager[Any]]

    def result(self, losses: Tensor) -> Tensor:
        return losses.sum() if self.is_summed else losses

    def whole(self, others: list[Tensor], values: Tensor) -> Tensor:
        """Return the losses of all these positions at once, and leave the gradients to autograd."""
        with self.autocast():
            projected = self.layers[0].project(_masked(values, others[0]))
            return self._losses(projected, self._projected(others))

    def run(
        self,
        others: list[Tensor],
        own: Sequence[Any],
        needs: Sequence[bool],
        upstream: Tensor | None = None,
    ) -> tuple[Tensor, Gradients]:
        """Return the losses, and the needed gradients of their sum, weighted by `upstream`."""
        values, weight, bias = own
        gradients: Gradients = [torch.empty_like(values) if needs[0] else None]
        for each, is_needed in zip(own[1:], needs[1:], strict=True):
            gradients.append(torch.zeros_like(each, dtype=_wide(each)) if is_needed else None)
        if weight is not None:
            dtype = self.dtype_of(weight)
            weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            buffer = weight.new_empty(min(self.piece, len(values)), len(weight))
        # Small results that were kept one by one would fragment the heap, and double its size.
        losses = values.new_empty(len(values), dtype=_wide(values if weight is None else weight))
        for rows in _slices(len(values), self.piece):
            logits = _masked(values[rows], others[0][rows])
            if weight is not None:
                hidden, logits = logits.to(dtype), buffer[: len(logits)]
                product = torch.mm if bias is None else partial(torch.addmm, bias)
                product(hidden, weight.T, out=logits)
            weights = None if upstream is None else upstream[rows]
            losses[rows] = self._of_piece(logits, _cut(others, rows), any(needs), weights)
            if gradients[0] is not None:
                gradients[0][rows] = logits if weight is None else logits @ weight
            if gradients[1] is not None:
                _add_product(gradients[1], logits.T, hidden)
            if gradients[2] is not None:
                gradients[2] += logits.sum(0, dtype=gradients[2].dtype)
        return losses, gradients

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        """Return the type in which an output layer of that weight would compute."""
        with self.autocast():
            return torch.nn.functional.linear(weight[:0], weight[:0]).dtype

    def _of_piece(
        self, logits: Tensor, others: list[Tensor], is_derived: bool, weights: Tensor | None
    ) -> Tensor:
        """Return a piece's losses. If `is_derived`, the logits become their gradient."""
        with self.autocast():
            others = self._projected(others)
        losses = logits.new_empty(len(logits), dtype=_wide(logits))
        # The caller's hooks, such as those of a checkpoint, must not see these brief graphs.
        kept = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.set_grad_enabled(is_derived), kept:
            for rows in _slices(len(logits), self.part):
                part = logits[rows].detach().requires_grad_(is_derived)
                each = self._losses(part, _cut(others, rows))
                if is_derived:
                    upstream = torch.ones_like(each) if weights is None else weights[rows]
                    logits[rows] = torch.autograd.grad(each, part, upstream)[0]
                losses[rows] = each.detach()
        return losses

    def _projected(self, others: list[Tensor]) -> list[Tensor]:
        """Apply the teacher's output layer, if there is one."""
        if len(self.layers) == 1 or self.layers[1].projection is None:
            return others
        counted, teacher, *targets = others
        with torch.no_grad():
            return [counted, self.layers[1].project(_masked(teacher, counted)), *targets]

    def _losses(self, projected: Tensor, others: list[Tensor]) -> Tensor:
        counted, *given = others
        given = [projected, *given]
        if len(self.layers) > 1 and self.layers[1].projection is None:
            given[1] = _masked(given[1], counted)  # A copy of only a part is small.
        logits = [layer.finish(each) for layer, each in zip(self.layers, given, strict=False)]
        return self.formula(*logits, *given[len(logits) :]).masked_fill(~counted, 0)


class _InPieces(torch.autograd.Function):
    """This finds the gradients along with the losses where it can, so that nothing is redone.

    The backward pass then only scales them. It computes the logits again if a layer is trained on
    losses that are weighted one by one, in float16, which needs the caller's scale beforehand, and
    when it runs for a second time.
    """

    @staticmethod
    def forward(ctx: Any, plan: _Plan, others: list[Tensor], *own: Any) -> Tensor:
        values, weight, _ = own
        needs = ctx.needs_input_grad[2:]
        dtype = values.dtype if weight is None else plan.dtype_of(weight)
        is_early = dtype != torch.float16 and (plan.is_summed or not any(needs[1:]))
        losses, gradients = plan.run(others, own, needs if is_early else (False, False, False))
        ctx.plan, ctx.gradients = plan, gradients if is_early else None
        # Autograd frees what it has saved as soon as it can, but saves nothing of inference mode.
        ctx.unsaved = [
            each if each is not None and each.is_inference() else None for each in (*own, *others)
        ]
        ctx.save_for_backward(
            *(
                each if held is None else None
                for each, held in zip((*own, *others), ctx.unsaved, strict=True)
            )
        )
        return plan.result(losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan, needs = ctx.plan, ctx.needs_input_grad[2:]
        pairs = zip(ctx.saved_tensors, ctx.unsaved, strict=True)
        saved = [each if held is None else held for each, held in pairs]
        own, others = saved[:3], saved[3:]
        weights = upstream.expand(len(own[0]))
        gradients, ctx.gradients = ctx.gradients, None
        if torch.is_grad_enabled():  # The caller wants to differentiate the gradients too.
            wanted = [each for each, is_needed in zip(own, needs, strict=True) if is_needed]
            losses = plan.whole(others, own[0])
            found = iter(torch.autograd.grad(losses, wanted, weights, create_graph=True))
            return None, None, *(next(found) if is_needed else None for is_needed in needs)
        if gradients is None:
            return None, None, *plan.run(others, own, needs, weights)[1]
        if gradients[0] is not None:
            for rows in _slices(len(weights), plan.piece):
                gradients[0][rows].mul_(weights[rows, None])
        scaled = (None if each is None else each.mul_(upstream) for each in gradients[1:])
        return None, None, gradients[0], *scaled


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product of matrices to a total, which may be of a wider type, with no copy of it."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    for rows in _slices(len(total), max(LOGITS_IN_PART["other"] // total.shape[1], 1)):
        total[rows] += left[rows] @ right


def _autocast_of(tensor: Tensor) -> Callable[[], AbstractContextManager[Any]]:
    """Return a maker of the present autocast state, which the backward pass lacks by itself."""
    kind = tensor.device.type
    if not torch.amp.autocast_mode.is_autocast_available(kind):
        return nullcontext
    state = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    # With a cached cast of a weight, its gradients would be summed in 16 bits.
    return partial(torch.autocast, kind, *state, cache_enabled=False)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _rounded(positions: int) -> int:
    """Round down to a size that matrix products are fast at."""
    return positions // 32 * 32 or positions


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(at, at + step) for at in range(0, length, step))


def _cut(tensors: list[Tensor], rows: slice) -> list[Tensor]:
    return [each[rows] for each in tensors]


def _masked(values: Tensor, counted: Tensor) -> Tensor:
    """Zero the masked values before any arithmetic, so that NaN in padding reaches no gradient."""
    return values.masked_fill(~counted[:, None], 0)

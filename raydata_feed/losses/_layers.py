"""What `output_layer=` names, as a projection to logits and the scale and cap that follow it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.huggingface._output_layer import OutputLayer, output_layer_of, scaled_and_capped

_Result = TypeVar("_Result")
_ENDINGS: WeakKeyDictionary[nn.Module, tuple[float, float | None]] = WeakKeyDictionary()
"""This has the scale and the cap of each bare layer whose model has been looked for."""


@dataclass(frozen=True)
class Layer:
    """This turns what the caller gave into logits. With no projection, those are logits already."""

    projection: Callable[[Tensor], Tensor] | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def linear(self) -> nn.Linear | None:
        """Return the projection, if calling it does no more than apply its weight and bias."""
        own = self.projection
        if type(own) is not nn.Linear or type(own.weight) is not nn.Parameter:
            return None
        hooks = own._forward_hooks, own._forward_pre_hooks, own._backward_hooks
        return None if any(hooks) or own._backward_pre_hooks or "forward" in vars(own) else own

    def project(self, values: Tensor) -> Tensor:
        weight = getattr(self.projection, "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1:
            values = values.to(weight.dtype)  # A cache may hold hidden states in another type.
        return values if self.projection is None else self.projection(values)

    def finish(self, projected: Tensor) -> Tensor:
        """Return the logits, in 32 bits or more."""
        logits = projected if projected.dtype == torch.float64 else projected.float()
        return scaled_and_capped(logits, self.scale, self.cap)


def uncompiled(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call the function, and keep `torch.compile` out of it.

    As a decorator, `torch.compiler.disable` would make every program import the compiler.
    """
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function(*arguments)


def layer_of(given: Any, argument: str) -> Layer:
    """Return the layer of a callable, a module or a Hugging Face model, or of None for logits."""
    return Layer() if given is None else uncompiled(_layer_of, given, argument)


def _layer_of(given: Any, argument: str) -> Layer:
    if not callable(given):
        raise ArgumentTypeError(
            f"{argument} is a {type(given).__name__}; pass a Hugging Face model, or the module or "
            "function that turns hidden states into logits"
        )
    inner = getattr(given, "module", given)  # Where DDP and its like keep a model.
    if hasattr(inner, "get_output_embeddings"):
        # PEFT and torch.compile hand out the methods of the model that they wrap.
        given = output_layer_of(inner.get_output_embeddings.__self__)
    if isinstance(given, OutputLayer):
        return Layer(given.linear, given.scale, given.cap)
    if isinstance(given, nn.Module) and hasattr(given, "weight"):
        if given not in _ENDINGS:
            _ENDINGS[given] = _ending_of(given, argument)
        return Layer(given, *_ENDINGS[given])
    return Layer(given)


def _ending_of(layer: nn.Module, argument: str) -> tuple[float, float | None]:
    """Return the scale and cap that follow a bare layer in the Hugging Face model that it ends.

    A layer does not know its model, so the model is looked for among all living objects.
    """
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return 1.0, None
    models = [each for each in gc.get_objects() if modeling.PreTrainedModel in type(each).__mro__]
    # One whose construction has failed may lack its modules.
    owners = [each for each in models if "_modules" in vars(each) and layer in each.modules()]
    ended = [output_layer_of(each) for each in owners if each.get_output_embeddings() is layer]
    endings = {(each.scale, each.cap) for each in ended}
    is_orphan = not owners and any(hasattr(each, "_is_hf_initialized") for each in layer.modules())
    if is_orphan or len(endings) > 1:
        raise ArgumentError(
            f"{argument} comes from a Hugging Face model, which may cap or scale its logits, but "
            f"{'that model is gone' if is_orphan else 'several models that differ hold it'}; pass "
            "the model, or a function that gives its logits, such as `lambda hidden: layer(hidden)`"
        )
    return endings.pop() if endings else (1.0, None)

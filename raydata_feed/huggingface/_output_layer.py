"""`OutputLayer` turns a causal language model's last hidden states into its own logits.

Some models scale or cap the result of their last linear layer, each under other names in its
config. So both numbers are measured, by giving that layer's place to known values for one call.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from raydata_feed.errors import ArgumentError

_TINY, _HUGE = 2.0**-12, 2.0**40
_measured: weakref.WeakKeyDictionary[Any, tuple[float, float | None]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class OutputLayer:
    """The logits are `cap * tanh(scale * linear(hidden) / cap)`, or with no cap just scaled."""

    linear: Any
    scale: float
    cap: float | None

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return scaled_and_capped(self.linear(hidden), self.scale, self.cap)


def scaled_and_capped(projected: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    """Return the logits, given the result of the linear layer."""
    logits = projected if scale == 1 else projected * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


def output_layer_of(model: Any) -> OutputLayer:
    """Return the model's output layer, or raise if its logits are more than such a layer gives."""
    linear = model.get_output_embeddings()
    if model not in _measured:
        try:
            _measured[model] = _scale_and_cap(model, linear)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"the logits of {type(model).__name__} are not just its output layer applied to "
                "its last hidden states, with a scale or a cap, so they cannot be computed in "
                "pieces; use its own logits"
            ) from error
    return OutputLayer(linear, *_measured[model])


def _scale_and_cap(model: Any, linear: Any) -> tuple[float, float | None]:
    """Measure the scale and the cap, or raise ValueError if they do not explain the logits."""
    seen: dict[str, torch.Tensor] = {}

    def known_values(_: Any, inputs: tuple[torch.Tensor, ...], made: torch.Tensor) -> torch.Tensor:
        values = torch.linspace(-90, 90, made.shape[-1], device=made.device).repeat(1, 3, 1)
        values[0, 0], values[0, 1] = _TINY, _HUGE
        seen.update(hidden=inputs[0], values=values.clone())
        return values

    ids = torch.arange(3, device=model.device)[None]
    with linear.register_forward_hook(known_values):
        result = _evaluated(model, lambda: model(ids, output_hidden_states=True, use_cache=False))
    logits, hidden = result.logits.float(), result.hidden_states[-1]
    if not seen or logits.shape != seen["values"].shape:
        raise ValueError("the layer was not called, or its result was cut")
    scale, largest = logits[0, 0, 0].item() / _TINY, logits[0, 1, 0].item()
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    cap = largest if largest < scale * _HUGE / 2 else None
    ours = scaled_and_capped(seen["values"], scale, cap).to(logits.device)
    is_last_state = torch.equal(hidden.to(seen["hidden"]), seen["hidden"])
    if not is_last_state or not torch.allclose(ours, logits, rtol=1e-5, atol=1e-7):
        raise ValueError("the model does more before or after the layer")
    return scale, cap


def _evaluated(model: Any, call: Callable[[], Any]) -> Any:
    """Make the call with no gradients and no dropout, which would use up random numbers."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            return call()
    finally:
        for module, mode in modes.items():
            module.training = mode

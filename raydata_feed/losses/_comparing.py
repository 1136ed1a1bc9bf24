"""Turn a loss's arguments into a formula and its targets, for each form of a teacher's output."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.losses._formulas import NOTHING, chosen_and_rest, divergence, log_softmax
from raydata_feed.losses._layers import layer_of
from raydata_feed.losses._pieces import Logits, in_pieces
from raydata_feed.losses._targets import FULL, SAMPLED, TOP_K, Targets, form_of, require_tensors
from raydata_feed.losses._vocabulary import Vocabulary
from raydata_feed.primitives.arguments import one_of


@dataclass(frozen=True)
class Call:
    """These are the arguments that all losses share. `beta` chooses the divergence."""

    loss: str
    beta: float
    student: Any
    temperature: float | None
    mask: Any
    reduction: str
    output_layer: Any
    vocab_size: int | None

    def __post_init__(self) -> None:
        one_of("reduction", self.reduction, ("mean", "sum", "none"))
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise ArgumentError(f"temperature must be above 0, not {self.temperature!r}")
        if not (isinstance(self.beta, Real) and 0 <= self.beta <= 1):
            raise ArgumentError(f"beta must be from 0 to 1, not {self.beta!r}")

    def against_logits(self, teacher: Any, name: Any, layer: Any, takes_top_k: bool) -> Tensor:
        """Return the loss against full logits, or against a batch's output in `TopK` form."""
        if isinstance(teacher, Mapping):
            forms = [FULL, TOP_K] if takes_top_k and layer is None else [FULL]
            if form_of(teacher, name, self.loss, forms) == TOP_K:
                return self.against_top_k(teacher, name, None)
            targets = Targets(self.student, teacher, name, self.mask)
            teacher = targets.field(name)
            places = _Places(self, targets.student, targets.mask(teacher), targets, name)
        elif name is not None:
            raise ArgumentTypeError(
                f"{self.loss} takes a name only after a batch; pass temperature= by name"
            )
        else:
            require_tensors(student_logits=self.student, teacher_logits=teacher)
            places = _Places(self, self.student, self.mask)
        theirs = Logits(teacher, layer_of(layer, "teacher_output_layer"), "the teacher's")
        places.require(teacher_logits=theirs.places)
        vocabulary, size = places.vocabulary, theirs.classes
        if size != vocabulary.classes:
            sizes = torch.tensor([size], device="cpu")
            places.require_sizes(sizes, torch.zeros_like(sizes))
        places.set_temperature(self.temperature)
        beta, shared = self.beta, min(vocabulary.classes, size)
        # The student's own padding classes would make the reverse KL infinite.
        own = shared if beta == 1 else vocabulary.classes

        def formula(student: Tensor, teacher: Tensor, temperature: Tensor, *rows: Tensor) -> Tensor:
            divisor = temperature[:, None]
            if shared < size:
                lacking = log_softmax(teacher, divisor)[:, shared:].exp().sum(-1)
                vocabulary.require_no_mass(lacking, places.size, lambda: rows[0])
            teacher = log_softmax(_first(teacher, shared), divisor)
            if shared < own:
                teacher = torch.nn.functional.pad(teacher, (0, own - shared), value=NOTHING)
            student = log_softmax(_first(student, own), divisor)
            return divergence(student, teacher, beta) * temperature**2

        rows = [places.rows()] if shared < size else []
        return places.reduced(formula, [places.temperatures, *rows], theirs)

    def against_top_k(self, ids: Any, logprobs: Any, tail: Any) -> Tensor:
        places, (ids, top, tail) = self._sparse(TOP_K, ids=ids, logprobs=logprobs, tail=tail)
        # Zeros are padding, since no distribution gives all its mass to one class and the rest.
        places.counted = places.counted & ((top[:, 0] != 0) | (tail != 0))
        ids, is_shared = places.checked(ids)
        teacher = torch.cat([top, tail[:, None]], -1)
        teacher = teacher.to(torch.promote_types(teacher.dtype, torch.float32))
        teacher = teacher.masked_fill(~places.counted[:, None], 0)
        places.require_no_mass((teacher[:, :-1].exp() * ~is_shared).sum(-1))
        teacher[:, :-1].masked_fill_(~is_shared, -math.inf)
        beta, classes = self.beta, places.vocabulary.classes

        def formula(
            student: Tensor, teacher: Tensor, ids: Tensor, is_shared: Tensor, temperature: Tensor
        ) -> Tensor:
            student = log_softmax(_first(student, classes), temperature[:, None])
            # Rounded probabilities no longer sum to 1, which would bias the loss.
            teacher = log_softmax(teacher.to(student.dtype))
            parts = chosen_and_rest(student, ids, is_shared)
            return divergence(parts, teacher, beta) * temperature**2

        return places.reduced(formula, [teacher, ids, is_shared, places.temperatures])

    def against_draws(self, ids: Any, counts: Any) -> Tensor:
        places, (ids, counts) = self._sparse(SAMPLED, ids=ids, counts=counts)
        counts = counts.float().masked_fill(~places.counted[:, None], 0)
        draws = counts.sum(-1)
        places.counted = draws > 0
        ids, is_shared = places.checked(ids.masked_fill(counts == 0, 0))
        counts = counts * is_shared
        # Even a padding class is drawn now and then, so a few draws prove nothing.
        places.require_no_mass((draws - counts.sum(-1) - 3) / draws.clamp(min=1))
        places.counted, classes = counts.any(-1), places.vocabulary.classes

        def formula(student: Tensor, ids: Tensor, counts: Tensor, temperature: Tensor) -> Tensor:
            student = log_softmax(_first(student, classes), temperature[:, None])
            shares = log_softmax(counts.to(student.dtype).log())
            return divergence(student.gather(-1, ids), shares, 0) * temperature**2

        return places.reduced(formula, [ids, counts, places.temperatures])

    def _sparse(self, form: str, **given: Any) -> tuple[_Places, list[Tensor]]:
        """Return the places, and a form's tensors with the places on one axis. The ids are first.

        `given` has the caller's tensors by their fields' suffixes, or else a batch and a name.
        """
        if isinstance(batch := given["ids"], Mapping):
            name = list(given.values())[1]
            form_of(batch, name, self.loss, [form])
            targets = Targets(self.student, batch, name + form, self.mask)
            given = {suffix: targets.field(f"{name}_{suffix}") for suffix in given}
            places = _Places(self, targets.student, targets.mask(), targets, name)
            kind = "TopK" if form == TOP_K else "Sampled"
            places.set_temperature(targets.temperature(name, self.temperature, kind))
            if (sizes := targets.classes(name)) is not None:
                places.require_sizes(*sizes)
        else:
            require_tensors(student_logits=self.student, **given)
            places = _Places(self, self.student, self.mask)
            places.set_temperature(self.temperature)
        (_, ids), (second, values), *others = given.items()
        if ids.shape != values.shape:
            raise SchemaError(
                f"ids has shape {tuple(ids.shape)}, but {second} {tuple(values.shape)}"
            )
        places.require(ids=ids.shape[:-1], **{key: each.shape for key, each in others})
        tensors = ids.long(), values, *(each for _, each in others)
        return places, [places.flat(each.detach()) for each in tensors]


class _Places:
    """This has what one call of a loss knows of each place, with the places on one axis."""

    temperatures: Tensor

    def __init__(
        self, call: Call, values: Tensor, mask: Any, targets: Targets | None = None, name: str = ""
    ) -> None:
        self._reduction, self._targets = call.reduction, targets
        self._student = Logits(values, layer_of(call.output_layer, "output_layer"), "the student's")
        shape = self._student.places
        if mask is None:
            mask = torch.ones(shape, dtype=torch.bool, device=values.device)
        require_tensors(mask=mask)
        self.require(mask=mask.shape)
        self.counted = self.flat(mask).bool()
        self.size = torch.tensor(0, device="cpu")
        """This is the teacher's number of classes, or 0 if its form does not tell."""
        known = () if targets is None else targets.origin(name)
        self.vocabulary = Vocabulary(self._student.classes, call.vocab_size, *known)

    def rows(self) -> Tensor:
        """Return the index of each place's row."""
        if self._targets is not None:
            return self.flat(self._targets.rows())
        shape = self._student.places
        return torch.arange(shape.numel(), device=self.counted.device) // max(shape[1:].numel(), 1)

    def require(self, **shapes: torch.Size) -> None:
        for name, shape in shapes.items():
            if shape != self._student.places:
                raise SchemaError(
                    f"the student has logits for places of shape {tuple(self._student.places)}, "
                    f"but {name} is for {tuple(shape)}"
                )

    def flat(self, tensor: Tensor) -> Tensor:
        shape = self._student.places
        return tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])

    def set_temperature(self, temperature: Tensor | float | None) -> None:
        """Take a temperature for each place, or else one for all, which may be a learned tensor."""
        if isinstance(temperature, Tensor) and temperature.numel() != 1:
            self.temperatures = self.flat(temperature)
            return
        dtype = torch.promote_types(self._student.values.dtype, torch.float32)
        one = temperature.reshape(()) if isinstance(temperature, Tensor) else temperature or 1.0
        self.temperatures = torch.ones_like(self.counted, dtype=dtype) * one

    def require_sizes(self, sizes: Tensor, rows: Tensor) -> None:
        self.vocabulary.require_sizes(sizes, lambda: rows)
        self.size = sizes.max()

    def checked(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return ids that are safe to look up, and which of them the student really has."""
        ids = ids.masked_fill(~self.counted[:, None], 0)
        self.vocabulary.require_ids(ids, self.size, self.rows)
        is_shared = ids < self.vocabulary.classes
        return ids * is_shared, is_shared

    def require_no_mass(self, lacking: Tensor) -> None:
        self.vocabulary.require_no_mass(lacking, self.size, self.rows)

    def reduced(
        self, formula: Callable[..., Tensor], targets: list[Tensor], *teacher: Logits
    ) -> Tensor:
        models, is_summed = [self._student, *teacher], self._reduction != "none"
        result = in_pieces(formula, models, targets, self.counted, is_summed=is_summed)
        if self._reduction == "mean":
            return result / self.counted.sum().clamp(min=1)
        return result if is_summed else result.reshape(self._student.places)


def _first(logits: Tensor, classes: int) -> Tensor:
    """Return the first classes. Even a slice of all would cost a copy in the backward pass."""
    return logits if logits.shape[-1] == classes else logits[:, :classes]

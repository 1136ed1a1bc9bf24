"""`lm_inputs`, which turns ragged or packed rows into the arguments of a causal language model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import field_names, require_fields, whole_number

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = -100
"""This is the label that the losses of torch and transformers leave out."""


def lm_inputs(
    batch: Mapping[str, Any],
    field: str | None = None,
    *,
    mask: str | Iterable[str] | None = None,
    pad: int = 0,
    flatten: bool = False,
) -> Batch:
    """Return the arguments with which a causal language model scores each sequence on its own.

    Pass them as `model(**inputs)`. The labels are not shifted, since the model does that. They are
    -100 on padding and on each sequence's first token, and come from the field `labels` if the
    batch has one. Packed rows need a model that tells sequences apart by their `position_ids`, as
    Llama, Qwen and GPT-2 do.

    Args:
        batch: A batch of NumPy arrays or torch tensors, with ragged, padded or packed rows.
            Padded rows need an `attention_mask`, or the mask that a loader's `pad` adds.
        field: The name of the field that holds the tokens. By default it is `input_ids`, or `ids`,
            or the only field that can hold them.
        mask: The name of a field that is true for the tokens to learn, such as an answer's, and
            false for the prompt's. Of several such fields, all must be true.
        pad: The token that stands on padding. It changes no loss.
        flatten: Whether to join all sequences in one row with no padding, for FlashAttention.

    Returns:
        A `Batch` with the attributes of `batch`, and the tensors `input_ids` and `labels`. Padded
        rows also get `attention_mask`. Packed or flattened rows get `position_ids`, `seq_idx`,
        `use_cache=False`, and for FlashAttention `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q`
        and `max_length_k`.

    Raises:
        ArgumentError: `mask` holds no names, or `pad` is no token.
        SchemaError: A field is missing or lacks a whole number for each token, or packed rows have
            lost both `segment_ids` and `positions`.

    Example:
        >>> feed = rf.from_arrays({"ids": [[1, 2], [3, 4, 5]]}).pack("ids", 6).batch(1)
        >>> inputs = rf.huggingface.lm_inputs(feed.batch_at(0))
        >>> inputs["labels"].tolist()
        [[-100, 2, -100, 4, 5, -100]]
        >>> inputs["position_ids"].tolist()
        [[0, 1, 0, 1, 2, 0]]
    """
    import torch

    field = _token_field(batch) if field is None else field
    masks = () if mask is None else field_names("mask", mask)
    require_fields([field, *masks], batch, "lm_inputs", "the batch")
    ids, is_item = _padded(batch, field)
    is_padded = not isinstance(batch[field], Ragged)

    def of_tokens(name: str) -> Tensor:
        values, has_value = _padded(batch, name)
        if has_value.shape != is_item.shape or not (
            torch.equal(has_value, is_item) or (has_value.all() and is_padded)
        ):
            raise SchemaError(
                f"lm_inputs needs a value of {name!r} for each token of {field!r}, but their rows "
                "differ in length"
            )
        return values

    is_token = (
        is_item & of_tokens("attention_mask").bool() if "attention_mask" in batch else is_item
    )
    is_packed = "segment_ids" in batch or "positions" in batch
    is_first = is_token & (is_token.cumsum(1) == 1)
    if "segment_ids" in batch:
        numbers = of_tokens("segment_ids")
        is_token = is_token & (numbers != 0)
        is_first |= numbers != numbers.roll(1, 1)
    elif is_packed:
        is_first |= of_tokens("positions") == 0
    elif "loss_mask" in batch and "loss_mask" not in masks:
        raise SchemaError(
            "the batch has a loss_mask, but no segment_ids. If its rows are packed, keep that "
            'field; if the mask is your own and true for the tokens to learn, pass mask="loss_mask"'
        )

    is_learned = is_token & ~is_first
    if is_packed and "loss_mask" in batch:
        # It marks the places whose next token counts, so it is one place ahead of the labels.
        is_learned &= of_tokens("loss_mask").bool().roll(1, 1)
    for name in masks:
        if not (is_packed and name == "loss_mask"):
            is_learned &= of_tokens(name).bool()
    labels = (of_tokens("labels") if "labels" in batch else ids).masked_fill(~is_learned, IGNORED)

    ids = ids.masked_fill(~is_token, whole_number("pad", pad))

    if flatten:
        ids, labels, is_first = (each[is_token][None] for each in (ids, labels, is_first))
    inputs = Batch(input_ids=ids, labels=labels)
    vars(inputs).update(vars(batch) if isinstance(batch, Batch) else {})
    if is_packed or flatten:
        inputs.update(_boundaries(is_first))
    else:
        inputs["attention_mask"] = is_token.long()
    return inputs


def _token_field(batch: Mapping[str, Any]) -> str:
    for name in ("input_ids", "ids"):
        if name in batch:
            return name
    names = [
        name
        for name, column in batch.items()
        if name not in (*PACK_FIELDS, "labels")
        and not name.endswith("_mask")
        and (isinstance(column, Ragged) or getattr(column, "ndim", 0) == 2)
    ]
    if len(names) != 1:
        raise SchemaError(
            f"lm_inputs cannot tell which of {list(batch)} holds the tokens; name that field "
            "input_ids, or pass its name"
        )
    return names[0]


def _padded(batch: Mapping[str, Any], name: str) -> tuple[Tensor, Tensor]:
    """Return a field as int64 of shape (rows, width), and a mask of the places that it fills."""
    import torch

    column, is_item = batch[name], None
    if isinstance(column, Ragged) and hasattr(column.values, "dtype"):
        column, is_item = column.pad()
    elif _is_mask_of(column, beside := batch.get(f"{name}_mask")):
        is_item = beside  # A loader's `pad` has added it.
    values = torch.as_tensor(column) if getattr(column, "ndim", 0) == 2 else None
    if values is None or (values.is_floating_point() and not values.frac().eq(0).all()):
        raise SchemaError(
            f"lm_inputs needs a whole number for each token in {name!r}, as NumPy arrays or torch "
            f"tensors, but it is {repr(batch[name])[:80]}"
        )
    filled = torch.ones_like(values, dtype=torch.bool) if is_item is None else is_item
    return values.long(), torch.as_tensor(filled)


def _is_mask_of(column: Any, mask: Any) -> bool:
    is_bool = str(getattr(mask, "dtype", "")).endswith("bool")
    return is_bool and tuple(mask.shape) == tuple(getattr(column, "shape", ()))


def _boundaries(is_first: Tensor) -> dict[str, Any]:
    """Return the arguments that keep apart the sequences of a row. Its padding is one more."""
    import torch

    is_first[:, :1] = True
    starts = is_first.flatten().nonzero().flatten()
    numbers = is_first.flatten().cumsum(0) - 1
    places = torch.arange(is_first.numel(), device=is_first.device)
    cumulative = torch.cat([starts, starts.new_tensor([len(places)])]).int()
    longest = int(cumulative.diff().max()) if len(starts) else 0
    return {
        "position_ids": (places - starts[numbers]).view_as(is_first),
        # With a cache, transformers ignores the positions when it makes the attention mask.
        "use_cache": False,
        # Without these, FlashAttention keeps sequences apart only in a batch of one row.
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
        # Convolutional and recurrent layers find the sequences by this.
        "seq_idx": numbers.int().view_as(is_first),
    }

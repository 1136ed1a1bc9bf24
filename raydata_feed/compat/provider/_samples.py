"""What a provider yields, as the samples of a feed; and `check`."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from numbers import Integral, Real
from typing import Any

import numpy as np

from raydata_feed.compat.provider._types import DataType, InputType
from raydata_feed.errors import SampleError


class Samples:
    """The function of a shard, for `from_generator`."""

    def __init__(
        self,
        generator: Callable[..., Any],
        settings: Any,
        slots: dict[str, InputType],
        is_named: bool,
    ) -> None:
        self.__name__ = getattr(generator, "__name__", "provider")
        self._generator, self._settings = generator, settings
        self._slots, self._is_named = slots, is_named
        self._only = next(iter(slots)) if len(slots) == 1 else None

    def __call__(self, filename: Any) -> Iterator[dict[str, Any]]:
        settings, slots = self._settings, self._slots
        depths = [(name, _depth(slot)) for name, slot in slots.items() if _depth(slot)]
        vectors = [n for n, s in slots.items() if s.type == DataType.Dense and not s.seq_type]
        for number, item in enumerate(self._generator(settings, filename)):
            try:
                sample = self._named(item)
                for name, depth in depths:
                    sample[name] = _listed(sample[name], depth)
                for name in vectors:
                    if isinstance(sample[name], np.ndarray):
                        sample[name] = sample[name].reshape(-1)
                for name, slot in slots.items() if settings.check else ():
                    if fault := _fault(sample[name], slot, slot.seq_type):
                        raise SampleError(f"its slot {name!r} has {fault}")
            except SampleError as error:
                message = f"sample {number} of {filename!r} is wrong: {error}"
                if settings.check:
                    settings.logger.warning("%s", message)
                if not (settings.check and settings.check_fail_continue):
                    raise SampleError(message) from None
            else:
                yield sample

    def _named(self, item: Any) -> dict[str, Any]:
        slots = self._slots
        if type(item) not in (int, list, tuple) and isinstance(item, Mapping):
            if not self._is_named:
                raise SampleError("it is a dict, which needs a dict of input_types")
            if lacking := [name for name in slots if item.get(name) is None]:
                raise SampleError(f"it has no value for {lacking[0]!r}")
            return {name: item[name] for name in slots}
        if self._only is not None:
            return {self._only: item}
        values = _listed(item, 1)
        if (count := len(values) if _is_list(values) else 1) != len(slots):
            raise SampleError(f"it has {count} value(s) for the {len(slots)} slots {list(slots)}")
        return dict(zip(slots, values, strict=True))


def _depth(slot: InputType) -> int:
    return slot.seq_type + (slot.type != DataType.Index)


def _listed(value: Any, depth: int) -> Any:
    """`map`, `zip` and `keys` gave lists in Python 2, and the original took any iterator."""
    if type(value) is not list and isinstance(value, Iterator | KeysView | ValuesView | ItemsView):
        value = list(value)
    if depth > 1 and isinstance(value, list | tuple):
        return [_listed(item, depth - 1) for item in value]
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or bool(getattr(value, "ndim", 0))


def _fault(value: Any, slot: InputType, levels: int) -> str | None:
    if not levels and slot.type == DataType.Index:
        return _id_fault(value, slot.dim)
    if not _is_list(value):
        return f"{_shown(value)}, where a list is needed"
    if levels:
        return next(filter(None, (_fault(item, slot, levels - 1) for item in value)), None)
    if slot.type == DataType.Dense:
        if len(value) != slot.dim:
            return f"{len(value)} values, not {slot.dim}"
        return _number_fault(value)
    ids, numbers = value, []
    if slot.type == DataType.SparseValue:
        if odd := [pair for pair in value if not _is_list(pair) or len(pair) != 2]:
            return f"{_shown(odd[0])}, where an (id, value) pair is needed"
        ids, numbers = [pair[0] for pair in value], [pair[1] for pair in value]
    if fault := next(filter(None, (_id_fault(one, slot.dim) for one in ids)), None):
        return fault
    return f"an id twice in {_shown(ids)}" if len(set(ids)) < len(ids) else _number_fault(numbers)


def _id_fault(value: Any, dim: int) -> str | None:
    if isinstance(value, Integral) and 0 <= int(value) < dim:
        return None
    return f"{_shown(value)}, where an int from 0 to {dim - 1} is needed"


def _number_fault(values: Any) -> str | None:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return None
    odd = [value for value in values if type(value) is not float and not isinstance(value, Real)]
    return f"{_shown(odd[0])}, where a number is needed" if odd else None


def _shown(value: Any) -> str:
    return repr(value)[:60]

"""A sample of any Python value, as JSON data that is equal in every process and is cheap to take.

Saved state and caches hold digests of these samples, so what they take must not change.
"""

import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.usercode.exclusions import Purpose, is_excluded, without_secrets
from raydata_feed.usercode.objects import is_instance, is_users, members_of, name_of
from raydata_feed.usercode.path_sample import content_at, is_location, without_folder

OPAQUE = "an object of "
"""For a model, the sample of a value that is not plain is this text and the name of its type."""

_BUDGET = 2**15
"""A sample takes about this many values. Eight numbers of an array, or 64 characters, are one."""
_MOST_SHOWN = 256
"""A part with more values is given as a digest, since samples travel with their functions."""
_DEEPEST, _MOST_NESTED, _MOST_PATHS, _MOST_KEYS, _LARGEST_COPY = 24, 256, 16, 2**21, 2**22
_LARGE_ARRAY, _STRETCHES = 2**26, 64
_SCALARS = frozenset({bool, int, float, str, type(None)})
_PRINTABLE = range, complex, decimal.Decimal, fractions.Fraction, datetime.timedelta, np.dtype
_WRITTEN = re.compile(r"(.*[_.])?(logs?|out(put)?|save|cache|te?mp)(_.*|dir|file)?", re.IGNORECASE)


@functools.lru_cache(32)
def spread_indices(count: int, most: int) -> NDArray[np.int64]:
    """Return all indices below `count`, or else the first, the last and scattered ones between."""
    if count <= most:
        return np.arange(count)
    # Multiples of the golden ratio keep in step with no width of a row.
    between = np.arange(max(most - 1, 1)) * 0.6180339887498949 % 1 * count
    return np.unique(np.append(between.astype(np.int64), [count - 1] * (most > 1))).astype(np.int64)


def _indices_in(count: int, item_bytes: int, most: int) -> NDArray[np.int64]:
    """Return the indices of the numbers to take from an array.

    Those of a large one lie in a few stretches. It may be a memmap, of which scattered numbers
    would load every page from the disk.
    """
    if count * item_bytes <= _LARGE_ARRAY or most <= _STRETCHES:
        return spread_indices(count, most)
    length = most // _STRETCHES
    starts = spread_indices(count - length + 1, _STRETCHES)
    return (starts[:, None] + np.arange(length)).reshape(-1)


class Sampler:
    """Takes samples within one budget, which the items of each container share.

    `members` gives the values that stand for an object or a function, or None if it is not plain.
    `is_changed` tells whether user code changes the member of a holder, which is then left out.
    """

    def __init__(
        self,
        purpose: Purpose,
        members: Callable[[Any], Any] | None = None,
        is_changed: Callable[[Any, Any, Any], bool] = lambda holder, key, value: False,
    ) -> None:
        self._purpose, self._is_changed = purpose, is_changed
        self._members = members or (lambda value: members_of(value, purpose))
        self._spent, self._keys_left = 0, _MOST_KEYS
        self._paths_left = _MOST_PATHS if purpose in (Purpose.STEP, Purpose.SOURCE) else 0
        self._open: list[int] = []
        self._checksums: dict[int, tuple[object, list[Any], NDArray[np.int64]]] = {}
        """These are each large dict or set that was met, its keys and their checksums."""

    def sample(self, value: Any, budget: int = _BUDGET, name: str = "") -> Any:
        """Return the sample. For saved state, that of a value which is not plain is None."""
        self._spent += 1
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) is str:
            return self._text(value, budget, name)
        if id(value) in self._open or len(self._open) == _DEEPEST:
            return None
        self._open.append(id(value))
        before = self._spent
        try:
            sample = self._compound(value, max(budget, 1), name)
        except Exception:  # Looking into a foreign object runs its code, which may fail.
            return None
        finally:
            self._open.pop()
        if self._open and self._spent - before > _MOST_SHOWN:
            return hashlib.sha256(ascii(sample).encode()).hexdigest()[:16]
        return sample

    def _compound(self, value: Any, budget: int, name: str) -> Any:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
            return self.sample(value.item() if value.itemsize <= 8 else str(value), budget, name)
        if isinstance(value, str | os.PathLike):
            return self._text(str(os.fspath(value)), budget, name)
        if isinstance(value, bytes | bytearray):
            return self._array(np.frombuffer(value, np.uint8), budget)
        if isinstance(value, (*_PRINTABLE, datetime.date)) or is_instance(value, "torch.dtype"):
            return str(value).removeprefix("torch.")
        if isinstance(value, re.Pattern):
            return [ascii(value.pattern), value.flags]
        if isinstance(value, np.ndarray | np.generic):
            return self._array(np.asarray(value), budget)
        if is_instance(value, "torch.Tensor"):
            return self._tensor(value, budget)
        if isinstance(value, list | tuple | deque):
            return self._sequence(value, budget)
        if isinstance(value, dict | set | frozenset):
            return self._keyed(value, budget)
        if value is os.environ or is_instance(value, "torch.device"):
            return None
        is_foreign = not isinstance(value, type) and not is_users(type(value))
        if is_foreign and (plain := _as_plain(value, budget)) is not None:
            return self.sample(plain, budget)
        if (members := self._members(value)) is not None:
            return self.sample(members, budget)
        return OPAQUE + name_of(type(value)) if self._purpose is Purpose.MODEL else None

    def _text(self, text: str, budget: int, name: str) -> str | None:
        if len(text) > (most := max(64 * budget, 1024)):
            text = f"{len(text)} {text[: most // 2]}{text[-most // 2 :]}"
        self._spent += len(text) // 64
        plain = without_secrets(text)
        if plain is None:
            return text if self._purpose is Purpose.ROWS else None
        if self._purpose is Purpose.MODEL or "/" not in plain or not is_location(plain):
            return plain
        if not self._paths_left or _WRITTEN.fullmatch(name):
            return without_folder(plain)
        self._paths_left -= 1
        return without_folder(plain) + content_at(text, self._purpose is Purpose.SOURCE)

    def _array(self, array: NDArray[Any], budget: int) -> Any:
        if array.dtype.kind not in "biufcmM":
            taken = array.flat[spread_indices(array.size, min(budget, _MOST_NESTED))].tolist()
            return [list(array.shape), self._sequence(taken, budget)]
        indices = _indices_in(array.size, array.itemsize, 8 * budget)
        return self._numbers(array.shape, array.flat[indices])

    def _tensor(self, tensor: Any, budget: int) -> Any:
        is_trained = tensor.requires_grad or is_instance(tensor, "torch.nn.parameter.Parameter")
        if is_trained and self._purpose in (Purpose.STEP, Purpose.SOURCE):
            return None
        if hasattr(tensor, "placements"):  # Reading a sharded tensor would wait for other ranks.
            return list(tensor.shape)
        shape = tuple(tensor.shape)
        indices = _indices_in(tensor.numel(), tensor.element_size(), 8 * budget)
        taken = tensor.detach()[np.unravel_index(indices, shape) if shape else ()].cpu()
        return self._numbers(
            shape, (taken.double() if taken.is_floating_point() else taken).numpy()
        )

    def _numbers(self, shape: tuple[int, ...], taken: NDArray[Any]) -> Any:
        self._spent += taken.size // 8
        return [taken.dtype.str, list(shape), hashlib.sha256(taken.tobytes()).hexdigest()[:16]]

    def _sequence(self, items: Sequence[Any], budget: int) -> Any:
        is_flat = not items or type(items[0]) in _SCALARS
        if len(items) > (most := budget if is_flat else _most_nested(len(items), budget)):
            taken = [items[index] for index in spread_indices(len(items), most).tolist()]
            return [len(items), self._shared(taken, budget)]
        return self._shared(items, budget)

    def _keyed(self, holder: Any, budget: int) -> Any:
        """Return the sample of a dict or set, which does not depend on the order of its keys."""
        keys, summary = (holder, None) if len(holder) <= budget else self._chosen(holder, budget)
        named = sorted(((self._name_of(key), key) for key in keys), key=lambda pair: pair[0])
        if not isinstance(holder, dict):
            return [name for name, _ in named] + (summary or [])
        kept = [
            (name, value)
            for name, key in named
            if not is_excluded(name, value := dict.get(holder, key), self._purpose, holder)
            and not self._is_changed(holder, key, value)
        ]
        names = [name for name, _ in kept]
        samples = self._shared([value for _, value in kept], budget, names)
        result: dict[str, Any] = {"other keys": summary} if summary else {}
        for name, sample in zip(names, samples, strict=True):
            # One rank may have a logger where the others have None, so neither leaves a trace.
            if sample is not None or self._purpose is Purpose.MODEL:
                result[name if name not in result else f"{name} {len(result)}"] = sample
        return result

    def _name_of(self, key: Any) -> str:
        if type(key) is str and "/" not in key and len(key) < 64:
            return key
        paths_left, self._paths_left, spent = self._paths_left, 0, self._spent
        sample = self.sample(key, 16)
        self._paths_left, self._spent = paths_left, spent
        return sample if isinstance(sample, str) else ascii(sample)

    def _chosen(self, holder: Collection[Any], budget: int) -> tuple[list[Any], list[int]]:
        """Return the keys with the least checksums, and the number and the checksum of all."""
        if id(holder) not in self._checksums:
            if len(holder) > self._keys_left:
                return [], [len(holder)]
            self._keys_left -= len(holder)
            keys = list(holder)
            is_simple = set(map(type, keys)) <= {*_SCALARS, bytes}
            if not is_simple:
                self._keys_left -= 15 * len(keys)
                if self._keys_left < 0:
                    return [], [len(holder)]
            texts = map(ascii, keys if is_simple else map(self._name_of, keys))
            sums = np.fromiter(map(zlib.crc32, map(str.encode, texts)), np.int64, len(keys))
            self._checksums[id(holder)] = holder, keys, sums
        _, keys, sums = self._checksums[id(holder)]
        least = np.flatnonzero(sums <= np.partition(sums, budget - 1)[budget - 1])
        chosen = least.tolist() if len(least) <= 2 * budget else []
        return [keys[index] for index in chosen], [len(keys), int(sums.sum())]

    def _shared(self, values: Sequence[Any], budget: int, names: Sequence[str] = ()) -> list[Any]:
        """Sample the small values, and divide the rest of the budget among the others."""
        end, samples, nested = self._spent + budget, list[Any]([None] * len(values)), []
        for at, value in enumerate(values):
            if type(value) in _SCALARS and not (type(value) is str and len(value) > 1024):
                samples[at] = self.sample(value, 1, names[at] if names else "")
            else:
                nested.append(at)
        if len(nested) > (most := _most_nested(len(nested), budget)):
            nested = [nested[index] for index in spread_indices(len(nested), most).tolist()]
        for done, at in enumerate(nested):
            share = (end - self._spent) // (len(nested) - done)
            samples[at] = self.sample(values[at], share, names[at] if names else "")
        return samples


def _most_nested(count: int, budget: int) -> int:
    """Return how many of a container's containers are sampled, so that each has some budget."""
    return count if count <= budget // 16 else max(min(_MOST_NESTED, budget // 4), 1)


def _as_plain(value: Any, budget: int) -> Any:
    """Return a part of a library's table, mapping or array as plain data, or else None."""
    kind = type(value)
    if hasattr(kind, "iloc"):  # It is a data frame or a series of pandas.
        rows = value.iloc[spread_indices(len(value), min(budget, _MOST_NESTED))]
        return [len(value), rows.to_numpy(object).tolist(), list(rows.index)]
    if hasattr(kind, "to_pylist") and hasattr(kind, "slice"):  # It is Arrow's.
        indices = spread_indices(len(value), min(budget, _MOST_NESTED // 8)).tolist()
        return [len(value), [value.slice(row, 1).to_pylist() for row in indices]]
    if isinstance(value, Mapping):
        return dict(islice(value.items(), min(budget, _MOST_NESTED)))
    if hasattr(kind, "__array__") and hasattr(value, "dtype"):
        return np.asarray(value) if np.prod(value.shape) <= _LARGEST_COPY else None
    return None

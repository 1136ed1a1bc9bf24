"""The `provider` decorator, and the feed that its settings describe."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import raydata_feed as rf
from raydata_feed.compat.provider._samples import Samples
from raydata_feed.compat.provider._types import InputType, field_type
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import field_names, require_fields, whole_number

_SHUFFLE_WORDS = {"t": True, "true": True, "on": True, "f": False, "false": False, "off": False}
_DEFAULT_POOL_BYTES = 256 * 2**20
_CACHED_POOL_BYTES = 4 * 2**30
_LEAST_SAMPLE_BYTES = 128
"""What a shuffle's window counts for the smallest sample."""
_MEASURED_SAMPLES = 64


class CacheType(IntEnum):
    NO_CACHE = 0
    CACHE_PASS_IN_MEM = 1


def provider(
    input_types: Sequence[InputType] | Mapping[str, InputType] | None = None,
    should_shuffle: Any = None,
    pool_size: int = -1,
    min_pool_size: int = -1,
    can_over_batch_size: bool = True,
    calc_batch_size: Callable[[list[Any]], int] | None = None,
    cache: int = CacheType.NO_CACHE,
    check: bool = False,
    check_fail_continue: bool = False,
    init_hook: Callable[..., Any] | None = None,
    *,
    slots: Sequence[InputType] | Mapping[str, InputType] | None = None,
) -> Callable[[Callable[..., Iterable[Any]]], "Provider"]:
    """Makes a generator `f(settings, filename)` a provider, whose `feed` gives its batches."""
    if callable(input_types):
        raise ArgumentTypeError("write @provider(...), with parentheses")
    if slots is not None:
        warnings.warn("slots= is the old name of input_types=", DeprecationWarning, stacklevel=2)
    given = {
        "input_types": slots if input_types is None else input_types,
        "should_shuffle": should_shuffle,
        "pool_size": pool_size,
        "min_pool_size": min_pool_size,
        "can_over_batch_size": can_over_batch_size,
        "calc_batch_size": calc_batch_size,
        "cache": cache,
        "check": check,
        "check_fail_continue": check_fail_continue,
    }
    return lambda generator: Provider(generator, given, init_hook)


class Provider:
    def __init__(
        self,
        generator: Callable[..., Iterable[Any]],
        given: dict[str, Any],
        init_hook: Callable[..., Any] | None,
    ) -> None:
        functools.update_wrapper(self, generator)  # type: ignore[arg-type]
        self._generator, self._given, self._init_hook = generator, given, init_hook

    def feed(
        self,
        file_list: Iterable[Any],
        batch_size: int,
        *,
        is_train: bool = True,
        input_order: Sequence[str] | None = None,
        seed: int = 0,
        shuffle: bool | None = None,
        **hook_args: Any,
    ) -> rf.Feed:
        """A batched feed whose shards are the files. The hook runs now, once.

        Args:
            input_order: For a dict of types, the names of the slots in a sample's order.
            shuffle: Overrules `should_shuffle`.
        """
        if isinstance(file_list, str | bytes | os.PathLike):
            raise ArgumentTypeError(
                f"file_list must be a list of files, such as [{file_list!r}]; if that file lists "
                "them, pass its lines"
            )
        files, size = list(file_list), whole_number("batch_size", batch_size, 1)
        logger = logging.getLogger("raydata_feed.provider")
        settings = SimpleNamespace(**self._given, file_list=files, logger=logger)
        settings.is_train, settings.input_order = is_train, list(input_order or ())
        if self._init_hook is not None:
            order = settings.input_order
            self._init_hook(
                settings, file_list=files, is_train=is_train, input_order=order, **hook_args
            )
        elif hook_args:
            raise ArgumentTypeError(f"no init_hook is there to take {', '.join(hook_args)}")
        types = settings.input_types or getattr(settings, "slots", None)
        slots = _slots(types, settings.input_order)
        samples = Samples(self._generator, settings, slots, isinstance(types, Mapping))
        schema = {name: field_type(slot) for name, slot in slots.items()}
        rows = rf.from_generator(samples, files, list(slots), schema=schema)
        if settings.cache not in list(CacheType):
            raise rf.ArgumentError(f"cache must be a CacheType, not {settings.cache!r}")
        if _shuffles(settings.should_shuffle if shuffle is None else shuffle, is_train):
            rows = rows.shuffle(seed, window_bytes=_pool_bytes(rows, settings, size))
        # Paddle's cache keeps the draws of the first pass too.
        return _batched(rows.cache(freeze_draws=True) if settings.cache else rows, settings, size)


def _slots(types: Any, order: list[str]) -> dict[str, InputType]:
    kinds = types.values() if isinstance(types, Mapping) else types
    if not isinstance(kinds, Iterable) or not kinds or not all(type(k) is InputType for k in kinds):
        raise ArgumentTypeError(
            "input_types, of the decorator or set by its hook, must be a list or a dict of types "
            f"such as dense_vector(10), not {repr(types)[:80]}"
        )
    if not isinstance(types, Mapping):
        return {f"slot{number}": kind for number, kind in enumerate(types)}
    names = field_names("input_order", order or list(types))
    require_fields(names, types, "input_order", "input_types")
    return {name: types[name] for name in names}


def _shuffles(wish: Any, is_train: bool) -> bool:
    if isinstance(wish, str) and wish.lower() in _SHUFFLE_WORDS:
        return _SHUFFLE_WORDS[wish.lower()]
    if wish in (True, False):
        return bool(wish)
    if wish is not None:
        warnings.warn(
            f"should_shuffle={wish!r} says neither yes nor no, so only training data is shuffled",
            rf.FeedWarning,
            stacklevel=3,
        )
    return bool(is_train)


def _pool_bytes(rows: rf.Feed, settings: Any, batch_size: int) -> int:
    """The pool is the shuffle's window, which counts bytes: the first samples give the rate."""
    most, least = (
        whole_number(n, getattr(settings, n), -1) for n in ("pool_size", "min_pool_size")
    )
    if settings.cache:
        return _CACHED_POOL_BYTES
    if most < 0 and least < 0:
        return _DEFAULT_POOL_BYTES
    weight = settings.calc_batch_size and _Weight(settings.calc_batch_size)
    try:
        first = rows.batch(_MEASURED_SAMPLES, weight=weight).batch_at(0)
    except IndexError as error:
        if isinstance(error, rf.FeedError):  # There is no sample.
            return _DEFAULT_POOL_BYTES
        raise
    nbytes = max(sum(map(_bytes_of, first.values())), _LEAST_SAMPLE_BYTES * first.num_rows)
    each = nbytes / max(first.global_weight, 1)
    if most < 0:
        return max(int(least * each), _DEFAULT_POOL_BYTES)
    return int(max(most, batch_size) * each)


def _bytes_of(column: Any) -> int:
    """As the Python numbers of the samples count."""
    if isinstance(column, rf.Ragged):
        return 8 * len(column) + _bytes_of(column.values)
    if isinstance(column, rf.Sparse):
        return 8 * len(column) + len(column.indices) * (8 if column.values is None else 24)
    return 8 * int(column.size)


def _batched(rows: rf.Feed, settings: Any, size: int) -> rf.Feed:
    if settings.calc_batch_size is None:
        return rows.batch(size)
    overshoot = bool(settings.can_over_batch_size)
    weight = _Weight(settings.calc_batch_size, None if overshoot else size)
    return rows.batch(budget=size, weight=weight, overshoot=overshoot)


class _Weight:
    """`calc_batch_size` gets lists, on which `+` joins as its author meant."""

    def __init__(
        self, calc_batch_size: Callable[[list[Any]], int], most: int | None = None
    ) -> None:
        self.__name__ = getattr(calc_batch_size, "__name__", "calc_batch_size")
        self._weigh, self._most = calc_batch_size, most

    def __call__(self, sample: dict[str, Any]) -> int:
        weight = self._weigh(list(map(_plain, sample.values())))
        if self._most is not None and weight > self._most:
            raise rf.SchemaError(
                f"a sample weighs {weight}, more than the batch size of {self._most}; raise that, "
                "or set can_over_batch_size=True"
            )
        return weight


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value

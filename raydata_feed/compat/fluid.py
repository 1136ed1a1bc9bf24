"""Fluid's `DataFeeder`, which turns a list of samples into a tensor for each variable."""

import importlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed.compat.reader import batch
from raydata_feed.errors import ArgumentTypeError, SampleError
from raydata_feed.primitives.arguments import one_of, whole_number

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "DataFeeder",
    "LoDTensor",
    "Program",
    "Variable",
    "data",
    "default_main_program",
    "layers",
    "program_guard",
]

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_Batch = Iterable[Sequence[Any]]


@dataclass(frozen=True)
class CPUPlace:
    """Tensors hold NumPy arrays."""


@dataclass(frozen=True)
class CUDAPlace:
    """Tensors hold torch tensors on this GPU."""

    device_id: int = 0


@dataclass(frozen=True)
class Variable:
    """What `data` declares. A size of -1 is open."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    lod_level: int


class Program:
    """Only the variables that were declared in it, so that their names can stand for them."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}


_programs = [Program()]


def default_main_program() -> Program:
    return _programs[-1]


@contextmanager
def program_guard(main_program: Program, startup_program: Any = None) -> Iterator[None]:
    _programs.append(main_program)
    try:
        yield
    finally:
        _programs.pop()


def __getattr__(name: str) -> Any:
    """The writer imports this module, and old code spells it `fluid.recordio_writer`."""
    if name == "recordio_writer":
        return importlib.import_module("raydata_feed.compat.recordio_writer")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def data(
    name: str, shape: Sequence[int | None], dtype: Any = "float32", lod_level: int = 0
) -> Variable:
    """A variable for a `DataFeeder`. `shape` is a batch's, or with no open size, a sample's."""
    if not isinstance(name, str) or not isinstance(shape, list | tuple):
        raise ArgumentTypeError(
            f"data needs a name and a list of sizes, not {name!r} and {shape!r}"
        )
    sizes = tuple(-1 if size is None else whole_number("a size", size, -1) for size in shape)
    dtype = one_of("dtype", rf.dense(dtype).dtype.name, _DTYPES)
    variable = Variable(name, sizes, dtype, whole_number("lod_level", lod_level))
    default_main_program().variables[name] = variable
    return variable


def _layers_data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    stop_gradient: bool = True,
) -> Variable:
    is_closed = all(size not in (None, -1) for size in shape)
    return data(name, [-1] * (append_batch_size and is_closed) + list(shape), dtype, lod_level)


layers = SimpleNamespace(data=_layers_data)


class LoDTensor:
    """`values` and the offsets of their sequences. `np.array(tensor)` gives the values."""

    def __init__(self, values: Any = None, lod: Iterable[Iterable[int]] = ()) -> None:
        self.values: Any = np.zeros(0, np.float32) if values is None else values
        self.set_lod(lod)

    def __repr__(self) -> str:
        return f"LoDTensor({self.values!r}, lod={self._lod})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        on_host = self.values.cpu().numpy() if hasattr(self.values, "cpu") else self.values
        return np.array(on_host, dtype, copy=copy)

    def set(self, array: Any, place: CPUPlace | CUDAPlace) -> None:
        self.values = _placed(np.array(array), place)

    def shape(self) -> list[int]:
        return list(self.values.shape)

    def lod(self) -> list[list[int]]:
        """The offsets of each level, outermost first."""
        return [list(level) for level in self._lod]

    def set_lod(self, lod: Iterable[Iterable[int]]) -> None:
        self._lod = [list(level) for level in lod]

    def recursive_sequence_lengths(self) -> list[list[int]]:
        return [[stop - start for start, stop in pairwise(level)] for level in self._lod]

    def set_recursive_sequence_lengths(self, lengths: Iterable[Iterable[int]]) -> None:
        self.set_lod(accumulate(level, initial=0) for level in lengths)


_Fed = dict[str, LoDTensor]


class DataFeeder:
    """`feed_list` has what `data` returned, or the names of variables in `program`."""

    def __init__(
        self,
        feed_list: Iterable[Variable | str],
        place: CPUPlace | CUDAPlace,
        program: Program | None = None,
    ) -> None:
        if not isinstance(place, CPUPlace | CUDAPlace):
            raise ArgumentTypeError(f"place must be a CPUPlace() or a CUDAPlace(i), not {place!r}")
        declared = (program or default_main_program()).variables
        self._variables, self.place = [_variable(given, declared) for given in feed_list], place
        self.feed_names = [variable.name for variable in self._variables]
        if len(set(self.feed_names)) < len(self.feed_names):
            raise rf.ArgumentError(f"feed_list has a name twice: {self.feed_names}")

    def feed(self, iterable: _Batch) -> _Fed:
        """A tensor for each variable, from samples that have a value for each."""
        return self._feed(iterable, self.place)

    def feed_parallel(
        self, iterable: Iterable[_Batch], num_places: int | None = None
    ) -> Iterator[_Fed]:
        """A batch for each device: by default for each GPU, or `CPU_NUM` of them."""
        batches, places = list(iterable), self._places(num_places)
        if len(batches) != len(places):
            raise rf.ArgumentError(
                f"feed_parallel takes a batch for each of {len(places)} device(s), but got "
                f"{len(batches)}"
            )
        return iter(list(map(self._feed, batches, places)))

    def decorate_reader(
        self,
        reader: Callable[[], Iterable[_Batch]],
        multi_devices: bool,
        num_places: int | None = None,
        drop_last: bool = True,
    ) -> Callable[[], Iterator[Any]]:
        """A reader of fed batches, or of lists of them. A last list that is kept may be shorter."""
        if not multi_devices:
            return lambda: map(self.feed, reader())
        places = self._places(num_places)
        groups = batch(reader, len(places), drop_last)
        return lambda: (list(map(self._feed, group, places)) for group in groups())

    def _places(self, count: int | None) -> list[CPUPlace] | list[CUDAPlace]:
        if count is not None:
            count = whole_number("num_places", count, 1)
        if isinstance(self.place, CPUPlace):
            return [self.place] * (count or int(os.environ.get("CPU_NUM", "1")))
        return list(map(CUDAPlace, range(count or _torch(0).cuda.device_count())))

    def _feed(self, iterable: _Batch, place: CPUPlace | CUDAPlace) -> _Fed:
        samples = list(iterable)
        for number, sample in enumerate(samples):
            if (count := len(sample) if hasattr(sample, "__len__") else 0) != len(self._variables):
                raise SampleError(
                    f"sample {number} has {count} field(s), but feed_list has {self.feed_names}; "
                    "a batch is a list of samples, and a sample is a tuple"
                )
        return {
            variable.name: tensor_of(variable, [sample[field] for sample in samples], place)
            for field, variable in enumerate(self._variables)
        }


def _variable(given: Any, declared: dict[str, Variable]) -> Variable:
    if isinstance(given, str) and given not in declared:
        raise rf.ArgumentError(f"no variable is named {given!r}; declare it with data(...)")
    if not isinstance(given, str | Variable):
        raise ArgumentTypeError(f"feed_list takes variables or names, not {repr(given)[:60]}")
    return declared[given] if isinstance(given, str) else given


def tensor_of(variable: Variable, values: Any, place: CPUPlace | CUDAPlace) -> LoDTensor:
    lengths = []
    try:
        for _ in range(variable.lod_level):
            lengths.append(list(map(len, values)))
            values = list(chain.from_iterable(values))
        array = np.array(values)
    except (TypeError, ValueError):
        raise rf.SchemaError(
            f"the values of {variable.name!r} are not {variable.lod_level} level(s) of sequences "
            "around items of one shape; see to its lod_level"
        ) from None
    tensor = LoDTensor(_placed(_shaped(_cast(array, variable), variable), place))
    tensor.set_recursive_sequence_lengths(lengths)
    return tensor


def _cast(array: Any, variable: Variable) -> Any:
    """Floats may round to a float type. Any other change of a value is an error."""
    if array.dtype == variable.dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise rf.SchemaError(f"{variable.name!r} takes numbers, not {repr(array.flat[0])[:60]}")
    with np.errstate(all="ignore"):
        cast = array.astype(variable.dtype)
        if array.dtype.kind == cast.dtype.kind == "f":
            changed = np.isinf(cast) & ~np.isinf(array)
        else:
            changed = (cast != array) | (cast.astype(array.dtype) != array)
    if changed.any():
        raise rf.SchemaError(
            f"{variable.name!r} is {variable.dtype}, which cannot hold {array[changed][0]}; "
            "declare a wider dtype, or round the values in the reader"
        )
    return cast


def _shaped(array: Any, variable: Variable) -> Any:
    shape = variable.shape
    if -1 not in shape and (not len(array) or math.prod(array.shape[1:]) == math.prod(shape)):
        return array.reshape(len(array), *shape)
    if not len(array):
        return array.reshape([max(size, 0) for size in (0, *shape[1:])])
    if array.ndim == len(shape):
        if all(size in (-1, given) for size, given in zip(shape, array.shape, strict=True)):
            return array
    elif shape.count(-1) > 1:
        return array
    elif (known := abs(math.prod(shape))) and not array.size % known:
        is_whole = -1 in shape or array.size == known
        # With other rows, it would no longer line up with its offsets or the other variables.
        if is_whole and (shape[:1] != (-1,) or array.size == known * len(array)):
            return array.reshape(shape)
    raise rf.SchemaError(
        f"{variable.name!r} has the shape {list(shape)}, which {len(array)} value(s) of shape "
        f"{list(array.shape[1:])} do not fit"
    )


def _placed(array: Any, place: CPUPlace | CUDAPlace) -> Any:
    if isinstance(place, CPUPlace):
        return array
    return _torch(place.device_id).from_numpy(array).to(f"cuda:{place.device_id}")


def _torch(gpu: int) -> Any:
    try:
        import torch
    except ImportError:
        raise rf.ResourceError("CUDAPlace needs torch; install it with pip install torch") from None
    if not 0 <= gpu < (count := torch.cuda.device_count()):
        raise rf.ResourceError(f"CUDAPlace({gpu}) is not among the {count} GPU(s) that torch sees")
    return torch

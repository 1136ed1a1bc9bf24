"""`Ragged`, which is the column of a sequence field in a batch."""

import functools
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from raydata_feed.columns.arrays import Array, are_offsets, as_array
from raydata_feed.columns.cast import cast_numbers
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.sparse import Sparse, map_sparse
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.primitives.arguments import one_of, whole_number

_TABLED_WIDTH = 1024
Side = Literal["right", "left"]


class Ragged:
    """A `Ragged` holds sequences of varying length, as their joined items and the offsets of each.

    Args:
        values: All items in order, as an array, a tensor, a `Sparse` or a list of strings.
        offsets: Where each sequence starts, followed by the total. For sequences of sequences, it
            is a list of such arrays, outermost first, each of which counts the entries of the next.

    Raises:
        ArgumentError: If the offsets do not rise from 0 to the number of items below them.

    Example:
        >>> ids = rf.Ragged([1, 2, 3], [0, 2, 3])
        >>> ids.to_list()
        [[1, 2], [3]]
        >>> ids.lengths.tolist()
        [2, 1]
    """

    __slots__ = ("_host_offsets", "_offsets", "_values", "_wrap")

    def __init__(self, values: Any, offsets: Any) -> None:
        is_levels = isinstance(offsets, list | tuple) and offsets and hasattr(offsets[0], "__len__")
        levels = [
            level if hasattr(level, "dtype") else np.asarray(level)
            for level in (offsets if is_levels else [offsets])
        ]
        for level, below in zip(
            levels, [*(len(o) - 1 for o in levels[1:]), len(values)], strict=True
        ):
            if not are_offsets(host := as_array(level), below):
                raise ArgumentError(
                    f"offsets must be whole numbers that rise from 0 to the {below} items below "
                    f"them, not {host}"
                )
        is_numbers = isinstance(values, list) and values and not isinstance(values[0], str | bytes)
        self._values: Any = np.asarray(values) if is_numbers else values
        self._offsets: list[Any] = levels
        self._host_offsets: list[Array] | None = None
        self._wrap: Any = None

    @classmethod
    def from_padded(cls, padded: Any, mask: Any) -> "Ragged":
        """Make a `Ragged` from a padded array and its mask, which undoes `pad`.

        Args:
            padded: An array or a tensor of shape (rows, width, ...).
            mask: An array or a tensor of shape (rows, width), which is nonzero for the real items.

        Returns:
            A `Ragged` with each row's real items.

        Raises:
            ArgumentError: If the mask has another shape.

        Example:
            >>> padded = np.array([[1, 2], [3, 0]])
            >>> rf.Ragged.from_padded(padded, padded != 0).to_list()
            [[1, 2], [3]]
        """
        keep = as_array(mask)
        if not isinstance(keep, np.ndarray) or keep.ndim != 2 or keep.shape != padded.shape[:2]:
            raise ArgumentError(
                f"the mask has shape {np.shape(keep)}, but the rows and width of the padded array "
                f"are {tuple(padded.shape[:2])}"
            )
        keep = keep != 0
        offsets = np.concatenate([[0], np.cumsum(keep.sum(axis=1))])
        if isinstance(padded, np.ndarray):
            return unchecked(padded[keep], [offsets])
        import torch

        level, index = (torch.from_numpy(part).to(padded.device) for part in (offsets, keep))
        return unchecked(padded[index], [level])

    @property
    def values(self) -> Any:
        """Return the items of all sequences, in order. The attribute can be assigned to."""
        return self._wrapped()._values

    @values.setter
    def values(self, values: Any) -> None:
        self._wrapped()._values = values

    @property
    def offsets(self) -> list[Any]:
        """Return a list with the offsets of each level, outermost first."""
        return self._wrapped()._offsets

    def _wrapped(self) -> "Ragged":
        """Turn the arrays into tensors, if that is still to do, and return `self`.

        It is put off until they are used, because most loops only pad, which NumPy does faster.
        """
        if wrap := self._wrap:
            self._values = _moved(self._values, wrap)
            self._offsets, self._wrap = list(map(wrap, self._offsets)), None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked, (self.values, self.offsets)

    def __len__(self) -> int:
        return len(self._offsets[0]) - 1

    def __getitem__(self, row: int) -> Any:
        """Return one row.

        Args:
            row: The number of the row. A negative one counts from the end.

        Returns:
            The row's items, or a `Ragged` of its inner sequences if there are several levels.

        Raises:
            ArgumentError: If `row` is not a whole number.
            IndexError: If there is no such row.
        """
        if not hasattr(row, "__index__"):
            raise ArgumentTypeError(f"a Ragged takes one row number, not {row!r}")
        row = range(len(self))[row]
        first, *on_host = self._host_offsets or self.offsets
        start, stop = int(first[row]), int(first[row + 1])
        inner, inner_on_host = [], []
        for level, known in zip(self.offsets[1:], on_host, strict=True):
            rows, start, stop = slice(start, stop + 1), int(known[start]), int(known[stop])
            inner.append(level[rows] - start)
            inner_on_host.append(known[rows] - start)
        if not inner:
            return self.values[start:stop]
        sequences = unchecked(self.values[start:stop], inner)
        sequences._host_offsets = self._host_offsets and inner_on_host
        return sequences

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    @property
    def lengths(self) -> Any:
        """Return how many entries each row has at the outermost level."""
        return self.offsets[0][1:] - self.offsets[0][:-1]

    def to_list(self) -> list[Any]:
        """Convert the sequences to nested Python lists.

        Returns:
            A list with one list for each row.
        """
        rows: list[Any] = self.values
        if not isinstance(rows, list):
            rows = rows.to_list() if isinstance(rows, Sparse) else rows.tolist()
        for level in reversed(self._host_offsets or self.offsets):
            rows = [rows[start:stop] for start, stop in pairwise(level.tolist())]
        return rows

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """Return the same sequences as torch tensors on a device.

        Args:
            device: A torch device, or its name.
            non_blocking: Whether the copy may be asynchronous, as in `torch.Tensor.to`.

        Returns:
            A new `Ragged`.
        """
        import torch

        return map_arrays(self, lambda a: torch.as_tensor(a).to(device, non_blocking=non_blocking))

    def pad(
        self, value: Any = 0, *, multiple: int = 1, length: int | None = None, side: Side = "right"
    ) -> tuple[Any, Any]:
        """Pad the sequences to one width, and return them as one array with a mask.

        With two levels the shape is (rows, most sequences, width), and the arguments describe the
        last of those axes.

        Args:
            value: The number to pad with.
            multiple: The width is rounded up to a multiple of this.
            length: The width before rounding. By default it is that of the longest sequence.
            side: The side on which the padding goes.

        Returns:
            The padded array or tensor, of shape (rows, width, ...), and a bool mask of shape (rows,
            width) that is True for the real items.

        Raises:
            ArgumentError: If a sequence is longer than `length`, `value` does not fit the dtype, or
                the items are strings or sparse rows.

        Example:
            >>> padded, mask = rf.Ragged([1, 2, 3], [0, 2, 3]).pad(-1)
            >>> padded.tolist()
            [[1, 2], [3, -1]]
            >>> mask.tolist()
            [[True, True], [True, False]]
        """
        values, wrap = self._values, self._wrap
        if isinstance(values, list):
            raise ArgumentTypeError(
                "sequences of strings cannot be padded, nor of decimals or JSON; use to_list()"
            )
        if isinstance(values, Sparse):
            raise ArgumentTypeError(
                "sequences of sparse rows cannot be padded as they are; use "
                "rf.Ragged(x.values.to_dense(), x.offsets).pad()"
            )
        if multiple != 1 or side != "right":
            whole_number("multiple", multiple, 1)
            one_of("side", side, ("right", "left"))
        levels = self._offsets if wrap else self._host_offsets or list(map(as_array, self._offsets))
        lengths = levels[-1][1:] - levels[-1][:-1]
        width, left = _width(lengths, multiple, length), side == "left"
        if not isinstance(values, np.ndarray):
            import torch

            if not values.is_cpu or values.requires_grad or values.dtype == torch.bfloat16:
                widths = [int(np.diff(level).max(initial=0)) for level in levels[:-1]]
                return _pad_with_torch(values, self._offsets, [*widths, width], value, left)
            values, wrap = values.numpy(), torch.from_numpy
        mask = _mask(levels, lengths, width, left)
        padded = _scatter(values, mask, value)
        return (wrap(padded), wrap(mask)) if wrap else (padded, mask)


def unchecked(values: Any, offsets: list[Any], wrap: Any = None) -> Ragged:
    """Return a `Ragged` of parts that are known to agree. `wrap` makes a tensor of an array."""
    ragged = Ragged.__new__(Ragged)
    ragged._values, ragged._offsets = values, offsets
    ragged._host_offsets, ragged._wrap = None, wrap
    return ragged


def map_arrays(ragged: Ragged, move: Any) -> Ragged:
    """Return the sequences with `move` applied to each of their tensors."""
    moved = unchecked(_moved(ragged.values, move), list(map(move, ragged.offsets)))
    if not getattr(moved.offsets[0], "is_cpu", True):
        # With a copy of the offsets on the host, `pad` need not wait for the device.
        moved._host_offsets = ragged._host_offsets or list(map(as_array, ragged.offsets))
    return moved


def _moved(values: Any, move: Any) -> Any:
    if isinstance(values, Sparse):
        return map_sparse(values, move)
    return values if isinstance(values, list) else move(values)


def padding_value(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return the value as a number of that dtype, or raise if it does not fit."""
    if type(value) in (int, bool) and not value:
        return np.zeros((), dtype)
    try:
        return cast_numbers(np.array([value]), dtype)[0]
    except Mismatch:
        raise ArgumentError(f"the padding value {value!r} does not fit {dtype}") from None


def _width(lengths: Array, multiple: int, length: int | None) -> int:
    width: int = lengths.item(lengths.argmax()) if lengths.size else 0
    if length is not None:
        if whole_number("length", length) < width:
            raise ArgumentError(
                f"length={length} is less than the longest sequence, which has {width} items; "
                "cut the sequences in a map, or pass a greater length"
            )
        width = length
    return -(-width // multiple) * multiple


def _mask(levels: list[Array], lengths: Array, width: int, left: bool) -> Array:
    mask = _prefixes(lengths, width)
    if left:
        mask = mask[:, ::-1].copy()
    for level in reversed(levels[:-1]):
        counts = np.diff(level)
        mask = _scatter(mask, _prefixes(counts, int(counts.max(initial=0))), False)
    return mask


def _prefixes(lengths: Array, width: int) -> Array:
    if width > _TABLED_WIDTH:
        return np.arange(width) < lengths[:, None]
    return _prefix_table()[lengths, :width]


@functools.cache
def _prefix_table() -> Array:
    # Copying rows of a table is several times as fast as comparing each index with the length.
    return np.tri(_TABLED_WIDTH + 1, _TABLED_WIDTH, -1, dtype=bool)


def _scatter(values: Array, mask: Array, value: Any) -> Array:
    shape = mask.shape + values.shape[1:]
    if type(value) in (int, bool) and not value:
        padded = np.zeros(shape, values.dtype)
    else:
        padded = np.full(shape, padding_value(value, values.dtype))
    padded[mask] = values
    return padded


def _pad_with_torch(
    values: Any, levels: list[Any], widths: list[int], value: Any, left: bool
) -> tuple[Any, Any]:
    """Pad on the values' device. The host knows each level's width, and so need not wait for it."""
    import torch

    if not (values.is_floating_point() or values.is_complex()):  # Torch would round or wrap it.
        value = padding_value(value, np.dtype(str(values.dtype).removeprefix("torch."))).item()
    # Each level's entries are numbered from 1, and number 0 stands for padding.
    device = values.device
    index = torch.arange(1, len(levels[0]), device=device)
    for number, (level, width) in enumerate(zip(levels, widths, strict=True), 1):
        offsets = torch.nn.functional.pad(torch.as_tensor(level, device=device).long(), (1, 0))
        starts, stops = offsets[index][..., None], offsets[index + 1][..., None]
        firsts = stops - width if left and number == len(levels) else starts
        index = firsts + torch.arange(1, width + 1, device=device)
        index = index * ((index > starts) & (index <= stops))
    # This gathers by index, since assignment through a mask would wait for the device.
    table = torch.cat([values.new_full((1, *values.shape[1:]), value), values])
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    if values.dtype in signed:  # Torch cannot index its wide unsigned types.
        return table.view(signed[values.dtype])[index].view(values.dtype), index > 0
    return table[index], index > 0

"""`Sparse`, the column of a sparse field in a batch, and `SparseRow`, its value in a sample."""

import warnings
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import are_offsets, as_array
from raydata_feed.columns.device_checks import is_found
from raydata_feed.columns.field_type import FieldType
from raydata_feed.errors import ArgumentError, ArgumentTypeError, ResourceError
from raydata_feed.primitives.arguments import whole_number

_OUTSIDE = "a Sparse has an id that is negative, or not below its dim"


class SparseRow(list[Any]):
    """A list of ids, or of (id, value) pairs.

    It carries its field type, so that a `map` which passes it on need not declare the type again.
    """

    def __init__(self, items: Iterable[Any], kind: FieldType) -> None:
        super().__init__(items)
        self.kind = kind

    def copy(self) -> "SparseRow":
        return SparseRow(self, self.kind)


class Sparse:
    """A `Sparse` holds the rows of a sparse matrix in CSR form.

    Row i has the ids `indices[indptr[i]:indptr[i + 1]]`. Ids stay in the order in which they were
    given, and the values of an id that a row repeats add up. Each argument is kept as the attribute
    of the same name.

    Args:
        indptr: Where each row starts in `indices`, followed by the total number of ids.
        indices: The ids of all rows, in order.
        values: A value for each id. With None, each id counts as 1.
        dim: The number of columns.

    Raises:
        ArgumentError: If `indptr` does not rise from 0 to the number of ids, the values are not as
            many as the ids, or `dim` is not a whole number from 1 up.

    Example:
        >>> rows = rf.Sparse([0, 2, 3], [0, 2, 1], dim=3)
        >>> rows.to_list()
        [[0, 2], [1]]
        >>> rows.to_dense().tolist()
        [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """

    __slots__ = ("_on_host", "dim", "indices", "indptr", "values")

    def __init__(self, indptr: Any, indices: Any, values: Any = None, *, dim: int) -> None:
        self.dim = whole_number("dim", dim, 1)
        self.indptr: Any = _array(indptr)
        self.indices: Any = _array(indices) if len(indices) else np.zeros(0, np.int64)
        self.values: Any = None if values is None else _array(values)
        self._on_host: tuple[Any, Any] | None = None
        """This is an `indptr` that lies on a device, and a copy of it which the host can read."""
        if not _are_offsets(self.indptr, len(indices)):
            raise ArgumentError(
                f"indptr must be whole numbers that rise from 0 to the {len(indices)} indices, "
                f"not {as_array(self.indptr)}"
            )
        if values is not None and len(values) != len(indices):
            raise ArgumentError(f"there are {len(values)} values for {len(indices)} indices")

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, rows: int | slice) -> Any:
        """Return one row, or a range of rows.

        Args:
            rows: A row number, or a slice with no step.

        Returns:
            A list as in `to_list` for a row number, and a `Sparse` for a slice.

        Raises:
            ArgumentError: If `rows` is neither.
            IndexError: If there is no such row.
        """
        if hasattr(rows, "__index__"):
            row = range(len(self))[rows]
            return self[row : row + 1].to_list()[0]
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise ArgumentTypeError(f"a Sparse takes one row number or a plain slice, not {rows!r}")
        start, stop, _ = rows.indices(len(self))
        bounds = slice(start, max(start, stop) + 1)
        readable = self._readable_indptr()[bounds]
        part = slice(int(readable[0]), int(readable[-1]))
        values = None if self.values is None else self.values[part]
        indptr = self.indptr[bounds] - part.start
        cut = unchecked_sparse(indptr, self.indices[part], values, self.dim)
        cut._remember(readable - part.start)
        return cut

    def __repr__(self) -> str:
        return (
            f"Sparse(indptr={self.indptr!r}, indices={self.indices!r}, values={self.values!r}, "
            f"dim={self.dim})"
        )

    @property
    def shape(self) -> tuple[int, int]:
        """Return the number of rows and `dim`."""
        return len(self), self.dim

    def to_list(self) -> list[Any]:
        """Convert the rows to Python lists.

        Returns:
            For each row, a list of its ids, or of its (id, value) pairs if there are values.
        """
        items = self.indices.tolist()
        if self.values is not None:
            items = list(zip(items, self.values.tolist(), strict=True))
        return [items[start:stop] for start, stop in pairwise(self.indptr.tolist())]

    def to(self, device: Any, non_blocking: bool = False) -> "Sparse":
        """Return the same rows as torch tensors on a device.

        Args:
            device: A torch device, or its name.
            non_blocking: Whether the copy may be asynchronous, as in `torch.Tensor.to`.

        Returns:
            A new `Sparse`.
        """
        import torch

        return map_sparse(self, lambda a: torch.as_tensor(a).to(device, non_blocking=non_blocking))

    def to_dense(self) -> Any:
        """Convert the rows to a dense matrix.

        Returns:
            An array or a tensor of shape (rows, dim). It is float32 if there are no values.

        Raises:
            ArgumentError: If the ids are a NumPy array and one of them is negative.
        """
        values, counts = self._values(), self.indptr[1:] - self.indptr[:-1]
        if isinstance(values, np.ndarray):
            if (lowest := self.indices.min(initial=0)) < 0:  # NumPy would count it from the end.
                raise ArgumentError(f"a Sparse cannot have the id {lowest}")
            dense = np.zeros(self.shape, values.dtype)
            np.add.at(dense, (np.repeat(np.arange(len(self)), counts), self.indices), values)
            return dense
        index = self._torch_rows(), self.indices
        return values.new_zeros(self.shape).index_put_(index, values, accumulate=True)

    def to_scipy(self) -> Any:
        """Convert the rows to a sparse array of SciPy.

        Returns:
            A `scipy.sparse.csr_array` that shares no memory with these rows.

        Raises:
            ResourceError: If SciPy is not installed.
        """
        try:
            from scipy.sparse import csr_array
        except ImportError:
            raise ResourceError("to_scipy needs SciPy; pip install scipy") from None
        values, indices, indptr = map(as_array, (self._values(), self.indices, self.indptr))
        # SciPy has no float16.
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        return csr_array((values, indices, indptr), self.shape, copy=True)

    def to_torch(self) -> Any:
        """Convert the rows to a sparse tensor of torch.

        Returns:
            A tensor with the layout `torch.sparse_csr`, in which each row's ids are sorted and
            distinct. On a GPU, each repeat of an id leaves a stored zero in some empty place, since
            the host would have to wait to learn the number of entries.
        """
        import torch

        rows = map_sparse(self, torch.as_tensor)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            if not rows.indices.is_cpu and len(self) * self.dim < 2**63:
                return rows._csr_of_known_size()
            index, values = torch.stack([rows._torch_rows(), rows.indices]), rows._values()
            matrix = torch.sparse_coo_tensor(index, values, self.shape, check_invariants=False)
            return matrix.coalesce().to_sparse_csr()

    def _csr_of_known_size(self) -> Any:
        """Return a CSR tensor with as many entries as there are ids, unless it has fewer places."""
        import torch

        values, ids, given = self._values(), self.indices.long(), len(self.indices)
        size = min(given, len(self) * self.dim)
        if is_found((ids < 0) | (ids >= self.dim), _OUTSIDE):
            raise ArgumentError(_OUTSIDE)
        numbers = torch.arange(size, device=values.device)
        # Enough of the matrix's first `size` places are empty to take a zero for each repeat.
        own = self._torch_rows().long() * self.dim + ids
        places, order = torch.cat([own, numbers]).sort(stable=True)
        is_first = places.diff(prepend=places[:1] - 1) != 0
        is_own, is_empty = is_first & (order < given), is_first & (order >= given)
        entries = (is_own | is_empty & (is_empty.cumsum(0) <= size - is_own.sum())).cumsum(0)
        terms = torch.cat([values, values.new_zeros(size)])[order]
        sums = values.new_zeros(size).index_add_(0, (entries - 1).clamp(min=0), terms)
        places = places[torch.searchsorted(entries, numbers + 1)]
        starts = torch.arange(len(self) + 1, device=values.device) * self.dim
        indptr, indices = torch.searchsorted(places, starts), places % self.dim
        return torch.sparse_csr_tensor(indptr, indices, sums, self.shape, check_invariants=False)

    def _readable_indptr(self) -> Any:
        """Return `indptr`, or its copy on the host, which is read with no wait for a device."""
        known = self._on_host
        return known[1] if known and known[0] is self.indptr else self.indptr

    def _remember(self, indptr: Any) -> None:
        """Keep a copy of these offsets, if they are on the host and its own are not."""
        if getattr(indptr, "is_cpu", True) and not getattr(self.indptr, "is_cpu", True):
            self._on_host = self.indptr, np.array(as_array(indptr))

    def _values(self) -> Any:
        if self.values is not None:
            return self.values
        if isinstance(self.indices, np.ndarray):
            return np.ones(len(self.indices), np.float32)
        return self.indices.new_ones(len(self.indices)).float()

    def _torch_rows(self) -> Any:
        import torch

        # Giving the size saves the host from waiting for the device.
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))


def unchecked_sparse(indptr: Any, indices: Any, values: Any, dim: int) -> Sparse:
    """Return a `Sparse` of arrays that are known to agree, without checking them."""
    rows = Sparse.__new__(Sparse)
    rows.indptr, rows.indices, rows.values, rows.dim = indptr, indices, values, dim
    rows._on_host = None
    return rows


def map_sparse(rows: Sparse, move: Callable[[Any], Any]) -> Sparse:
    """Return the rows with `move` applied to each of their arrays."""
    values = None if rows.values is None else move(rows.values)
    moved = unchecked_sparse(move(rows.indptr), move(rows.indices), values, rows.dim)
    moved._remember(rows._readable_indptr())
    return moved


def from_foreign(matrix: Any) -> Sparse | None:
    """Return a sparse array of SciPy or torch as a `Sparse`, or None if it has over two axes.

    An array with a single axis becomes one row.
    """
    if hasattr(matrix, "tocoo"):
        entries = matrix.tocoo()
        axes = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
        values = entries.data
    else:
        entries = matrix.detach().to_sparse_coo().coalesce()
        axes, values = as_array(entries.indices()), as_array(entries.values())
    if matrix.ndim not in (1, 2) or values.ndim != 1:
        return None
    *rows, dim = matrix.shape
    row = axes[0] if rows else np.zeros(len(values), np.int64)
    order = np.argsort(row, kind="stable")
    indptr = np.searchsorted(row[order], np.arange((rows[0] if rows else 1) + 1))
    return unchecked_sparse(indptr, axes[-1][order], values[order], dim)


def _are_offsets(indptr: Any, total: int) -> bool:
    if getattr(indptr, "is_cpu", True):
        return are_offsets(as_array(indptr), total)
    if indptr.ndim != 1 or not len(indptr) or indptr.is_floating_point():
        return False
    fault = (indptr[0] != 0) | (indptr[-1] != total) | (indptr[1:] < indptr[:-1]).any()
    return not is_found(fault, "the indptr of a Sparse must rise from 0 to the number of ids")


def _array(values: Any) -> Any:
    return values if hasattr(values, "dtype") else np.asarray(values)

"""The headers of files of token ids: NumPy's, llm.c's and the index of Megatron-LM.

An index of Megatron-LM has these parts, all little-endian:

- the magic, the version (`u64`), the code of the ids' type (`u8`), the number of sequences (`u64`)
  and the number of document bounds (`u64`);
- each sequence's length in ids (`i32`), and then each one's offset in the `.bin` in bytes (`i64`);
- the bounds (`i64`), which are 0 and then the number of sequences up to each document's end;
- in a multimodal data set, each sequence's mode (`i8`).

The index of fairseq, from which it derives, has the same magic and version, and no bounds.
"""

import io
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.errors import ArgumentError, DataError

HEAD_BYTES = 2**14
"""A header lies within this many bytes. NumPy's own reader refuses a longer one."""

_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
"""The codes 6 and 7 are floats. Only fairseq and forks of Megatron-LM have 9 and 10."""
_LLM_C_BYTES = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
"""The magic is a date, as in llm.c's files of other things, such as models and test questions."""
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and np.savez write; save the ids with np.save",
    b"version https://git-lfs": "a pointer of Git LFS; fetch the file itself with git lfs pull",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, so that it can be read by range",
    b"\x89HDF\r\n": "an HDF5 file; save the ids with np.save",
    _INDEX_MAGIC: "an index; name it and its tokens PREFIX.idx and PREFIX.bin",
}
_FEWEST_JUDGED = 256


class Layout(NamedTuple):
    """Where the ids of a file lie."""

    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]


class Index(NamedTuple):
    """The sizes of the parts of an index."""

    dtype: np.dtype[Any]
    header_bytes: int
    sequences: int
    bounds: int
    documents: int


def layout_of(path: str, size: int, head: bytes, dtype: np.dtype[Any] | None) -> Layout:
    """Return the layout of a file with no index, from its first `HEAD_BYTES`."""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_layout(path, size, head, dtype)
    magic = int.from_bytes(head[:4], "little")
    if 20240000 < magic < 20300000 and len(head) > 64 and not any(head[64:_LLM_C_BYTES]):
        return _llm_c_layout(path, size, head, dtype)
    for start, what in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise DataError(f"{path} holds no plain token ids. It is {what}")
    if dtype is None:
        raise ArgumentError(
            f"{path} has no header and no .idx that says of which type its ids are; pass the type "
            'that it was written with, such as dtype="uint16"'
        )
    if size % dtype.itemsize:
        raise DataError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype.name} ids; it is cut, "
            "or was written with another dtype"
        )
    _refuse_other_width(path, head, dtype)
    return Layout(dtype, 0, (size // dtype.itemsize,))


def require_dtype(path: str, stored: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    """Raise if `dtype=` contradicts what a file says of itself."""
    if given is not None and given.name != stored.name:
        raise ArgumentError(
            f"{path} says that the ids are {stored.name}, not {given.name}; leave dtype out. It is "
            "the type of files with no header, and schema= sets the type in a batch"
        )


def _npy_layout(path: str, size: int, head: bytes, given: np.dtype[Any] | None) -> Layout:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        # These read only a literal. Version 3 differs from 2 just in the names of record fields.
        readers = {1: npy.read_array_header_1_0} | dict.fromkeys((2, 3), npy.read_array_header_2_0)
        shape, is_by_column, dtype = readers[npy.read_magic(stream)[0]](stream)
    except Exception as error:  # NumPy's parser raises errors of many classes.
        raise DataError(f"{path} has a cut or damaged .npy header: {error!r:.200}") from None
    if dtype.kind not in "iu" or not shape or min(shape) < 0:
        raise DataError(f"{path} holds {dtype} of shape {shape}, and no array of whole numbers")
    if is_by_column and sum(each > 1 for each in shape) > 1:
        raise DataError(
            f"{path} is stored column by column; save np.ascontiguousarray of it, so that the ids "
            "of a row lie together"
        )
    require_dtype(path, dtype, given)
    layout = Layout(dtype, stream.tell(), shape)
    _require_size(path, size, layout)
    return layout


def _llm_c_layout(path: str, size: int, head: bytes, given: np.dtype[Any] | None) -> Layout:
    magic, _, count = struct.unpack_from("<3I", head)
    if magic not in _LLM_C_TYPES:
        raise DataError(
            f"{path} has a header like llm.c's, but its magic {magic} is not that of a file of "
            "tokens; leave it out with a pattern"
        )
    dtype = np.dtype(_LLM_C_TYPES[magic])
    if given is not None and size == _LLM_C_BYTES + count * given.itemsize:
        dtype = given  # Forks keep the magic for ids of other widths.
    layout = Layout(dtype, _LLM_C_BYTES, (count,))
    _require_size(path, size, layout)
    require_dtype(path, dtype, given)
    return layout


def _require_size(path: str, size: int, layout: Layout) -> None:
    count = math.prod(layout.shape)
    if size != (wanted := layout.offset + count * layout.dtype.itemsize):
        raise DataError(
            f"{path} has {size:,} bytes, but its header promises {count:,} {layout.dtype.name} "
            f"ids, which end at byte {wanted:,}; it is cut, damaged or joined with another file"
        )


def _refuse_other_width(path: str, head: bytes, dtype: np.dtype[Any]) -> None:
    """Raise if the first ids have a pattern that only reading them at a wrong width gives."""
    width = dtype.itemsize
    if len(head := head[: len(head) // 16 * 16]) < _FEWEST_JUDGED * width or dtype.str[0] == ">":
        return
    likely = width
    while likely in (2, 4) and _is_half_of_an_id(np.frombuffer(head, f"<u{likely}")):
        likely *= 2
    while 2 < likely <= width and _is_two_ids(np.frombuffer(head, f"<u{likely // 2}")):
        likely //= 2
    if likely != width:
        name = {2: "uint16", 4: "uint32", 8: "int64"}[likely]
        raise ArgumentError(
            f"{path} does not hold {dtype.name} ids: read so, it begins with "
            f'{np.frombuffer(head, dtype, 6).tolist()}; pass dtype="{name}". If those ids are '
            "right, give a np.memmap of the file to from_arrays"
        )


def _is_half_of_an_id(numbers: Any) -> bool:
    """Tell whether each second number is next to 0, as the upper half of an id is."""
    lower, upper = numbers[::2], numbers[1::2]
    return bool(upper.max() <= 4 and len(np.unique(lower)) > 16)


def _is_two_ids(halves: Any) -> bool:
    """Tell whether both halves of the numbers come from one vocabulary, as no id's halves do."""
    lower, upper = int(halves[::2].max()), int(halves[1::2].max())
    is_alike = lower < 2 * upper and upper < 2 * lower < 1.98 * np.iinfo(halves.dtype).max
    return bool(is_alike and (halves[1::2] > 255).mean() > 0.5)


def is_foreign_index(head: bytes) -> bool:
    """Tell whether an `.idx` that begins so is neither Megatron's nor a cut one of those."""
    return not _INDEX_MAGIC.startswith(head[: len(_INDEX_MAGIC)])


def read_index(path: str, size: int, read_at: Callable[[int, int], bytes], data_size: int) -> Index:
    """Return what an index holds, after checking its ends against the size of its `.bin`."""
    if is_foreign_index(head := read_at(34, 0)):
        raise DataError(
            f"{path} is not in the mmap format of Megatron-LM, since it begins with {head[:9]!r}; "
            "pass length= and dtype= to read the .bin without it"
        )
    if len(head) < 26:
        raise DataError(f"{path} is cut: it ends at byte {size}, within its header")
    version, code, sequences, bounds = struct.unpack_from("<QBQQ", head.ljust(34, b"\0"), 9)
    if version != 1:
        raise DataError(f"{path} is an index of version {version}, and only version 1 is known")
    if code not in _INDEX_TYPES:
        raise DataError(f"{path} gives the type code {code}, which is none of whole numbers")
    dtype, header = np.dtype(_INDEX_TYPES[code]), 34
    if size == 26 + 12 * sequences:
        header, bounds = 26, 0
    elif size - (wanted := 34 + 12 * sequences + 8 * bounds) not in (0, sequences):
        raise DataError(
            f"{path} has {size:,} bytes, but its header promises {sequences:,} sequences, and "
            f"{wanted:,} bytes; it is cut or damaged"
        )

    def number(width: int, offset: int) -> int:
        return int.from_bytes(read_at(width, header + offset), "little", signed=True)

    start = end = 0
    if sequences:
        start = number(8, 4 * sequences)
        end = number(8, 12 * sequences - 8) + number(4, 4 * sequences - 4) * dtype.itemsize
    if (start, end) != (0, data_size):
        raise DataError(
            f"{path} describes the bytes {start:,} to {end:,}, but its .bin has {data_size:,}; one "
            "of them is cut, or they do not belong together"
        )
    if bounds < 2:  # No document was ever ended, so each sequence is one.
        return Index(dtype, header, sequences, 0, sequences)
    first, last = number(8, 12 * sequences), number(8, 12 * sequences + 8 * bounds - 8)
    if first or not 0 <= last <= sequences:
        raise DataError(
            f"{path} is damaged: its documents hold the sequences {first:,} to {last:,}, but it "
            f"has {sequences:,}"
        )
    # Sequences after the last bound are a document that was not ended.
    return Index(dtype, header, sequences, bounds, bounds - (last == sequences))

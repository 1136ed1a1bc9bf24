"""Writers of token files, in the layouts of the programs that make them."""

import struct
from pathlib import Path

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def write_megatron(prefix, documents, dtype="uint16", bounds=None, modes=False, fairseq=False):
    """Each document is a list of sequences. `bounds` replaces the true ends of the documents."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    sequences = [sequence for document in documents for sequence in document]
    np.array([n for sequence in sequences for n in sequence], dtype).tofile(f"{prefix}.bin")
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.array(np.cumsum([0, *map(len, documents)]) if bounds is None else bounds, "<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[dtype], len(sequences))
    parts = [head, struct.pack("<Q", len(bounds)), lengths, offsets, bounds]
    parts = [head, lengths, offsets] if fairseq else parts + [b"\1" * len(sequences)] * modes
    Path(f"{prefix}.idx").write_bytes(b"".join(parts))
    return prefix


def write_llm_c(path, ids, magic=20240520, version=1):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + ids.tobytes())
    return path


def some_ids(count, dtype="uint16", seed=0, vocabulary=50_257):
    most = min(vocabulary, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(0, most, count).astype(dtype)


def some_documents(count, seed=0):
    """They have up to three sequences each, and some of both are empty."""
    rng = np.random.default_rng(seed)
    return [
        [rng.integers(1, 100, rng.integers(9)).tolist() for _ in range(rng.integers(4))]
        for _ in range(count)
    ]


def joined(documents):
    return [[n for sequence in document for n in sequence] for document in documents]

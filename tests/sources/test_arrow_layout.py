"""A gather by addresses gives what Arrow's own `take` gives."""

import datetime
import decimal
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from raydata_feed.sources.arrow_layout import Layout
from raydata_feed.sources.arrow_memory import MemoryBuilder, OutOfBounds

LEAVES = {
    pa.bool_(): lambda rng: rng.random() < 0.5,
    pa.int8(): lambda rng: rng.randrange(-99, 99),
    pa.float64(): lambda rng: rng.random(),
    pa.null(): lambda rng: None,
    pa.date32(): lambda rng: datetime.date.fromordinal(rng.randrange(1, 999_999)),
    pa.decimal128(9, 2): lambda rng: decimal.Decimal(rng.randrange(9999)) / 100,
    pa.binary(3): lambda rng: rng.randbytes(3),
    pa.string(): lambda rng: "é" * rng.randrange(20),
    pa.string_view(): lambda rng: "é" * rng.randrange(20),
    pa.large_binary(): lambda rng: rng.randbytes(rng.choice([0, 5, 40, 40, 9000])),
}


def random_type(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(list(LEAVES))
    inner = random_type(rng, depth - 1)
    members = pa.struct({"a": inner, "b": random_type(rng, depth - 1)})
    lists = pa.list_(inner), pa.large_list(inner), pa.list_(inner, 2)
    return rng.choice([*lists, members, pa.map_(pa.string(), inner)])


def random_value(rng, kind, nulls):
    if rng.random() < nulls:
        return None
    if pa.types.is_struct(kind):
        return {member.name: random_value(rng, member.type, nulls) for member in kind}
    if pa.types.is_map(kind):
        return [(str(n), random_value(rng, kind.item_type, nulls)) for n in range(rng.randrange(3))]
    if kind in LEAVES:
        return LEAVES[kind](rng)
    count = getattr(kind, "list_size", rng.randrange(4))
    return [random_value(rng, kind.value_type, nulls) for _ in range(count)]


def laid_out(chunks):
    builder = MemoryBuilder([])
    layout = Layout(chunks, chunks[0].type, builder.address_of)
    return pickle.loads(pickle.dumps((layout, builder.finish())))


def test_random_rows_of_random_sliced_chunks_keep_their_values():
    for seed in range(100):
        rng = random.Random(seed)
        kind, chunks = random_type(rng, 3), []
        for _ in range(rng.randint(1, 4)):
            nulls = rng.choice([0, 0.3])
            values = [random_value(rng, kind, nulls) for _ in range(rng.randrange(25))]
            chunks.append(pa.array(values, kind).slice(min(rng.randrange(10), len(values))))
        values = [value for chunk in chunks for value in chunk.to_pylist()]
        rows = rng.choices(range(len(values)), k=rng.randrange(30)) if values else []
        layout, memory = laid_out(chunks)
        taken = layout.take(np.array(rows, np.int64), memory)
        taken.validate(full=True)
        assert taken.to_pylist() == [values[row] for row in rows], (seed, kind)


@pytest.mark.parametrize("wrong", [-5, 1, 2**30])
@pytest.mark.parametrize("values", [["abc", "de", "f"], [[1, 2, 3], [4, 5], [6]]])
def test_a_damaged_offset_is_never_followed(values, wrong):
    array = pa.array(values)
    np.frombuffer(array.buffers()[1], np.int32)[2] = wrong
    layout, memory = laid_out([array])
    with pytest.raises(OutOfBounds):
        layout.take(np.arange(3), memory)

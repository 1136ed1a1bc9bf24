"""What the footer of a file from `write_parquet` says about its null times, and about NaT."""

import base64
import json
import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.column import Columns
from raydata_feed.columns.null_times import (
    BOTH,
    NAT,
    NAT_BITS,
    NULL,
    exported_field,
    nat_bits,
    null_meaning,
)
from raydata_feed.columns.types import Schema

ARROW_SCHEMA = b"ARROW:schema"


class NullTimes:
    """It watches the row groups that are written, to tell at the end what their nulls mean."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        timed = [name for name, kind in schema.items() if null_meaning(exported_field(name, kind))]
        self._bits: dict[str, list[list[Any]]] = {name: [] for name in timed}
        self._with_nat: set[str] = set()
        self._with_null: set[str] = set()

    def add(self, columns: Columns) -> None:
        for name, groups in self._bits.items():
            bits = nat_bits(columns[name])
            packed = base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()
            groups.append([len(bits), packed])
            self._with_nat.update([name] * bool(bits.any()))
            self._with_null.update([name] * (not bits.all()))

    def metadata(self) -> dict[Any, Any]:
        """Return the entries to add to the footer. One replaces the schema that it began with."""
        if not self._with_null:
            return {}
        meanings = {name: BOTH if name in self._with_nat else NULL for name in self._with_null}
        fields = [exported_field(n, kind, meanings.get(n, NAT)) for n, kind in self._schema.items()]
        entries: dict[Any, Any] = {ARROW_SCHEMA: base64.b64encode(pa.schema(fields).serialize())}
        if both := {name: bits for name, bits in self._bits.items() if meanings.get(name) == BOTH}:
            entries[NAT_BITS] = json.dumps(both)
        return entries


def stored_nat_bits(metadata: Any, name: str, group: int) -> Array:
    """Return the `nat_bits` of a field in a row group, or none if the footer lacks them.

    A tool that has copied the file may have kept the field's mark, and not the bits.
    """
    try:
        count, packed = json.loads(metadata.metadata[NAT_BITS.encode()])[name][group]
        data = zlib.decompressobj().decompress(base64.b64decode(packed), count // 8 + 1)
        return np.unpackbits(np.frombuffer(data, np.uint8))[:count].view(bool)
    except (LookupError, TypeError, ValueError, OverflowError, zlib.error):
        return np.zeros(0, bool)

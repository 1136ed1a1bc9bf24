"""Thrift's compact protocol, in which Parquet stores its footer and the header of each page.

A struct is a dict of field number to `(type, value)`, and a list is `(item type, items)`. So what
was read can be written again, without a definition of its fields.
"""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
Struct = dict[int, tuple[int, Any]]
_MOST_DEPTH = 16


class Reader:
    """It reads values from bytes. It raises `IndexError` at their end, and else `ValueError`."""

    def __init__(self, data: Any, at: int = 0) -> None:
        self._data, self.at = data, at

    def struct(self, depth: int = 0) -> Struct:
        fields: Struct = {}
        number = 0
        while head := self._byte():
            kind = head & 15
            number = number + (head >> 4) if head >> 4 else self._value(I16, depth)
            fields[number] = kind, None if kind in (TRUE, FALSE) else self._value(kind, depth)
        return fields

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a number in its metadata has no end")

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]  # type: ignore[no-any-return]

    def _value(self, kind: int, depth: int) -> Any:
        if I16 <= kind <= I64:
            number = self.varint()
            return (number >> 1) ^ -(number & 1)
        if TRUE <= kind <= BYTE:
            return self._byte()
        if kind in (DOUBLE, BINARY):
            size = 8 if kind == DOUBLE else self.varint()
            self.at += size
            return bytes(self._data[self.at - size : self.at])
        if depth > _MOST_DEPTH or kind not in (LIST, SET, STRUCT):
            raise ValueError("its metadata has a value of no known type")
        if kind == STRUCT:
            return self.struct(depth + 1)
        head = self._byte()
        count = self.varint() if head >> 4 == 15 else head >> 4
        return head & 15, [self._value(head & 15, depth + 1) for _ in range(count)]


def varint(number: int) -> bytes:
    data = bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    data.append(number)
    return bytes(data)


def encode(value: Any, kind: int = STRUCT) -> bytes:
    if I16 <= kind <= I64:
        return varint((value << 1) ^ (value >> 63))
    if kind <= BYTE:
        return b"" if value is None else bytes([value])
    if kind in (DOUBLE, BINARY):
        return (varint(len(value)) if kind == BINARY else b"") + bytes(value)
    if kind == STRUCT:
        fields = (bytes([k]) + encode(n, I16) + encode(v, k) for n, (k, v) in value.items())
        return b"".join(fields) + b"\0"
    item, items = value
    return bytes([0xF0 | item]) + varint(len(items)) + b"".join(encode(v, item) for v in items)

"""The text in which saved state holds a run's ledger, and the outline of its feed."""

import base64
import json
import zlib
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.plan.ledger import Change, Ledger, Origin, Seeds
from raydata_feed.plan.marks import NOTHING, WHOLE, Mark
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position, part_from_json, part_to_json
from raydata_feed.recipe.outline import Outline

_MOST_BYTES = 2**28


class SavedRun(NamedTuple):
    outline: Outline
    ledger: Ledger
    check: str
    """This is the checksum of the position with which it was saved."""


def text_of(run: SavedRun) -> str:
    """Return it as compressed JSON."""
    ledger, coder = run.ledger, Coder()
    tokens = sorted([*path, count] for path, count in ledger.tokens.items() if count)
    plain = [run.check, coder.outline(run.outline), coder.mark(ledger.marks), ledger.rows, tokens]
    changed = None
    if change := ledger.change:
        origin, marks = coder.origin(change.origin), coder.mark(change.marks)
        changed = [change.at.to_json(), origin, marks, change.key, change.retired]
    whole = [*plain, ledger.is_known, changed, list(coder.tables)]
    return _packed(json.dumps(whole, separators=(",", ":")).encode())


def run_of(text: Any) -> SavedRun:
    """Return what `text_of` was given, or raise a `ValueError`."""
    try:
        check, outline, marks, rows, counts, is_known, changed, tables = json.loads(_unpacked(text))
        decoder, change = Decoder(tables), None
        if changed:
            at, origin, first_marks, key, retired = changed
            origin, first_marks = decoder.origin(origin), decoder.mark(first_marks)
            change = Change(Position.from_json(at), origin, first_marks, key, retired)
        outline, tokens = decoder.outline(outline), {tuple(own[:-1]): own[-1] for own in counts}
        ledger = Ledger(outline.blank(), decoder.mark(marks), rows, tokens, change, is_known)
    except (ValueError, TypeError, LookupError, zlib.error):
        raise ValueError("ledger is damaged") from None
    return SavedRun(outline, ledger, check)


class Coder:
    """It turns trees into lists. Their tables are kept apart, so that each is stored once."""

    def __init__(self) -> None:
        self.tables: dict[str, int] = {}

    def outline(self, level: Outline) -> list[Any]:
        own = level.kind, level.settings, level.steps, level.rows, level.seeds, level.name
        return [*own, level.share, level.weigher, *map(self.outline, level.parts)]

    def mark(self, mark: Mark) -> list[Any]:
        flags = mark.is_rough + 2 * mark.is_mix + 4 * mark.begun
        own = part_to_json(mark.at), self._table(mark.used), mark.rows, flags, mark.ahead
        return [*own, *map(self.mark, mark.parts)]

    def origin(self, origin: Origin) -> list[Any]:
        own = part_to_json(origin.at), self._table(origin.used), origin.rows, origin.seeds
        return [*own, origin.first_pass, origin.anchor, *map(self.origin, origin.parts)]

    def _table(self, table: Ints) -> int:
        """Return the table's number, or 0 if it is empty."""
        if not len(table):
            return 0
        # Most of the names rise by small steps, and most of the ranges are whole.
        starts, stops = table[:, -2], table[:, -1]
        lengths = np.where(stops == WHOLE, 0, stops - starts)
        steps = np.diff(np.column_stack([table[:, :-2], starts]), axis=0, prepend=0)
        texts = []
        for column in (*steps.T, lengths):
            rest = column[1:]
            kind = np.min_scalar_type(-1 - int(np.abs(rest).max(initial=0))).newbyteorder("<")
            # The bytes of one significance are alike, so they compress better side by side.
            planes = rest.astype(kind).view(np.uint8).reshape(-1, kind.itemsize).T.tobytes()
            is_sparse = int(np.count_nonzero(rest)) < len(rest) // 8
            texts.append(f"{column[0]} {kind.itemsize} {_packed(planes, is_sparse)}")
        return self.tables.setdefault(",".join(texts), len(self.tables) + 1)


class Decoder:
    def __init__(self, tables: list[str]) -> None:
        self._tables = [NOTHING, *map(_table_of, tables)]

    def outline(self, plain: list[Any]) -> Outline:
        kind, settings, steps, rows, seeds, name, share, weigher, *parts = plain
        own = tuple(settings), tuple(steps), rows, _seeds(seeds), name, share, weigher
        return Outline(kind, *own, tuple(map(self.outline, parts)))

    def mark(self, plain: list[Any]) -> Mark:
        at, table, rows, flags, ahead, *parts = plain
        own = part_from_json(at), self._tables[table], rows, bool(flags & 1), bool(flags & 2)
        return Mark(*own, tuple(map(self.mark, parts)), ahead, flags >> 2)

    def origin(self, plain: list[Any]) -> Origin:
        at, table, rows, seeds, first_pass, (epoch, place), *parts = plain
        own = part_from_json(at), self._tables[table], rows, _seeds(seeds), first_pass
        return Origin(*own, (epoch, place), tuple(map(self.origin, parts)))


def _seeds(plain: Any) -> Seeds | None:
    return None if plain is None else Seeds(plain[0], tuple(plain[1]))


def _table_of(text: str) -> Ints:
    columns = []
    for first, size, packed in (column.split(" ") for column in text.split(",")):
        planes = np.frombuffer(_unpacked(packed), np.uint8).reshape(int(size), -1)
        rest = np.ascontiguousarray(planes.T).reshape(-1).view(f"<i{size}")
        columns.append(np.append(int(first), rest.astype(np.int64)))
    *steps, lengths = columns
    names = np.column_stack(steps).cumsum(axis=0)
    return np.column_stack([names, np.where(lengths, names[:, -1] + lengths, WHOLE)])


def _packed(data: bytes, has_repeats: bool = True) -> str:
    """Return the bytes as text. Looking for repeats in random data would only make it longer."""
    strategy = zlib.Z_DEFAULT_STRATEGY if has_repeats else zlib.Z_HUFFMAN_ONLY
    packers = [zlib.compressobj(strategy=own) for own in dict.fromkeys([zlib.Z_RLE, strategy])]
    packed = min((packer.compress(data) + packer.flush() for packer in packers), key=len)
    return base64.b64encode(packed).decode()


def _unpacked(text: str) -> bytes:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(base64.b64decode(text, validate=True), _MOST_BYTES)
    if not unpacker.eof:
        raise ValueError("it is cut short")
    return data

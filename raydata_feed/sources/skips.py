"""How a source tells of the records that `on_error="skip"` has left out of what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydata_feed.columns.block import Block


@dataclass(frozen=True, eq=False)
class BlockWithSkips(Block):
    """A chunk's rows, with a line of text for each record that is left out."""

    skipped: Sequence[str]


class ColumnsWithSkips(dict[str, Any]):
    """Some columns of a stream, with a line of text for each record that is left out."""

    skipped: Sequence[str] = ()


def skipped_in(rows: object) -> Sequence[str]:
    return rows.skipped if isinstance(rows, BlockWithSkips | ColumnsWithSkips) else ()

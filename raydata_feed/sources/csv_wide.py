"""The source of CSV files, which have larger chunks if they have hundreds of columns.

Each column of each chunk has a fixed cost. With chunks of one size, ten times the columns would
make ten times the chunks, and so a hundred times that cost.
"""

import copy

from raydata_feed.columns.block import width_factor
from raydata_feed.columns.fit import Declared
from raydata_feed.sources.csv import Csv
from raydata_feed.sources.protocol import Source
from raydata_feed.sources.text import Ranges, are_plain, codec_name, text_source
from raydata_feed.storage.file import File


def csv_source(files: list[File], form: Csv, declared: Declared, encoding: str) -> Source:
    codec = codec_name(encoding)
    make = _WideRanges if are_plain(files, codec) else text_source
    return make(files, form, declared, codec)


class _WideRanges(Ranges):
    def __init__(self, files: list[File], form: Csv, declared: Declared, encoding: str) -> None:
        self._unlearnt, self._is_joined = copy.copy(form), False
        super().__init__(files, form, declared, encoding)

    def _starts(self, file: File) -> list[int]:
        starts = super()._starts(file)
        joined = starts[:: width_factor(len(self.schema))]
        self._is_joined |= len(joined) < len(starts)
        return joined

    def identity(self) -> object:
        return (super().identity(), "wide") if self._is_joined else super().identity()

    def with_former_chunks(self) -> Source:
        if not self._is_joined:
            return self
        narrow = Ranges([*self.files], copy.copy(self._unlearnt), self._types, self._encoding)
        return narrow if narrow.schema == self.schema else narrow.project(tuple(self.schema))

    def upgrade_step(self) -> str | None:
        if not self._is_joined:
            return super().upgrade_step()
        return (
            f"it read the many columns of {self} in smaller chunks; to resume, use a loader with "
            "readers of its own, and not a shared or a served one"
        )

"""This module holds `Written`, the report of a call that stores rows."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Written:
    """This is the report that `Feed.write_recordio`, `write_parquet` and `index_recordio` return.

    Attributes:
        num_rows: The number of rows in the files.
        shards: The paths of the files, in the order of their rows. They are URLs if the destination
            was given as one.
        nbytes: The size of the files in bytes.
        kept_shards: How many of the files an interrupted job had already finished.
        skipped_rows: How many rows `on_error="skip"` dropped in this run.
    """

    num_rows: int
    shards: list[str] = field(repr=False)
    nbytes: int
    kept_shards: int = 0
    skipped_rows: int = 0

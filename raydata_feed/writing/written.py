"""`Written`: what a call that stores rows returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Written:
    num_rows: int
    shards: list[str] = field(repr=False)
    """Their paths, in the order of the rows. They are URLs if the place was given as one."""
    nbytes: int
    kept_shards: int = 0
    """How many an interrupted job had finished."""
    skipped_rows: int = 0
    """How many rows `on_error="skip"` dropped in this run."""

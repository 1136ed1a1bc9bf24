"""The progress bar."""

import shutil
from typing import Any

from tqdm import tqdm


def progress_bar(
    shown: bool | None, doing: str, total: int | None, unit: str = " rows", initial: int = 0
) -> Any:
    """With `shown=None` it shows only on a terminal."""
    # Left to itself, tqdm draws nothing on a terminal that reports no size, as a container's may.
    columns, lines = shutil.get_terminal_size()
    return tqdm(
        desc=doing,
        total=total,
        unit=unit,
        unit_scale=True,
        initial=initial,
        disable=None if shown is None else not shown,
        ncols=columns - 1,
        nrows=lines,
    )

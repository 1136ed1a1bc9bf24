"""The progress bar."""

from typing import Any

from tqdm import tqdm


def progress_bar(
    shown: bool | None, doing: str, total: int | None, unit: str = " rows", initial: int = 0
) -> Any:
    """With `shown=None` it shows only on a terminal."""
    disable = None if shown is None else not shown
    return tqdm(
        desc=doing, total=total, unit=unit, unit_scale=True, initial=initial, disable=disable
    )

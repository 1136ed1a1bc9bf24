"""The progress bar of writing, indexing and verifying."""

import shutil
import threading
import weakref
from typing import Any, ClassVar

from tqdm import tqdm


def progress_bar(
    shown: bool | None, doing: str, total: int | None, unit: str = " rows", initial: int = 0
) -> Any:
    """Return a tqdm bar. With `shown=None`, it shows only on a terminal."""

    class Bar(tqdm):  # type: ignore[type-arg]
        """A bar with its own lock. A killed process never releases the one that others share."""

        monitor_interval = 0
        _instances: ClassVar[Any] = weakref.WeakSet()

    Bar.set_lock(threading.RLock())
    # Left to itself, tqdm draws nothing on a terminal that reports no size, as a container's may.
    columns, lines = shutil.get_terminal_size()
    return Bar(
        desc=doing,
        total=total,
        unit=unit,
        unit_scale=True,
        initial=initial,
        disable=None if shown is None else not shown,
        ncols=columns - 1,
        nrows=lines,
    )

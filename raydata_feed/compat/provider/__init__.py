"""PyDataProvider2. `from raydata_feed.compat.provider import *` gives what its providers use."""

from raydata_feed.compat.provider import _types
from raydata_feed.compat.provider._provider import CacheType, provider
from raydata_feed.compat.provider._types import *  # noqa: F403

xrange = range

__all__ = ["CacheType", "provider", "xrange"]
__all__ += _types.__all__

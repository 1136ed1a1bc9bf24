"""A cheap sample of users' Python data, which tells different data from the same loaded again.

Saved state holds digests of these samples, so what they take must not change.
"""

from typing import Any

import numpy as np

from raydata_feed.plan.keys import KeyPurpose, key_of, keys_of
from raydata_feed.plan.permutation import Ints
from raydata_feed.usercode.bound_values import sampler_for
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.reads import Reads
from raydata_feed.usercode.sampler import Sampler


def sampled_indices(count: int, most: int) -> Ints:
    """Return all indices below `count`, or else the first, the last and random ones between."""
    if count <= most:
        return np.arange(count)
    drawn = keys_of(key_of(KeyPurpose.SAMPLE), np.arange(most - 2)) % np.uint64(count)
    return np.unique(np.append(drawn.astype(np.int64), [0, count - 1]))


def sample_of_value(value: Any) -> Any:
    """Return some of the numbers and text of rows, or None if they are of an unknown kind."""
    return Sampler(Purpose.ROWS).sample(value)


def sample_of_data_set(items: Any) -> Any:
    """Return a sample of a list, or of the values from which a data set makes its rows.

    No item is looked up, since that is user code, which may be slow and may draw at random.
    """
    if isinstance(items, list | tuple):
        return sample_of_value(items)
    return sampler_for(Reads(Purpose.SOURCE), Purpose.SOURCE).sample(items)

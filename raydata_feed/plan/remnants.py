"""The packing of what is left of sequences whose other tokens were used before a change."""

import numpy as np

from raydata_feed.plan.packing import Pieces
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.weights import stretches


def tokens_left(tokens: Ints, spent: Ints) -> Ints:
    """Return the sequences' token counts without the ranges in the table `spent`."""
    if not len(spent):
        return tokens
    left, sequences = tokens.copy(), spent[:, 0]
    ranges = np.minimum(spent[:, -2:], tokens[sequences, None])
    np.subtract.at(left, sequences, ranges[:, 1] - ranges[:, 0])
    return left


def in_place(pieces: Pieces, tokens: Ints, spent: Ints) -> Pieces:
    """Turn pieces of what is left into pieces of the sequences. One that spans a gap is divided."""
    if not len(spent) or not len(pieces):
        return pieces
    bounds, sequences = np.append(0, tokens.cumsum()), spent[:, 0]
    gaps = np.minimum(spent[:, -2:], tokens[sequences, None]) + bounds[sequences, None]
    # The remnants lie between the gaps and the sequences' ends, in all sequences joined.
    starts = np.sort(np.append(bounds[:-1], gaps[:, 1]))
    sizes = np.sort(np.append(bounds[1:], gaps[:, 0])) - starts
    starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    firsts, left = sizes.cumsum() - sizes, tokens_left(tokens, spent)
    begins = (left.cumsum() - left)[pieces.sequences] + pieces.starts
    ends = begins + pieces.lengths
    first = firsts.searchsorted(begins, "right") - 1
    counts = firsts.searchsorted(ends) - first
    remnants, owners = stretches(first, counts), pieces.sequences.repeat(counts)
    begins = np.maximum(begins.repeat(counts), firsts[remnants])
    lengths = np.minimum(ends.repeat(counts), (firsts + sizes)[remnants]) - begins
    own_starts = begins - firsts[remnants] + starts[remnants] - bounds[owners]
    offsets = np.append(0, counts.cumsum())[pieces.offsets]
    return Pieces(owners, own_starts, lengths, offsets).narrowed()

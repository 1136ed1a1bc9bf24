"""What each feed of a mix has given in the whole run, for `stats()`."""

from functools import reduce
from typing import Any

from raydata_feed.plan.ledger import Ledger
from raydata_feed.plan.marks import PARTS, Mark
from raydata_feed.recipe.outline import Outline


def feed_figures(outline: Outline, ledger: Ledger) -> dict[str, dict[str, Any]]:
    """Return the rows, tokens and passes of each feed of a mix, by its name."""
    figures = {}
    for path, label, feed in outline.feeds():
        mark = reduce(lambda whole, part: whole.parts[part], path, ledger.marks)
        tokens = ledger.tokens.get(path)
        if not tokens:
            tokens = mark.rows * feed.width if feed.width else None if mark.rows else 0
        elif tokens < 0:
            tokens = None
        figures[label] = {"rows": mark.rows, "tokens": tokens, "passes": _passes(feed, mark)}
    return figures


def _passes(feed: Outline, mark: Mark) -> float:
    """Return how often the feed was read through. Its windows are taken to be equally long."""
    if feed.rows:
        return (mark.rows + mark.begun / PARTS) / feed.rows
    while feed.parts:
        feed, mark = feed.parts[0], mark.parts[0]
    rows = mark.at.place + mark.ahead + mark.begun / PARTS
    share = mark.at.window / feed.windows + (rows / feed.length if feed.length else 0)
    is_sized = feed.length or feed.windows > 1
    return mark.at.epoch + (min(share, 1.0) if is_sized else 0.0)

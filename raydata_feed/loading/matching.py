"""Which feed of a saved run each feed of a changed one continues."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raydata_feed.errors import StateError
from raydata_feed.recipe.outline import SOURCE_SETTINGS, Outline

_HINTS = {
    "data": "the files' names and sizes, or the rows' count and types",
    "set of rows": "subset, take, split or sample, with the steps that decide them or fill a cache",
    "content": "a sample of the data; if the rows are the same after all, pass same_feed=True",
}


@dataclass(frozen=True, eq=False)
class Member:
    """A feed that holds no mix. Its label is empty if it is in none either."""

    label: str
    outline: Outline
    is_retired: bool = False

    def __str__(self) -> str:
        if self.is_named:
            return f"feed {self.label!r}"
        return f"feed {self.label}" if self.label else "the feed"

    @property
    def is_named(self) -> bool:
        return isinstance(self.outline.name, str)

    @property
    def settings(self) -> tuple[str, ...]:
        return self.outline.bottom.settings


def refusal(reason: str) -> StateError:
    return StateError(f"this change cannot keep each feed's place: {reason}")


def matched(old: Sequence[Member], new: Sequence[Member], same_feed: bool) -> dict[Member, Member]:
    """Return the old feed of each new one that has any, or raise `StateError`."""
    size = len(SOURCE_SETTINGS) - same_feed
    by_label = {feed.label: feed for feed in old if feed.is_named}
    pairs = {feed: by_label[feed.label] for feed in new if feed.is_named and feed.label in by_label}

    def data(feed: Member) -> tuple[str, ...]:
        return feed.settings[:2] + feed.settings[3:size]

    def whole(feed: Member) -> tuple[object, ...]:
        return feed.settings[:size], _steps(feed.outline)

    # Feeds of the same data are told apart by as much of the rest as has stayed the same.
    for key in (whole, lambda feed: feed.settings[:size], data):
        groups: dict[object, tuple[list[Member], list[Member]]] = defaultdict(lambda: ([], []))
        taken = {*pairs, *pairs.values()}
        for side, feeds in enumerate((old, new)):
            for feed in (feed for feed in feeds if feed not in taken):
                groups[key(feed)][side].append(feed)
        for before, after in groups.values():
            # A new name with another seed is a new feed, which the user has asked for.
            if key is not data or not all(feed.is_named for feed in (*before, *after)):
                pairs |= _in_order(before, after)
    taken = {*pairs, *pairs.values()}
    gone = [feed for feed in old if feed not in taken and not (feed.is_named or feed.is_retired)]
    added = [feed for feed in new if feed not in taken]
    if len(gone) == len(added) == len(new) == 1:
        pairs[added[0]] = gone[0]
    elif gone and not pairs:
        raise refusal(f"no feed has the data that {gone[0]} had")
    elif gone and (unnamed := [feed for feed in added if not feed.is_named]):
        raise _unclear(f"{unnamed[0]} may be new, or be what was {gone[0]} with other data")
    for feed, earlier in pairs.items():
        for name, here, there in zip(
            SOURCE_SETTINGS[:size], feed.settings, earlier.settings, strict=False
        ):
            if here != there:
                hint = f" (a digest of {_HINTS[name]})" if name in _HINTS else ""
                raise refusal(
                    f"the {name} of {feed}{hint} is {here} here but was {there}. To read it from "
                    "its start, make it a feed of a mix under a new name"
                )
    return pairs


def _steps(outline: Outline) -> tuple[object, ...]:
    return outline.steps, *map(_steps, outline.parts)


def _in_order(before: list[Member], after: list[Member]) -> dict[Member, Member]:
    """Pair feeds that nothing else tells apart."""
    active = [feed for feed in before if not feed.is_retired]
    before = active if len(active) >= len(after) else before
    # Named feeds keep their marks or begin afresh in the order of their names.
    has_names = all(feed.is_named for feed in max(before, after, key=len))
    if before and after and len(before) != len(after) and not has_names:
        raise _unclear(f"{len(after)} feed(s) have the data that {len(before)} had")
    return dict(zip(after, before, strict=False))


def _unclear(reason: str) -> StateError:
    return refusal(f'{reason}. Give the feeds names, as in rf.mix({{"web": web, ...}}, ...)')

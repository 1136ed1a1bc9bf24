"""The planning of a change: where each level of a new feed goes on from a saved run's marks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from raydata_feed.loading.ledger_text import Coder, Decoder
from raydata_feed.loading.matching import Member, matched, refusal
from raydata_feed.plan.ledger import UNCOUNTED, Change, Ledger, Origin
from raydata_feed.plan.marks import Mark, without_pieces
from raydata_feed.plan.position import PackBookmark, Position
from raydata_feed.plan.provenance import Path
from raydata_feed.recipe.outline import EXPANDS, Outline
from raydata_feed.recipe.recipe import digest

_PACK = "pack "


@dataclass(frozen=True, eq=False)
class _Level:
    """One level of the saved run."""

    outline: Outline
    origin: Origin
    mark: Mark
    above: tuple[str, ...]
    """These are the steps and packings that its rows pass after its own steps, in order."""

    @property
    def parts(self) -> list["_Level"]:
        trees = zip(self.outline.parts, self.origin.parts, self.mark.parts, strict=True)
        return [_Level(*part, _above_parts(self.outline, self.above)) for part in trees]

    @property
    def given(self) -> int:
        """About how many rows of its pass are used."""
        if self.mark.is_mix and self.mark.at.window:
            return int(self.outline.settings[0])
        return self.mark.at.place + self.mark.ahead


@dataclass(frozen=True, eq=False, kw_only=True)
class _Past(Member):
    level: _Level
    tokens: int

    def tokens_as(self, feed: Outline) -> int:
        """Return the count from which the tokens of that feed, which continues it, go on."""
        if self.tokens or not (rows := self.level.mark.rows):
            return self.tokens
        return rows * feed.width if feed.width else UNCOUNTED


def changed(
    old: Outline, ledger: Ledger, at: Position, new: Outline, same_feed: bool
) -> tuple[Position, list[str]]:
    """Return where the new feed goes on from a run that stands `at`, and what has changed."""
    origin = ledger.change.origin if ledger.change else _first_origin(old, None)
    top = _Level(old, origin, ledger.marks, ())
    plan = _Plan(top, ledger, at.epoch, new, same_feed)
    origin, marks = plan.resume(new, (), "", (), False)
    start = origin.at._replace(step=at.step if origin.at.epoch == at.epoch else 0)
    coder = Coder()
    key = digest([start.to_json(), coder.origin(origin), list(coder.tables)])
    change = Change(start, origin, marks, key, _retired_text(plan.retired))
    tokens = {
        path: plan.pairs[feed].tokens_as(feed.outline)
        for path, feed in plan.feeds.items()
        if feed in plan.pairs and new.counts_tokens
    }
    rows = ledger.rows if new.has_mix or not old.has_mix else marks.rows
    notes = list(plan.notes(old, new))
    if start.epoch != at.epoch:
        notes.append(f"the epoch is {start.epoch}, was {at.epoch}: with no mix, it counts passes")
    return start._replace(history=Ledger(new.blank(), marks, rows, tokens, change)), notes


class _Plan:
    def __init__(
        self, top: _Level, ledger: Ledger, epoch: int, new: Outline, same_feed: bool
    ) -> None:
        self._top, self._ledger, self._epoch, self._same_feed = top, ledger, epoch, same_feed
        self._levels: dict[tuple[str, str], list[_Level]] = {}
        """These are the saved levels by their label and kind, from the top down."""
        self._old = [*self._walk(top, (), ""), *_retired_of(ledger.change)]
        self.feeds = {path: Member(label, outline) for path, label, outline in new.feeds()}
        found: Any = matched(self._old, list(self.feeds.values()), same_feed)
        self.pairs: dict[Member, _Past] = found
        kept = set(self.pairs.values())
        self.retired = [past for past in self._old if past not in kept]

    def _walk(
        self, level: _Level, path: Path, label: str, in_feed: bool = False
    ) -> Iterator[_Past]:
        outline = level.outline
        label = outline.label_under(label)
        self._levels.setdefault((label, outline.kind), []).append(level)
        if not (in_feed or outline.has_mix):
            own = (
                level if label else replace(level, mark=level.mark._replace(rows=self._ledger.rows))
            )
            yield _Past(label, outline, level=own, tokens=self._ledger.tokens.get(path, 0))
        for number, part in enumerate(level.parts):
            yield from self._walk(part, (*path, number), label, not outline.has_mix)

    def resume(
        self, new: Outline, path: Path, label: str, above: tuple[str, ...], repeats: bool
    ) -> tuple[Origin, Mark]:
        """Return the origin and the marks of a level. A mix above it `repeats` its passes."""
        label = new.label_under(label)
        repeats |= new.name is not None and new.share != new.rows
        if not new.has_mix:
            return self._resume_feed(self.feeds[path], above, repeats)
        earlier = self._levels.get((label, new.kind), [])
        rows = earlier[0].mark.rows if earlier else 0
        for level in earlier:
            is_listed = not (level.mark.is_mix and level.mark.is_rough)
            if is_listed and self._making(level.outline) == self._making(new):
                return _kept(level, new, above, f"feed {label!r}" if label else "the mix")
        parts = [
            self.resume(part, (*path, number), label, _above_parts(new, above), repeats)
            for number, part in enumerate(new.parts)
        ]
        if new.kind != "mix":
            return _begun_anew(parts[0], earlier[0] if earlier else None, rows)
        epoch, place = (0, 0) if label else (self._epoch, self._plain_rows())
        if earlier:
            epoch, place = earlier[0].mark.at.epoch, earlier[0].given
        origins, marks = zip(*parts, strict=True)
        at = Position(epoch, place=min(place, int(new.settings[0])))
        origin = Origin(at, rows=rows, anchor=(epoch, at.place), parts=origins)
        return origin, Mark(at, rows=rows, is_mix=True, parts=marks)

    def _plain_rows(self) -> int:
        """Return how far into its epoch a plain feed was, as a mix of one would have been."""
        top = self._top
        if not (rows := top.outline.rows) or not (top.mark.at.window or top.given):
            return top.given
        return (self._ledger.rows - 1) % rows + 1 if top.mark.at.window else top.given

    def _resume_feed(
        self, feed: Member, above: tuple[str, ...], repeats: bool
    ) -> tuple[Origin, Mark]:
        if (past := self.pairs.get(feed)) is None:
            return _first_origin(feed.outline, 0 if repeats else None), feed.outline.blank()
        old, new = [past.level], [(feed.outline, above)]
        while old[0].parts:
            old.insert(0, old[0].parts[0])
        while (level := new[0][0]).parts:
            new.insert(0, (level.parts[0], _above_parts(*new[0])))
        if _packings(old[0].above) != _packings(new[0][1]):
            raise refusal(f"{feed} is packed in another way than before")
        # The source's places have stayed. So have a later level's, if all beneath it has.
        kept = 0
        while (
            kept + 1 < min(len(old), len(new))
            and old[kept].outline.steps == new[kept][0].steps
            and old[kept + 1].outline.kind == new[kept + 1][0].kind
        ):
            kept += 1
        origin, mark = _kept(old[kept], *new[kept], str(feed))
        if origin.first_pass is None and repeats:
            last_pass = max([mark.at.epoch, *mark.used[-1:, 0].tolist()])
            origin = _with_first_pass(origin, last_pass)
        for number, (outline, _) in enumerate(new[kept + 1 :], kept + 1):
            alike = (level for level in old[number:] if level.outline.kind == outline.kind)
            origin, mark = _begun_anew((origin, mark), next(alike, None), 0)
        rows = past.level.mark.rows
        if _packings(past.level.above) != _packings(above):  # Its rows are now of another kind.
            rows = mark.at.epoch * (feed.outline.rows or 0) + old[min(len(old), len(new)) - 1].given
        return replace(origin, rows=rows), mark._replace(rows=rows)

    def _making(self, level: Outline) -> object:
        """Return all that decides which row has which place at that level."""
        settings = level.settings[: -1 if self._same_feed and not level.parts else None]
        parts = [(part.name, part.share, part.steps, self._making(part)) for part in level.parts]
        return level.kind, settings, level.seeds, parts

    def notes(self, old: Outline, new: Outline) -> Iterator[str]:
        """Yield a sentence for each difference between the feeds."""
        before, after = (level.bottom for level in (old, new))
        if before.kind == after.kind == "mix" and before.settings != after.settings:
            yield f"an epoch of the mix has {after.settings[0]} rows, had {before.settings[0]}"
        for feed in self.feeds.values():
            share = f"with {feed.outline.share} rows an epoch" if feed.label else "alone"
            if (past := self.pairs.get(feed)) is None:
                yield f"{feed} is added, {share}"
                continue
            if past.is_retired:
                yield f"{feed} is back, {share}, and goes on where it was"
            elif past.label != feed.label:
                yield f"{feed} goes on from what was {past}, {share}"
            elif past.outline.share != feed.outline.share:
                yield f"{feed} has {feed.outline.share} rows an epoch, had {past.outline.share}"
            if _own_steps(past.outline) != _own_steps(feed.outline):
                yield f"the functions or teachers of {feed} have changed"
        yield from (f"{past} is removed" for past in self.retired if not past.is_retired)
        trunks = [dict(_mixes(level, "")) for level in (old, new)]
        for label, (steps, rows) in trunks[1].items():
            earlier = trunks[0].get(label, ((), rows))
            mix = f"the mix {label!r}" if label else "the mix"
            if earlier[0] != steps:
                yield f"the functions or teachers after {mix} have changed"
            if earlier[1] != rows:
                yield f"{mix} has {rows} rows an epoch, had {earlier[1]}"


def _kept(level: _Level, new: Outline, above: tuple[str, ...], name: str) -> tuple[Origin, Mark]:
    """Go on with a level whose places have stayed. All beneath it goes on as if unchanged."""
    mark = level.mark
    if _dividing((*level.outline.steps, *level.above)) != _dividing((*new.steps, *above)):
        # The pieces that were used are not those of the new functions.
        mark = mark._replace(used=without_pieces(mark.used))
    elif mark.is_rough:
        raise refusal(
            f"{name} has rows that are partly used, and the state cannot say which parts. That is "
            "so if pack or flat_map moves from a feed to its mix, or if rows are divided after pack"
        )
    origin = replace(level.origin, at=mark.at, used=mark.used, rows=mark.rows)
    return origin, mark._replace(is_rough=False)


def _begun_anew(part: tuple[Origin, Mark], old: _Level | None, rows: int) -> tuple[Origin, Mark]:
    """Begin a `pack` or `flat_map` at its part's mark. Its places go on from the `old` ones."""
    origin, mark = part
    epoch = origin.at.epoch
    place = old.given if old and old.mark.at.epoch == epoch else 0
    at = Position(epoch, place=place, bookmark=PackBookmark(place, origin.at._replace(epoch=0)))
    own = Origin(at, rows=rows, seeds=origin.seeds, first_pass=origin.first_pass, parts=(origin,))
    return own, Mark(at, rows=rows, parts=(mark,))


def _first_origin(level: Outline, first_pass: int | None) -> Origin:
    """Return the origin of a level whose run has not been changed."""
    if level.name is not None and level.share != level.rows:
        first_pass = 0
    parts = tuple(_first_origin(part, first_pass) for part in level.parts)
    return Origin(seeds=level.bottom.seeds, first_pass=first_pass, parts=parts)


def _with_first_pass(origin: Origin, number: int) -> Origin:
    parts = tuple(_with_first_pass(part, number) for part in origin.parts)
    return replace(origin, first_pass=number, parts=parts)


def _above_parts(level: Outline, above: tuple[str, ...]) -> tuple[str, ...]:
    packing = [_PACK + level.settings[0]] if level.kind == "pack" else []
    return (*packing, *level.steps, *above)


def _packings(steps: tuple[str, ...]) -> list[str]:
    return [step for step in steps if step.startswith(_PACK)]


def _dividing(steps: tuple[str, ...]) -> tuple[str, ...]:
    """Return the steps up to the last that divides rows."""
    ends = (n + 1 for n, step in enumerate(steps) if step.startswith((_PACK, EXPANDS)))
    return steps[: max(ends, default=0)]


def _own_steps(level: Outline) -> tuple[str, ...]:
    """Return the steps from a level's source or mix up to its top."""
    return level.steps if level is level.bottom else (*_own_steps(level.parts[0]), *level.steps)


def _mixes(level: Outline, label: str) -> Iterator[tuple[str, tuple[tuple[str, ...], int]]]:
    """Yield the label of each mix, with the steps after it and its share of any outer mix."""
    if level.has_mix:
        label = level.label_under(label)
        yield label, (_own_steps(level), level.share)
        for part in level.bottom.parts:
            yield from _mixes(part, label)


def _retired_text(feeds: list[_Past]) -> str:
    coder = Coder()
    levels = ((past, past.level) for past in feeds)
    plain = [
        [
            past.label,
            past.tokens,
            level.above,
            coder.outline(level.outline),
            coder.origin(level.origin),
            coder.mark(level.mark),
        ]
        for past, level in levels
    ]
    return json.dumps([list(coder.tables), *plain], separators=(",", ":"))


def _retired_of(change: Change | None) -> Iterator[_Past]:
    tables, *feeds = json.loads(change.retired) if change else [[]]
    decoder = Decoder(tables)
    for label, tokens, above, outline, origin, mark in feeds:
        level = _Level(
            decoder.outline(outline), decoder.origin(origin), decoder.mark(mark), (*above,)
        )
        yield _Past(label, level.outline, True, level=level, tokens=tokens)

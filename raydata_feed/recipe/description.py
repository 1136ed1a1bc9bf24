"""A feed's steps and fields, as text and as HTML."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape

from raydata_feed.columns.types import Schema
from raydata_feed.plan.selection import NO_STOP, Selection
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.pack import Packed
from raydata_feed.recipe.recipe import Recipe


@dataclass(frozen=True)
class Description:
    title: str
    steps: list[str]
    schema: Schema
    note: str

    @classmethod
    def of(cls, recipe: Recipe, find_fields: Callable[[], tuple[Schema, str]]) -> "Description":
        """Describe the feed. `find_fields` returns its fields and a note, and may raise."""
        rows = recipe.num_rows
        title = "Feed of " + ("an unknown number of rows" if rows is None else f"{rows:,} rows")
        try:
            fields, note = find_fields()
        except Exception as error:
            fields, note = {}, f"The fields are unknown, since the first rows raised {error!r}"
        return cls(title, _steps_of(recipe), fields, note)

    def text(self) -> str:
        width = max(map(len, self.schema), default=0)
        fields = [f"  {name:{width}}  {kind!r}" for name, kind in self.schema.items()]
        steps = [f"  {step}" for step in self.steps]
        return "\n".join(
            filter(None, [self.title, *steps, "Fields" * bool(fields), *fields, self.note])
        )

    def html(self) -> str:
        cell = '<td style="text-align: left"><code>{}</code></td>'.format
        rows = "".join(
            f"<tr>{cell(escape(name))}{cell(escape(repr(kind)))}</tr>"
            for name, kind in self.schema.items()
        )
        steps = escape("\n".join(self.steps))
        note = f"<p>{escape(self.note)}</p>" if self.note else ""
        return f"<div><b>{self.title}</b><pre>{steps}</pre><table>{rows}</table>{note}</div>"


def _steps_of(recipe: Recipe) -> list[str]:
    """Return a line for each step in the order in which they act, so with the shuffle first."""
    source, parts = recipe.source, recipe.parts
    lines = [str(source)]
    if isinstance(source, Packed):
        lines = [*_steps_of(parts[0]), lines[0].removeprefix(f"{parts[0]}.")]
    elif isinstance(source, Mixed):
        lines = ["mix"]
        for part, rows, name, label in zip(
            parts, source.shares, source.names, source.labels, strict=True
        ):
            first, *rest = _steps_of(part)
            first = first if name == label else f"{label}: {first}"
            lines += [f"  {rows:,} rows of {first}", *(f"    {line}" for line in rest)]
    else:
        lines += _row_set(recipe.selection)
    if recipe.sampling:
        lines.append(str(recipe.sampling))
    if shuffle := recipe.shuffle:
        lines.append(f"shuffle(seed={shuffle.seed}{', full=True' * shuffle.full})")
    for done, step in enumerate((None, *recipe.steps)):
        if step and str(step) != str(source):
            lines.append(step.label)
        lines += [f"take({limit.rows})" for limit in recipe.limits if limit.steps == done]
    return [*lines, recipe.batch_step()] if recipe.batching else lines


def _row_set(selection: Selection) -> list[str]:
    lines = [f"split, about {high - low:.0%} of the rows" for _, low, high in selection.bands]
    if selection.ids is not None:
        return [f"subset or split, {len(selection.ids):,} rows", *lines]
    return [f"take({selection.stop})", *lines] if selection.stop < NO_STOP else lines
